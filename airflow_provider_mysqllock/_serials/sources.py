"""The two sources of numbers. Each keeps other writers from a series until the transaction ends."""

import operator
from collections.abc import Iterable

from airflow_provider_mysqllock._core.names import LockName
from airflow_provider_mysqllock._serials import counter_table
from airflow_provider_mysqllock._serials.largest import Search
from airflow_provider_mysqllock._serials.pattern import Series
from airflow_provider_mysqllock._serials.rows import MAX_SERIES, Batch
from airflow_provider_mysqllock._serials.sql import Link, TableName
from airflow_provider_mysqllock._serials.table import Table


class LargestRow:
    """The business table itself, under a named lock for each series."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._recent: dict[Series, int] = {}
        """The last number that this session asked for in each series. Only ever a hint."""

    def locks(self, series: Iterable[Series]) -> list[LockName]:
        """To be held from before the transaction until after it."""
        return [self.table.series_lock(one) for one in series]

    def prepare(self, link: Link, series: Series) -> None:
        """Called before the transaction."""

    def lock(self, link: Link, series: Series) -> int:
        """Called first in the transaction. Returns a number known to have been issued, or 0."""
        Search(link, self.table, series).lock_end()
        return 0

    def claim(self, link: Link, series: Series, issued: int, count: int) -> range:
        """The next numbers, all of them above ``issued``."""
        last = max(issued, Search(link, self.table, series).climb(issued or self._recent.get(series, 0)))
        self.table.refuse_overflow(series, last + count)
        if len(self._recent) > MAX_SERIES:
            self._recent.clear()
        self._recent[series] = last + count
        return range(last + 1, last + count + 1)


class CounterRow(LargestRow):
    """A row of the counter table, which also remembers numbers whose rows are gone."""

    def __init__(self, link: Link, table: Table, name: TableName) -> None:
        super().__init__(table)
        self._name = counter_table.open_counter_table(link, name)
        self._spelt: tuple[object, str, list[str]] | None = None

    def locks(self, series: Iterable[Series]) -> list[LockName]:
        return []

    def prepare(self, link: Link, series: Series) -> None:
        """Commit a new series' row by itself: writers that wait for a row that is then rolled back deadlock."""
        if not link.run(self._select(series)):
            last = Search(link, self.table, series).scan()
            link.run(self._upsert(series, str(last), "last_number"))
        link.handle.commit()

    def lock(self, link: Link, series: Series) -> int:
        rows = link.run(f"{self._select(series)} FOR UPDATE")
        super().lock(link, series)
        return int(rows[0][0]) if rows else 0

    def claim(self, link: Link, series: Series, issued: int, count: int) -> range:
        numbers = super().claim(link, series, issued, count)
        link.run(self._upsert(series, str(numbers[-1]), str(numbers[-1])))
        return numbers

    def insert_in_one_trip(self, link: Link, batch: Batch, values: list[str], database: str | None) -> range | None:
        """Count, insert and commit with one request, so that no writer waits for another's network.

        Only for a series that this session has claimed from before. If anything is unusual, the INSERT fails
        with an integer overflow and the caller rolls back: outside a stored program, there is no IF statement.
        """
        series, count = batch.series[0], len(values)
        identity = self.table.identity(series)
        if identity not in self._recent:
            return None
        width = max(series.padding, len(str(self._recent[identity] + 1)))
        shape = (series, count, width, database)
        key = (shape, link.text("\\"))  # The sql_mode decides how text is spelt.
        if self._spelt is None or self._spelt[0] != key:
            self._spelt = key, *self._spell_one_trip(link, *shape)
        _, count_sql, numbers_sql = self._spelt
        insert_sql = self.table.insert_sql(batch, map(operator.add, numbers_sql, values))
        self._recent[identity] = last = link.handle.write_and_commit(count_sql, insert_sql)
        return range(last - count + 1, last + 1)

    def _spell_one_trip(
        self, link: Link, series: Series, count: int, width: int, database: str | None
    ) -> tuple[str, list[str]]:
        """The statement that counts, and the start of each row's values."""
        # LPAD cuts a longer number short, so all the numbers must be as wide as we expect.
        lowest = 10 ** (width - 1) - 1 if width > series.padding else 0
        highest = min(10**width - 1, self.table.capacity(series)) - count
        usual = f"last_number BETWEEN {lowest} AND {highest} AND DATABASE()<=>{link.literal(database)}"
        # LAST_INSERT_ID() becomes the last of the numbers, or 0 if the row is gone or not as usual.
        counted = f"IF({usual},LAST_INSERT_ID(last_number+{count}),last_number)"
        numbers = [f"LAST_INSERT_ID()-{back}" for back in reversed(range(count))]
        numbers[0] = "0*(~0+(LAST_INSERT_ID()=0))+" + numbers[0]  # ~0 is the largest integer.
        before = f"{link.text(series.prefix)}," if series.prefix else ""
        after = f",{link.text(series.suffix)}" if series.suffix else ""
        return (
            self._upsert(series, "LAST_INSERT_ID(0)", counted),
            [f"(CONCAT({before}LPAD({n},{width},0){after})" for n in numbers],
        )

    def _spell_key(self, series: Series) -> list[str]:
        return [f"X'{part.encode().hex()}'" for part in counter_table.key(self._name, self.table, series)]

    def _upsert(self, series: Series, first: str, update: str) -> str:
        return (
            f"INSERT INTO {self._name} ({','.join(counter_table.KEY)},last_number) "
            f"VALUES ({','.join(self._spell_key(series))},{first}) ON DUPLICATE KEY UPDATE last_number={update}"
        )

    def _select(self, series: Series) -> str:
        where = " AND ".join(map("=".join, zip(counter_table.KEY, self._spell_key(series), strict=True)))
        return f"SELECT last_number FROM {self._name} WHERE {where} LIMIT 1"
