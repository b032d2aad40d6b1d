"""The caller's rows, checked before any lock is taken."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any

from airflow_provider_mysqllock._serials.pattern import Pattern
from airflow_provider_mysqllock._serials.sql import parse_identifier

MAX_ROWS = 100_000
MAX_SERIES = 1000

Row = Mapping[str, Any]


class Batch:
    """Rows by lower-case column name, and the series of each."""

    def __init__(self, rows: Iterable[Row], column: str, pattern: Pattern, day: object) -> None:
        if type(rows) is not list and (isinstance(rows, Mapping | str) or not isinstance(rows, Iterable)):
            raise ValueError(f"rows must be a list of dicts, not {rows!r:.80}. For one row, call insert().")
        self.rows = [_by_column(row) for row in islice(rows, MAX_ROWS + 1)]
        if len(self.rows) > MAX_ROWS:
            raise ValueError(f"One call takes up to {MAX_ROWS:,} rows. Split them over several calls.")
        self.columns = sorted(set().union(*self.rows))
        if column.lower() in self.columns:
            raise ValueError(f"A row has a value for {column!r}, which is where its number goes. Leave it out.")
        if pattern.columns:
            self.series = [pattern.series(day, row) for row in self.rows]
            self.series_count = len(set(self.series))
        else:
            self.series = [pattern.series(day, {})] * len(self.rows)
            self.series_count = 1
        if self.series_count > MAX_SERIES:
            raise ValueError(f"One call takes rows of up to {MAX_SERIES:,} series. Split them over several calls.")

    def parse_once_per(self, value: Iterable[str] | None) -> list[str]:
        names = [value] if isinstance(value, str) else value or ()
        columns = sorted({parse_identifier("once_per", name).lower() for name in names})
        for column in columns:
            if any(row.get(column) is None or not str(row[column]).strip() for row in self.rows):
                raise ValueError(f"once_per needs a value for {column!r} in every row, and neither None nor blank.")
        return columns


def _by_column(row: Row) -> Row:
    if type(row) is not dict and not isinstance(row, Mapping):
        raise ValueError(f"A row must be a dict of column names and values, not {row!r:.80}.")
    renamed = _renamed(tuple(row))
    return dict(zip(renamed, row.values(), strict=True)) if renamed else dict(row)


@lru_cache(maxsize=256)
def _renamed(keys: tuple[object, ...]) -> tuple[str, ...] | None:
    """The keys as column names, or ``None`` if that is what they are."""
    columns = tuple(parse_identifier("A row's key", key).lower() for key in keys)
    if len(set(columns)) < len(columns):
        raise ValueError(f"A row names one column twice: {keys!r:.200}.")
    return None if columns == keys else columns
