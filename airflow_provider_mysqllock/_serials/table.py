"""The business table: whether it is fit for serial numbers, and the SQL that writes to it."""

import string
from collections.abc import Iterable, Iterator, Sequence

from airflow_provider_mysqllock._core.lock.names import LockName, digest
from airflow_provider_mysqllock._serials import SerialNumberError
from airflow_provider_mysqllock._serials.catalog import describe
from airflow_provider_mysqllock._serials.pattern import MAX_DIGITS, MAX_LENGTH, Series
from airflow_provider_mysqllock._serials.rows import Batch
from airflow_provider_mysqllock._serials.sql import Link, TableName, quote

STATEMENT_SIZE = 250_000
"""Characters of values in one INSERT: well below any usual max_allowed_packet."""


class Table:
    def __init__(self, link: Link, name: TableName, column: str) -> None:
        definition = describe(link, name)
        if definition is None:
            raise SerialNumberError(
                f"Table {name} does not exist, or this account may not use it. Check its letter case, and give "
                "the connection a schema or write table='schema.table'."
            )
        self.definition = definition
        self.name = definition.name
        self.column_name = column.lower()
        self.column = quote(self.column_name)
        facts = definition.columns.get(self.column_name)
        if facts is None or facts.type not in ("char", "varchar"):
            raise SerialNumberError(
                f"Table {self.name} has no CHAR or VARCHAR column {self.column}. Name one, or add one for the number."
            )
        keys = [index.name for index in definition.indexes if index.unique and index.columns == (self.column_name,)]
        if not keys:
            raise SerialNumberError(
                f"Column {self.column} of {self.name} needs a UNIQUE key of its own, or another writer could "
                f"repeat a number. Run: ALTER TABLE {self.name} ADD UNIQUE ({self.column})"
            )
        self.by_number = f"{self.name} FORCE INDEX ({quote(keys[0])})"
        self._length = min(facts.length, MAX_LENGTH)
        lower = f"CONVERT('{string.ascii_lowercase}' USING {facts.charset}) COLLATE {facts.collation}"
        self._ignores_case = link.run(f"SELECT {lower}='{string.ascii_uppercase}' LIMIT 1")[0][0]

    def identity(self, series: Series) -> Series:
        """Spellings that the UNIQUE key takes for equal have to be one series."""
        return series.upper() if self._ignores_case else series

    def series_lock(self, series: Series) -> LockName:
        return self._lock(f"series {self.identity(series)}")

    def once_per_lock(self) -> LockName:
        """One for the table: two tries may be in different series, and only the server knows which values are equal."""
        return self._lock("once_per")

    def _lock(self, role: str) -> LockName:
        # A stored format: writers of different releases take turns only while it stays the same.
        key = digest(self.name.schema or "", self.name.name, self.column_name, role)
        return LockName(key, f"mysqllock:serial:{key}", f"{role} of {self.name}")

    def capacity(self, series: Series) -> int:
        """The largest number that fits the column."""
        digits = min(self._length - len(series.prefix) - len(series.suffix), MAX_DIGITS)
        return int("9" * digits) if digits >= series.padding else 0

    def refuse_overflow(self, series: Series, n: int) -> None:
        """Outside strict mode, the server would cut the number short."""
        if n > self.capacity(series):
            number = series.number(n)
            if len(number) > MAX_LENGTH or n >= 10**MAX_DIGITS:
                raise SerialNumberError(
                    f"{number!r:.80} is past the limit of {MAX_LENGTH} characters and {MAX_DIGITS} digits."
                )
            raise SerialNumberError(
                f"Column {self.column} of {self.name} holds {self._length} characters, too short for {number!r}. "
                f"Widen it with ALTER TABLE, to VARCHAR({len(number) + 4}) for example."
            )

    def insert_sql(self, batch: Batch, values: Iterable[str]) -> str:
        columns = ",".join([self.column, *map(quote, batch.columns)])
        return f"INSERT INTO {self.name} ({columns}) VALUES {','.join(values)}"

    def taken(self, link: Link, literals: Sequence[str]) -> list[int]:
        """The places, in order, of those of the numbers that a row has. A locking read sees past the snapshot."""
        listed = ",".join(literals)
        rows = link.run(
            f"SELECT FIELD({self.column},{listed}) FROM {self.by_number} WHERE {self.column} IN ({listed}) "
            f"LIMIT {len(literals)} LOCK IN SHARE MODE"
        )
        return sorted(place - 1 for (place,) in rows)


def spell(link: Link, batch: Batch) -> list[str]:
    """For each row, what follows its number in VALUES: ``,'acme',3)``."""
    literal = link.literal
    by_column = [[literal(row[name]) if name in row else "DEFAULT" for row in batch.rows] for name in batch.columns]
    return [",".join(row) + ")" for row in zip([""] * len(batch.rows), *by_column, strict=True)]


def chunks(pieces: Sequence[str], limit: int = STATEMENT_SIZE) -> Iterator[slice]:
    start = size = 0
    for index, piece in enumerate(pieces):
        if size and size + len(piece) > limit:
            yield slice(start, index)
            start, size = index, 0
        size += len(piece)
    if size:
        yield slice(start, None)
