"""The two ways in which a row gets its number: it is inserted with it, or a stored draft is given it."""

from collections.abc import Collection, Mapping
from typing import Any, Protocol

from airflow_provider_mysqllock._serials import SerialNumberError
from airflow_provider_mysqllock._serials.client import Client
from airflow_provider_mysqllock._serials.once import OncePer
from airflow_provider_mysqllock._serials.pattern import Pattern, Series
from airflow_provider_mysqllock._serials.rows import Row, refuse_too_many, require_values, series_of
from airflow_provider_mysqllock._serials.sql import chunks, quote
from airflow_provider_mysqllock._serials.table import Table


class Write(Protocol):
    """What a call writes. Rows are known by their places in the call."""

    series: dict[int, Series]
    """The rows that need a number."""
    numbered: dict[int, str]
    """The rows that have one already."""
    once: OncePer | None
    may_miss: bool
    """Whether a statement changes no row if another writer was quicker."""

    def statements(self, numbers_sql: Mapping[int, str]) -> list[str]:
        """The statements that write these rows, given an expression for the number of each."""


class Insert:
    """Inserts new rows with their numbers."""

    may_miss = False

    def __init__(
        self, client: Client, table: Table, rows: list[dict[str, Any]], series: list[Series], once_per: Collection[str]
    ) -> None:
        if table.scope:
            series = [one._replace(scope=table.scope_of(row)) for one, row in zip(series, rows, strict=True)]
            refuse_too_many(series)
            names = [column.name for column in table.scope]
            rows = [row | dict(zip(names, one.scope, strict=True)) for one, row in zip(series, rows, strict=True)]
        self.series = dict(enumerate(series))
        self.numbered: dict[int, str] = {}
        self.once = OncePer(client, table, once_per, rows) if once_per else None
        columns = sorted(set().union(*rows))
        self._head = f"INSERT INTO {table.name} ({','.join([table.number_sql, *map(quote, columns)])}) VALUES "
        self._values = [
            "".join([f",{client.literal(row[name])}" if name in row else ",DEFAULT" for name in columns])
            for row in rows
        ]

    def statements(self, numbers_sql: Mapping[int, str]) -> list[str]:
        values = [f"({number}{self._values[place]})" for place, number in numbers_sql.items()]
        return [self._head + ",".join(chunk) for chunk in chunks(values)]


class Assign:
    """Gives a stored draft its number. The UPDATE misses if the draft has changed since it was read.

    :param read: read the draft even if its series does not depend on it, to see whether it has a number.
    """

    once: OncePer | None = None
    may_miss = True

    def __init__(
        self, client: Client, table: Table, key: Row, pattern: Pattern, day: object, fields: Row, *, read: bool
    ) -> None:
        columns = table.find_columns("The key", key)
        if not any(index.unique and key.keys() >= set(index.columns) for index in table.indexes):
            raise SerialNumberError(
                f"assign finds its row by a PRIMARY or UNIQUE key, and {table.name} has none on {', '.join(key)}."
            )
        self.series: dict[int, Series] = {}
        self.numbered: dict[int, str] = {}
        self._table = table
        self._where = " AND ".join(column.equals_sql(client, key[column.name]) for column in columns)
        scope = [column.name for column in table.scope]
        names = sorted({*(pattern.columns - fields.keys()), *scope})
        draft: dict[str, Any] = {}
        if read or names:
            # Inside a block, only a locking read sees what was committed after the block began.
            rows = client.run(
                f"SELECT {','.join([table.number_sql, *map(quote, names)])} FROM {table.name} WHERE {self._where} "
                f"LIMIT 1{' FOR UPDATE' * client.in_transaction}"
            )
            if not rows:
                raise SerialNumberError(f"Table {table.name} has no row with {key!r:.200}. Commit the draft first.")
            number, *values = rows[0]
            if number:
                self.numbered[0] = number
                return
            draft = dict(zip(names, values, strict=True))
        require_values("The draft's series", names, [draft])
        (series,) = series_of([draft], pattern, day, fields)
        self.series[0] = series._replace(scope=tuple(draft[name] for name in scope))
        self._where += "".join(f" AND {table.columns[name].equals_sql(client, draft[name])}" for name in names)

    def statements(self, numbers_sql: Mapping[int, str]) -> list[str]:
        name, number = self._table.name, self._table.number_sql
        return [f"UPDATE {name} SET {number}={numbers_sql[0]} WHERE {self._where} AND IFNULL({number},'')=''"]
