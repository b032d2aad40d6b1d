"""The two sources of numbers. Each keeps other writers from a series until the transaction ends."""

from collections.abc import Iterable

from airflow_provider_mysqllock._core.lock.names import LockName
from airflow_provider_mysqllock._serials import counter_table
from airflow_provider_mysqllock._serials.largest import Search
from airflow_provider_mysqllock._serials.pattern import Series
from airflow_provider_mysqllock._serials.rows import MAX_SERIES
from airflow_provider_mysqllock._serials.sql import Link, TableName
from airflow_provider_mysqllock._serials.table import Table


class LargestRow:
    """The business table itself, under a named lock for each series."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.recent: dict[Series, int] = {}
        """The last number that this session saw in each series. Only ever a hint."""

    def locks(self, series: Iterable[Series]) -> list[LockName]:
        """To be held from before the transaction until after it."""
        return [self.table.series_lock(one) for one in series]

    def prepare(self, link: Link, series: Series) -> None:
        """Called before the transaction."""

    def lock(self, link: Link, series: Series) -> int:
        """Called first in the transaction. Returns a number known to have been issued, or 0."""
        last = Search(link, self.table, series).lock_end()
        if series in self.recent:  # A session's first search goes without a hint, since that one looks further.
            self.recent[series] = max(self.recent[series], last)
        return 0

    def claim(self, link: Link, series: Series, issued: int, count: int) -> range:
        """The next numbers, all of them above ``issued``."""
        last = max(issued, Search(link, self.table, series).climb(issued or self.recent.get(series, 0)))
        self.table.refuse_overflow(series, last + count)
        if len(self.recent) > MAX_SERIES:
            self.recent.clear()
        self.recent[series] = last + count
        return range(last + 1, last + count + 1)


class CounterRow(LargestRow):
    """A row of the counter table, which also remembers numbers whose rows are gone."""

    def __init__(self, link: Link, table: Table, name: TableName) -> None:
        super().__init__(table)
        self._name = counter_table.open_counter_table(link, name)

    def locks(self, series: Iterable[Series]) -> list[LockName]:
        return []

    def prepare(self, link: Link, series: Series) -> None:
        """Commit a new series' row by itself: writers that wait for a row that is then rolled back deadlock."""
        if not link.run(self._select(series)):
            last = Search(link, self.table, series).scan()
            link.run(self.upsert(series, str(last), "last_number"))
        link.handle.commit()

    def lock(self, link: Link, series: Series) -> int:
        rows = link.run(f"{self._select(series)} FOR UPDATE")
        super().lock(link, series)
        return int(rows[0][0]) if rows else 0

    def claim(self, link: Link, series: Series, issued: int, count: int) -> range:
        numbers = super().claim(link, series, issued, count)
        link.run(self.upsert(series, str(numbers[-1]), str(numbers[-1])))
        return numbers

    def _spell_key(self, series: Series) -> list[str]:
        return [f"X'{part.encode().hex()}'" for part in counter_table.key(self._name, self.table, series)]

    def upsert(self, series: Series, first: str, update: str) -> str:
        return (
            f"INSERT INTO {self._name} ({','.join(counter_table.KEY)},last_number) "
            f"VALUES ({','.join(self._spell_key(series))},{first}) ON DUPLICATE KEY UPDATE last_number={update}"
        )

    def _select(self, series: Series) -> str:
        where = " AND ".join(map("=".join, zip(counter_table.KEY, self._spell_key(series), strict=True)))
        return f"SELECT last_number FROM {self._name} WHERE {where} LIMIT 1"
