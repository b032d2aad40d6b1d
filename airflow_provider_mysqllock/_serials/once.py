"""``once_per``: the numbers that earlier tries gave to the same rows."""

from collections.abc import Sequence

from airflow_provider_mysqllock._serials import SerialNumberError
from airflow_provider_mysqllock._serials.rows import Row
from airflow_provider_mysqllock._serials.sql import Link, quote
from airflow_provider_mysqllock._serials.table import Table, chunks

_LOOKUP_SIZE = 20_000


def refuse_unindexed(table: Table, columns: Sequence[str]) -> None:
    if unknown := [name for name in columns if name not in table.definition.columns]:
        raise SerialNumberError(f"once_per names {unknown[0]!r}, which is no column of {table.name}.")
    if not any(index.columns[0] in columns for index in table.definition.indexes):
        raise SerialNumberError(
            "The once_per columns need an index, or each number would read the whole table. "
            f"Run: ALTER TABLE {table.name} ADD INDEX ({', '.join(map(quote, columns))})"
        )


def look_up(link: Link, table: Table, columns: Sequence[str], rows: Sequence[Row]) -> dict[int, str]:
    """By place in ``rows``, the number of a stored row that has the same values in these columns."""
    selects = [
        f"(SELECT {place},{table.column} FROM {table.name} WHERE "
        + "".join(f"{quote(name)}={_comparable(link, table, name, row[name])} AND " for name in columns)
        # CONCAT keeps the server from using the number's index, in which every row would match.
        + f"CONCAT({table.column}) IS NOT NULL LIMIT 1)"
        for place, row in enumerate(rows)
    ]
    return {
        place: number
        for chunk in chunks(selects, _LOOKUP_SIZE)
        for place, number in link.run(f"SELECT * FROM ({' UNION ALL '.join(selects[chunk])}) found LIMIT {len(rows)}")
    }


def refuse_ambiguous(found: dict[int, str], columns: Sequence[str], count: int) -> None:
    """Check that a later try would find each of the rows, and tell it from the others."""
    if len(found) < count:
        raise ValueError(
            f"A once_per value in {', '.join(columns)} changes when it is stored (it is cut short or rounded), so a "
            "retry would not find its row. Widen the column, or pass the value as the column keeps it."
        )
    if len(set(found.values())) < count:
        raise ValueError(
            f"Two of the rows are equal in the once_per columns ({', '.join(columns)}). "
            "Add a column that tells them apart."
        )


def _comparable(link: Link, table: Table, column: str, value: object) -> str:
    literal = link.literal(value)
    # Compared with a number, text is read as a number: 7 would match '7a', and 0 nearly everything.
    return f"CONCAT({literal})" if table.definition.columns[column].length is not None else literal
