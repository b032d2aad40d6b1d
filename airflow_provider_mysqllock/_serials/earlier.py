"""``continue_after``: the last numbers of an earlier system, whose rows are not in the table."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from airflow_provider_mysqllock._serials.client import Client
from airflow_provider_mysqllock._serials.pattern import MAX_DIGITS, MAX_LENGTH, Pattern, Series, fold
from airflow_provider_mysqllock._serials.rows import MAX_ROWS, Row, parse_row, require_values
from airflow_provider_mysqllock._serials.sql import chunks
from airflow_provider_mysqllock._serials.table import Table

Entries = str | Row | Iterable[str | Row] | None


class Earlier(NamedTuple):
    number: str
    folded: str
    scope: Row
    """Empty if the number holds for every scope."""


def parse_earlier(entries: Entries, pattern: Pattern, column: str, scope: Sequence[str]) -> tuple[Earlier, ...]:
    if entries is None:
        return ()
    listed = list(entries) if isinstance(entries, Iterable) and not isinstance(entries, str | Mapping) else [entries]
    if len(listed) > MAX_ROWS:
        raise ValueError(f"continue_after takes up to {MAX_ROWS:,} numbers. Give only the last of each series.")
    return tuple(_parse_entry(entry, pattern, column, scope) for entry in listed)


def _parse_entry(entry: object, pattern: Pattern, column: str, scope: Sequence[str]) -> Earlier:
    row = parse_row(entry) if isinstance(entry, Mapping) else {column: entry}
    if isinstance(entry, Mapping) and row.keys() != {column, *scope}:
        raise ValueError(f"A dict in continue_after must have the keys {[*scope, column]}, not {entry!r:.80}.")
    require_values("continue_after", row, [row])
    number = str(row.pop(column)).strip()
    if len(number) > MAX_LENGTH or not pattern.could_give(number):
        raise ValueError(f"continue_after must have numbers of the pattern {pattern.text!r}, not {number!r:.80}.")
    return Earlier(number, fold(number), row)


def last_earlier(client: Client, table: Table, series: Series, earlier: Iterable[Earlier]) -> int:
    """The largest of the numbers that are of this series, or 0. The server says which spellings are equal."""
    shape = re.compile(f"{re.escape(fold(series.prefix))}([0-9]{{1,{MAX_DIGITS}}}){re.escape(fold(series.suffix))}")
    candidates = []
    for number, folded, scope in earlier:
        if match := shape.fullmatch(folded):
            pairs = [(table.number, number, f"{series.prefix}{match[1]}{series.suffix}")]
            if scope:
                pairs += zip(table.scope, table.scope_of(scope), series.scope, strict=True)  # type: ignore[arg-type]
            equal = " AND ".join(
                "=".join(column.collated_sql(client.literal(value)) for value in values) for column, *values in pairs
            )
            candidates.append(f"IF({equal},{int(match[1])},0)")
    found = (client.run(f"SELECT GREATEST(0,{','.join(chunk)}) n LIMIT 1")[0][0] for chunk in chunks(candidates))
    return int(max(found, default=0))
