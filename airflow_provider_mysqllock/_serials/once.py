"""``once_per``: the numbers that earlier tries gave to the same rows."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from airflow_provider_mysqllock._core.lock.names import LockName
from airflow_provider_mysqllock._core.mysql.connection import Connection
from airflow_provider_mysqllock._serials import SerialNumberError
from airflow_provider_mysqllock._serials.client import Client
from airflow_provider_mysqllock._serials.rows import Row
from airflow_provider_mysqllock._serials.sql import ALL, chunks, quote
from airflow_provider_mysqllock._serials.table import Table

_LOOKUP_SIZE = 20_000
_VALUE_LOCKS = 1024
"""Values are hashed to this many locks, so that a large batch needs no more. This is a stored format."""


class OncePer:
    """The identity of each of a call's rows: its values in the ``once_per`` columns and in those of the scope."""

    def __init__(self, client: Client, table: Table, names: Collection[str], rows: Sequence[Row]) -> None:
        scope = [column.name for column in table.scope]
        columns = table.find_columns("once_per", sorted({*names, *scope}))
        # An index helps if it starts with one of the columns, or has only those of the scope before it.
        starts = (
            next((one for one in index.columns if one in names or one not in scope), "") for index in table.indexes
        )
        if not any(start in names for start in starts):
            raise SerialNumberError(
                "The once_per columns need an index, or each number would read the whole table. "
                f"Run: ALTER TABLE {table.name} ADD INDEX ({', '.join(map(quote, names))})"
            )
        self._client = client
        self._table = table
        self._names = ", ".join(names)
        self._keys = [[(column, column.key_sql(client, row[column.name])) for column in columns] for row in rows]
        self._scopes = [tuple(row[name] for name in scope) for row in rows]
        self.rows_sql = [
            f"FROM {table.name} WHERE {' AND '.join(f'{quote(column.name)}={key}' for column, key in keys)}"
            for keys in self._keys
        ]
        """For each row, the end of a SELECT of the stored rows that have its identity."""
        self.table_lock = table.once_per_lock
        self._value_prefix = self.table_lock.lock.companion("value")

    def stored_sql(self, place: int) -> str:
        """A condition for the statement after a row's INSERT: a later try would find the row."""
        if all(column.warns_of_changes for column, _ in self._keys[place]):
            return "@@warning_count=0"  # It saves a second look-up.
        return f"EXISTS(SELECT 1 {self.rows_sql[place]})"

    def lock_sql(self, place: int) -> str:
        """An expression for the name of a row's lock. Only the server knows which values are equal."""
        canonical = ",".join(column.canonical_sql(key) for column, key in self._keys[place])
        return f"CONCAT('{self._value_prefix}',MOD(CRC32(CONCAT_WS(',',{canonical})),{_VALUE_LOCKS}))"

    def locks(self) -> list[LockName]:
        """The locks that keep other tries from these rows, in locking order."""
        names = {f"{self._value_prefix}{number}" for number in range(_VALUE_LOCKS)}
        if len(self._keys) < _VALUE_LOCKS:
            (names,) = self._client.run(
                f"SELECT {','.join(f'{self.lock_sql(place)} a' for place in range(len(self._keys)))} LIMIT 1"
            )
        lock = self.table_lock.lock
        return sorted(LockName(lock.key, name, lock.text) for name in names)

    def look_up(self) -> dict[int, str]:
        """By place among the rows, the number of a stored row that has the same identity."""
        number = self._table.number_sql
        # A row with a number comes first. CONCAT keeps the server from reading the number's index for the order.
        found = _select(
            self._client.run,
            [
                f"SELECT {place},{number} {rows} ORDER BY CONCAT({number})>'' DESC LIMIT 1"
                for place, rows in enumerate(self.rows_sql)
            ],
        )
        if not all(found.values()):
            raise SerialNumberError(
                f"A row of {self._table.name} with the same {self._names} is stored already, and has no number. "
                "Number that row with assign(), instead of inserting it again."
            )
        if len({(self._scopes[place], number) for place, number in found.items()}) < len(found):
            raise self._indistinct()
        return found

    def check_stored(self, numbers: Mapping[int, str]) -> None:
        """After the insert, check that a later try would find each row, and tell it from the others."""
        found = self.look_up()
        if len(found) < len(self._keys):
            raise ValueError(
                f"A once_per value in {self._names} changes when it is stored (it is cut short or rounded), so a "
                "retry would not find its row. Widen the column, or pass the value as the column keeps it."
            )
        ours = set(numbers.values())
        if any(found[place] != number and found[place] in ours for place, number in numbers.items()):
            raise self._indistinct()

    def rivals(self, reader: Connection, numbers: Mapping[int, str]) -> list[str | None]:
        """The numbers of other committed rows that have the identity of one of these, even after our snapshot.

        :param reader: from ``Client.reader``.
        """
        client, number = self._client, self._table.number_sql
        found = _select(reader.rows, [f"SELECT {place},{number} {self.rows_sql[place]} LIMIT 1" for place in numbers])
        # The reader does not see that this transaction has deleted or changed a row. A locking read does.
        selects = [
            f"SELECT {place},{number} {self.rows_sql[place]} AND IFNULL({number},'')<>{client.text(numbers[place])} "
            "LIMIT 1 FOR UPDATE"
            for place in found
        ]
        with client.brief_waits():
            return list(_select(client.run, selects).values())

    def _indistinct(self) -> ValueError:
        return ValueError(
            f"Two of the rows are equal in the once_per columns ({self._names}). Add a column that tells them apart."
        )


def _select(run: Callable[[str], Iterable[Any]], selects: list[str]) -> dict[int, str]:
    """Run SELECTs that each give a place and a number, or no row, in few requests."""
    return {
        place: number
        for chunk in chunks(selects, _LOOKUP_SIZE)
        for place, number in run(f"SELECT * FROM (({') UNION ALL ('.join(chunk)})) found {ALL}")
    }
