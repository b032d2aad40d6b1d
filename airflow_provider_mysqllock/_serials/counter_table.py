"""The counter table: one row for each series, with the last number that was issued.

Its columns and keys are a stored format, which ``tests/test_serials_format.py`` pins.
"""

import time

import pymysql
from pymysql.constants import ER

from airflow_provider_mysqllock._core.lock.names import parse_name
from airflow_provider_mysqllock._core.mysql.connection import has_code
from airflow_provider_mysqllock._serials import SerialNumberError
from airflow_provider_mysqllock._serials.catalog import describe
from airflow_provider_mysqllock._serials.pattern import Series
from airflow_provider_mysqllock._serials.sql import Link, TableName
from airflow_provider_mysqllock._serials.table import Table

KEY = ("table_name", "column_name", "series")

# On MySQL, sessions that create one table at the same time can deadlock.
_CREATING = parse_name("mysqllock:serial:create")
_CREATING_TIMEOUT = 60

# Binary, so that no collation takes two series for one.
DDL = """CREATE TABLE IF NOT EXISTS {} (
    table_name VARBINARY(400) NOT NULL,
    column_name VARBINARY(200) NOT NULL,
    series VARBINARY(1100) NOT NULL,
    last_number BIGINT NOT NULL,
    PRIMARY KEY (table_name, column_name, series)
) ENGINE=InnoDB ROW_FORMAT=DYNAMIC"""


def open_counter_table(link: Link, name: TableName) -> TableName:
    """Create the table if it is missing. Returns its full name."""
    definition = describe(link, name)
    if definition is None:
        link.handle.rollback()
        try:
            with link.holding([_CREATING], time.monotonic() + _CREATING_TIMEOUT):
                link.run(DDL.format(name))
        except pymysql.Error as error:
            if not has_code(error, ER.TABLEACCESS_DENIED_ERROR, ER.DBACCESS_DENIED_ERROR):
                raise
            raise SerialNumberError(
                f"This account sees no counter table {name} and may not create it. Have this run, and grant the "
                f"account SELECT, INSERT and UPDATE on the table:\n{DDL.format(name)}"
            ) from error
        definition = describe(link, name)
    if not (
        definition
        and "last_number" in definition.columns
        and any(index.unique and index.columns == KEY for index in definition.indexes)
        and all(definition.columns[column].type == "varbinary" for column in KEY)
    ):
        raise SerialNumberError(
            f"{name} is not a counter table. Give counter_table another name, or define it so:\n{DDL.format(name)}"
        )
    return definition.name


def key(counters: TableName, table: Table, series: Series) -> tuple[str, str, str]:
    """A series' values for ``KEY``. A schema that has both tables is left out, so it can be restored as another."""
    schema, name = table.name
    return name if schema == counters.schema else f"{schema}.{name}", table.column_name, str(table.identity(series))
