"""The source of numbers. It keeps other writers from a series until the transaction ends."""

from collections.abc import Iterable

from airflow_provider_mysqllock._core.names import LockName
from airflow_provider_mysqllock._serials.largest import Search
from airflow_provider_mysqllock._serials.pattern import Series
from airflow_provider_mysqllock._serials.rows import MAX_SERIES
from airflow_provider_mysqllock._serials.sql import Link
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
