"""The caller's rows, checked before any connection is made."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any

from airflow_provider_mysqllock._serials.client import is_missing
from airflow_provider_mysqllock._serials.pattern import Pattern, Series
from airflow_provider_mysqllock._serials.sql import parse_identifier

MAX_ROWS = 100_000
MAX_SERIES = 1000

Row = Mapping[str, Any]


def parse_rows(rows: Iterable[Row], number_column: str) -> list[dict[str, Any]]:
    if isinstance(rows, Mapping | str) or not isinstance(rows, Iterable):
        raise ValueError(f"rows must be a list of dicts, not {rows!r:.80}. For one row, call insert().")
    parsed = [parse_row(row) for row in islice(rows, MAX_ROWS + 1)]
    if len(parsed) > MAX_ROWS:
        raise ValueError(f"One call takes up to {MAX_ROWS:,} rows. Split them over several calls.")
    if any(number_column in row for row in parsed):
        raise ValueError(f"A row has a value for {number_column!r}, which is where its number goes. Leave it out.")
    return parsed


def parse_row(row: Row, what: str = "A row") -> dict[str, Any]:
    """A copy whose keys are column names in lower case."""
    if not isinstance(row, Mapping):
        raise ValueError(f"{what} must be a dict of names and values, not {row!r:.80}.")
    return dict(zip(_column_names(tuple(row)), row.values(), strict=True))


@lru_cache(maxsize=256)
def _column_names(keys: tuple[object, ...]) -> tuple[str, ...]:
    columns = tuple(parse_identifier("A row's key", key).lower() for key in keys)
    if len(set(columns)) < len(columns):
        raise ValueError(f"A row names one column twice: {keys!r:.200}.")
    return columns


def parse_fields(fields: Row | None, pattern: Pattern) -> Row:
    parsed = {} if fields is None else parse_row(fields, "fields")
    if unused := parsed.keys() - pattern.columns:
        raise ValueError(
            f"fields has {min(unused)!r}, which pattern {pattern.text!r} does not take from there. "
            "A column's value goes in the row, and {date} in date=."
        )
    return parsed


def require_values(option: str, columns: Iterable[str], rows: Iterable[Row]) -> None:
    for row in rows:
        for column in columns:
            if is_missing(value := row.get(column)) or not str(value).strip():
                raise ValueError(f"{option} needs a value for {column!r}, not {value!r:.80}.")


def series_of(rows: list[dict[str, Any]], pattern: Pattern, day: object, fields: Row) -> list[Series]:
    """The series of each row, without its scope."""
    for name in fields:
        if any(name in row and str(row[name]).strip() != str(fields[name]).strip() for row in rows):
            raise ValueError(f"A row and fields give different values for {name!r}. Give it only once.")
    if pattern.columns <= fields.keys():
        return [pattern.series(day, fields)] * len(rows)
    series = [pattern.series(day, {**row, **fields}) for row in rows]
    refuse_too_many(series)
    return series


def refuse_too_many(series: list[Series]) -> None:
    if len(set(series)) > MAX_SERIES:
        raise ValueError(f"One call takes rows of up to {MAX_SERIES:,} series. Split them over several calls.")
