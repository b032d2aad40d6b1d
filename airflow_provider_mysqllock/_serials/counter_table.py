"""The counter table: one row for each series, with the last number that was issued.

Its columns and keys are a stored format, which ``tests/test_serials_format.py`` pins.
"""

from typing import Self

import pymysql
from pymysql.constants import ER

from airflow_provider_mysqllock._core.lock.names import parse_name
from airflow_provider_mysqllock._core.lock.transient import TransientLocks
from airflow_provider_mysqllock._core.mysql.connection import has_code
from airflow_provider_mysqllock._serials import SerialNumberError
from airflow_provider_mysqllock._serials.catalog import describe
from airflow_provider_mysqllock._serials.client import Client
from airflow_provider_mysqllock._serials.pattern import Series
from airflow_provider_mysqllock._serials.sql import ALL, TableName
from airflow_provider_mysqllock._serials.table import Table

KEY = ("table_name", "column_name", "series")
_MAX_SERIES_BYTES = 1100

# On MySQL, sessions that create one table at the same time can deadlock.
_CREATING = parse_name("mysqllock:serial:create")

# The key is binary, so that no collation takes two series for one.
DDL = f"""CREATE TABLE IF NOT EXISTS {{}} (
    table_name VARBINARY(400) NOT NULL,
    column_name VARBINARY(200) NOT NULL,
    series VARBINARY({_MAX_SERIES_BYTES}) NOT NULL,
    last_number BIGINT NOT NULL,
    PRIMARY KEY (table_name, column_name, series)
) ENGINE=InnoDB ROW_FORMAT=DYNAMIC"""


class Counters:
    """The rows of a counter table that belong to one column of a business table. A row's *name* is its ``series``."""

    def __init__(self, name: TableName, table: Table) -> None:
        self._name = name
        self._table = table
        # If both tables are in one schema, the key leaves its name out, so it can be restored under another name.
        schema, owner = table.name
        self._owner = _binary(owner if schema == name.schema else f"{schema}.{owner}"), _binary(table.number.name)
        self._rows = f"{name} WHERE table_name={self._owner[0]} AND column_name={self._owner[1]}"

    @classmethod
    def find(cls, client: Client, name: TableName, table: Table) -> Self | None:
        definition = describe(client, name)
        if definition and not (
            "last_number" in definition.columns
            and any(index.unique and index.columns == KEY for index in definition.indexes)
            and all(definition.columns[column].type == "varbinary" for column in KEY)
        ):
            raise SerialNumberError(
                f"{name} is not a counter table. Give counter_table another name, or define it so:\n{DDL.format(name)}"
            )
        return cls(definition.name, table) if definition else None

    def names_of(self, client: Client, series: Series) -> list[str]:
        """The names of the rows that count this series, under any spelling that the UNIQUE key takes for equal."""
        table, stored = self._table, "CONVERT(series USING utf8mb4)"
        if len((name := table.stored_name(series)).encode()) > _MAX_SERIES_BYTES:
            raise ValueError(f"A series and its scope may have {_MAX_SERIES_BYTES} bytes, and {name!r:.80} has more.")
        conditions = []
        for column, part in zip([*table.scope, table.number], name.split("\t", len(table.scope)), strict=True):
            own = stored if column is table.number else f"SUBSTRING_INDEX({stored},X'09',1)"
            conditions.append(f"{column.collated_sql(own)}={column.collated_sql(client.text(part))}")
            stored = f"SUBSTRING({stored},LOCATE(X'09',{stored})+1)"
        rows = client.run(f"SELECT series FROM {self._rows} AND {' AND '.join(conditions)} {ALL}")
        return sorted(found.decode() for (found,) in rows)

    def read(self, client: Client, names: list[str], *, lock: bool) -> int:
        """The largest count in these rows, or 0.

        :param lock: keep other writers from the rows. A missing one is inserted first, since a locking read of
            a missing row would lock the gap, and with it other new series.
        """
        inserts = [self._upsert_sql(name, "0", "last_number") for name in names] if lock else []
        selects = [
            f"SELECT last_number FROM {self._rows} AND series={_binary(name)} LIMIT 1{' FOR UPDATE' * lock}"
            for name in names
        ]
        results = client.results(*inserts, *selects)
        return max((int(result.rows[0][0]) for result in results if result.rows), default=0)

    def set_sql(self, name: str, last: int) -> str:
        return self._upsert_sql(name, str(last), str(last))

    def add_sql(self, name: str, usual: range, count: int, condition: str) -> str:
        """A statement that adds to a row's count, and sets LAST_INSERT_ID() to the sum.

        It sets that to 0 instead, unless the condition holds and the row has a count that is in ``usual``.
        """
        fits = f"{condition} AND last_number BETWEEN {usual.start} AND {usual.stop - 1}"
        return self._upsert_sql(
            name, "LAST_INSERT_ID(0)", f"IF({fits},LAST_INSERT_ID(last_number+{count}),last_number)"
        )

    def _upsert_sql(self, name: str, first: str, update: str) -> str:
        return (
            f"INSERT INTO {self._name} ({','.join(KEY)},last_number) "
            f"VALUES ({','.join(self._owner)},{_binary(name)},{first}) ON DUPLICATE KEY UPDATE last_number={update}"
        )


def create(client: Client, name: TableName) -> None:
    if client.in_transaction:
        raise SerialNumberError(
            f"Counter table {name} does not exist, and creating it would commit the open block. "
            f"Have this run first:\n{DDL.format(name)}"
        )
    locks = TransientLocks(client.session)
    try:
        locks.take([_CREATING], client.deadline)
        client.run(DDL.format(name))
    except pymysql.Error as error:
        if not has_code(error, ER.TABLEACCESS_DENIED_ERROR, ER.DBACCESS_DENIED_ERROR):
            raise
        raise SerialNumberError(
            f"This account sees no counter table {name} and may not create it. Have this run, and grant the "
            f"account SELECT, INSERT and UPDATE on the table:\n{DDL.format(name)}"
        ) from error
    finally:
        locks.release()


def _binary(text: str) -> str:
    return f"X'{text.encode().hex()}'"
