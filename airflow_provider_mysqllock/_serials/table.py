"""The business table: whether it is fit for serial numbers, and the names of its locks."""

import string
from collections.abc import Collection, Sequence

from airflow_provider_mysqllock._core.lock.names import LockName, digest
from airflow_provider_mysqllock._core.lock.transient import Lendable
from airflow_provider_mysqllock._serials import SerialNumberError
from airflow_provider_mysqllock._serials.catalog import describe
from airflow_provider_mysqllock._serials.client import Client
from airflow_provider_mysqllock._serials.columns import Column
from airflow_provider_mysqllock._serials.pattern import MAX_DIGITS, MAX_LENGTH, Series
from airflow_provider_mysqllock._serials.rows import Row
from airflow_provider_mysqllock._serials.sql import TableName, quote


class Table:
    def __init__(self, client: Client, name: TableName, column: str, scope: Sequence[str]) -> None:
        definition = describe(client, name)
        if definition is None:
            raise SerialNumberError(
                f"Table {name} does not exist, or this account may not use it. Check its letter case, and give "
                "the connection a schema or write table='schema.table'."
            )
        self.name = definition.name
        self.columns = definition.columns
        self.indexes = definition.indexes
        self.number_sql = quote(column)
        if column not in self.columns or self.columns[column].type not in ("char", "varchar"):
            raise SerialNumberError(
                f"Table {self.name} has no CHAR or VARCHAR column {self.number_sql}. Name one, or add one for the "
                "number."
            )
        self.number = self.columns[column]
        self.scope = self.find_columns("scope", scope)
        if unfit := [one for one in self.scope if not one.can_scope]:
            raise SerialNumberError(
                f"scope takes columns of whole numbers, short text, bytes or UUIDs; {unfit[0].name!r} is "
                f"{unfit[0].type.upper()}. For a series per period, put the date in the pattern."
            )
        self._index = self._find_unique_key(scope)
        for index in self.indexes:
            if index.unique and column in index.columns and set(index.columns) < {*scope, column}:
                raise SerialNumberError(
                    f"A UNIQUE key of {self.name} lets only one scope have each number. "
                    f"Run: ALTER TABLE {self.name} DROP INDEX {quote(index.name)}"
                )
        self._length = min(self.number.length or 0, MAX_LENGTH)
        lower = self.number.collated_sql(f"'{string.ascii_lowercase}'")
        self._ignores_case = client.run(f"SELECT {lower}='{string.ascii_uppercase}' LIMIT 1")[0][0]
        self.once_per_lock = Lendable.of(self.lock("once_per"))

    def find_columns(self, option: str, names: Collection[str]) -> list[Column]:
        if unknown := [name for name in names if name not in self.columns]:
            raise SerialNumberError(f"{option} names {unknown[0]!r}, which is no column of {self.name}.")
        return [self.columns[name] for name in names]

    def _find_unique_key(self, scope: Sequence[str]) -> str:
        for index in self.indexes:
            if index.unique and (*sorted(index.columns[:-1]), index.columns[-1]) == (*scope, self.number.name):
                return index.name
        raise SerialNumberError(
            f"Column {self.number_sql} of {self.name} needs a UNIQUE key "
            f"{'that starts with the scope' if scope else 'of its own (or scope=, if each tenant counts for itself)'}, "
            "or another writer could repeat a number. "
            f"Run: ALTER TABLE {self.name} ADD UNIQUE ({', '.join(map(quote, [*scope, self.number.name]))})"
        )

    def refuse_unstored(self, pattern_fields: Collection[str]) -> None:
        if unstored := [name for name in pattern_fields if name not in self.columns]:
            raise ValueError(
                f"The pattern has {{{min(unstored)}}}, which is no column of {self.name}. "
                f"Pass it beside the row: fields={{{min(unstored)!r}: ...}}."
            )

    def scope_of(self, row: Row) -> tuple[object, ...]:
        return tuple(column.scope_value(row[column.name]) for column in self.scope)

    def rows_sql(self, client: Client, series: Series) -> str:
        """What follows FROM in a search of the series' scope. A condition on the number must come next."""
        scope = zip(self.scope, series.scope, strict=True)
        conditions = "".join(f"{column.equals_sql(client, value)} AND " for column, value in scope)
        return f"{self.name} FORCE INDEX ({quote(self._index)}) WHERE {conditions}"

    def stored_name(self, series: Series) -> str:
        """The series as counter rows and lock names have it. This is a stored format."""
        scope = (value.hex() if isinstance(value, bytes) else str(value) for value in series.scope)
        return "\t".join([*scope, str(series.upper() if self._ignores_case else series)])

    def fingerprint_sql(self, client: Client, series: Series) -> str:
        """An expression that is the same for all spellings of a series that the UNIQUE key takes for equal."""
        parts = zip([*self.scope, self.number], [*series.scope, str(series)], strict=True)
        canonical = ",".join(column.canonical_sql(column.key_sql(client, value)) for column, value in parts)
        return f"SHA2(CONCAT_WS(',',{canonical}),256)"

    def lock(self, role: str, text: str = "") -> LockName:
        """A named lock of this column. Its name is a stored format, since all releases must take the same lock."""
        key = digest(self.name.schema or "", self.name.name, self.number.name, role)
        return LockName(key, f"mysqllock:serial:{key}", f"{text or role} of {self.name}")

    def capacity(self, series: Series) -> int:
        """The largest number that fits the column."""
        digits = min(self._length - len(series.prefix) - len(series.suffix), MAX_DIGITS)
        return int("9" * digits) if digits >= series.padding else 0

    def refuse_overflow(self, series: Series, n: int) -> None:
        """Refuse a number that does not fit the column. Outside strict mode, the server would cut it short."""
        if n > self.capacity(series):
            number = series.number(n)
            if len(number) > MAX_LENGTH or n >= 10**MAX_DIGITS:
                raise SerialNumberError(
                    f"{number!r:.80} is past the limit of {MAX_LENGTH} characters and {MAX_DIGITS} digits."
                )
            raise SerialNumberError(
                f"Column {self.number_sql} of {self.name} holds {self._length} characters, too short for {number!r}. "
                f"Widen it with ALTER TABLE, to VARCHAR({len(number) + 4}) for example."
            )
