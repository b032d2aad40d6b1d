"""What the server says about a table."""

from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from airflow_provider_mysqllock._serials import SerialNumberError
from airflow_provider_mysqllock._serials.sql import Link, TableName

# Without a LIMIT of its own, a SELECT obeys the session's sql_select_limit.
_ALL = "LIMIT 10000"


class Column(NamedTuple):
    type: str
    length: int
    charset: str | None
    collation: str | None


class Index(NamedTuple):
    name: str
    columns: tuple[str, ...]
    unique: bool
    """On the whole of its columns, and in their order."""


@dataclass(frozen=True)
class Definition:
    """Column names are in lower case."""

    name: TableName
    columns: dict[str, Column]
    indexes: list[Index]


def describe(link: Link, name: TableName) -> Definition | None:
    """``None`` if the account sees no such table. Refuses one that cannot roll back."""
    schema = link.text(name.schema) if name.schema else "DATABASE()"
    where = f"WHERE table_schema={schema} AND table_name={link.text(name.name)}"
    tables, columns, index_parts = (
        result.rows or ()
        for result in link.results(
            "SELECT table_schema,table_name,engine,transactions FROM information_schema.tables "
            f"LEFT JOIN information_schema.engines USING (engine) {where} LIMIT 1",
            "SELECT LOWER(column_name),data_type,character_maximum_length,character_set_name,collation_name "
            f"FROM information_schema.columns {where} {_ALL}",
            "SELECT index_name,LOWER(column_name),non_unique=0 AND sub_part IS NULL AND index_type='BTREE' "
            f"FROM information_schema.statistics {where} AND index_type NOT IN ('FULLTEXT','SPATIAL') "
            f"ORDER BY index_name,seq_in_index {_ALL}",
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
    return Definition(name, {column: Column(*facts) for column, *facts in columns}, indexes)
