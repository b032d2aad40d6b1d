"""What the server says about a table."""

from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from airflow_provider_mysqllock._serials import SerialNumberError
from airflow_provider_mysqllock._serials.client import Client
from airflow_provider_mysqllock._serials.columns import Column
from airflow_provider_mysqllock._serials.sql import ALL, TableName


class Index(NamedTuple):
    name: str
    columns: tuple[str, ...]
    unique: bool
    """Whether it is a UNIQUE B-tree on the whole of its columns, not on their first characters."""


@dataclass(frozen=True)
class Definition:
    """A table's full name, columns and indexes. Column names are in lower case."""

    name: TableName
    columns: dict[str, Column]
    indexes: list[Index]


def describe(client: Client, name: TableName) -> Definition | None:
    """``None`` if the account sees no such table. Refuses one that cannot roll back."""
    schema = client.text(name.schema) if name.schema else "DATABASE()"
    where = f"WHERE table_schema={schema} AND table_name={client.text(name.name)}"
    tables, columns, index_parts = (
        result.rows or ()
        for result in client.results(
            "SELECT table_schema,table_name,engine,transactions FROM information_schema.tables "
            f"LEFT JOIN information_schema.engines USING (engine) {where} LIMIT 1",
            "SELECT LOWER(column_name),data_type,character_maximum_length,character_set_name,collation_name "
            f"FROM information_schema.columns {where} {ALL}",
            "SELECT index_name,LOWER(column_name),non_unique=0 AND sub_part IS NULL AND index_type='BTREE' "
            f"FROM information_schema.statistics {where} AND index_type NOT IN ('FULLTEXT','SPATIAL') "
            f"ORDER BY index_name,seq_in_index {ALL}",
        )
    )
    if not tables:
        return None
    *found, engine, transactions = tables[0]
    name = TableName(*found)
    if engine is None:
        raise SerialNumberError(f"{name} is a view. Name the table behind it.")
    if transactions != "YES":
        raise SerialNumberError(
            f"Table {name} uses {engine}, which has no transactions, so a failure could leave a gap. "
            f"Run: ALTER TABLE {name} ENGINE=InnoDB"
        )
    indexes = []
    for index, parts in groupby(index_parts, key=lambda part: part[0]):
        _, indexed, unique = zip(*parts, strict=True)
        indexes.append(Index(index, indexed, all(unique)))
    return Definition(name, {column: Column(column, *facts) for column, *facts in columns}, indexes)
