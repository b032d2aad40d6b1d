"""Where each series stands: in the business table, in the counter table, and in an earlier system."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from airflow_provider_mysqllock._core.lock.names import LockName
from airflow_provider_mysqllock._serials import counter_table
from airflow_provider_mysqllock._serials.client import Client
from airflow_provider_mysqllock._serials.counter_table import Counters
from airflow_provider_mysqllock._serials.earlier import Earlier, last_earlier
from airflow_provider_mysqllock._serials.largest import Search
from airflow_provider_mysqllock._serials.pattern import Series
from airflow_provider_mysqllock._serials.rows import MAX_SERIES
from airflow_provider_mysqllock._serials.sql import TableName
from airflow_provider_mysqllock._serials.table import Table


@dataclass(frozen=True)
class Options:
    """Those arguments of ``SerialNumbers`` that decide which number comes next."""

    table: TableName
    column: str
    scope: tuple[str, ...]
    counter_table: TableName | None
    start: int
    earlier: tuple[Earlier, ...]


@dataclass
class Known:
    """What a session has learnt about one spelling of a series."""

    series: Series
    fingerprint: str
    """The same for all spellings of the series."""
    lock: LockName
    """The series' lock, which is named after the fingerprint."""
    spelling_locks: list[LockName]
    """The lock that release 0.1 takes for this spelling. Empty with a counter or a scope, where it takes none."""
    earlier: int
    """The last number that an earlier system issued, or 0."""
    counter_names: list[str] = field(default_factory=list)
    """The names of the series' counter rows. There can be several, since release 0.1 gave some spellings their own."""
    last: int = 0
    """The last number that this session issued. It may have been rolled back or passed, so it is only a hint."""


class Numbering:
    """What one session has learnt about a table, its counters and its series.

    It is kept in the session, and not in a ``SerialNumbers``, which Airflow copies and pickles.
    """

    def __init__(self, client: Client, options: Options, database: str | None) -> None:
        self.database = database
        self.table = Table(client, options.table, options.column, options.scope)
        self.counters: Counters | None = None
        self.known: dict[Series, Known] = {}
        self._options = options

    def open_counters(self, client: Client, *, create: bool) -> None:
        if (name := self._options.counter_table) and not self.counters:
            self.counters = Counters.find(client, name, self.table)
            if create and not self.counters:
                counter_table.create(client, name)
                self.counters = Counters.find(client, name, self.table)
                assert self.counters

    def learn(self, client: Client, series: Iterable[Series]) -> dict[Series, Known]:
        """What is known of each series. The server is asked only about those that are new to this session."""
        table, wanted = self.table, dict.fromkeys(series)
        if len(self.known) > 10 * MAX_SERIES:
            self.known.clear()
        if new := [one for one in wanted if one not in self.known]:
            (fingerprints,) = client.run(
                f"SELECT {','.join(f'{table.fingerprint_sql(client, one)} a' for one in new)} LIMIT 1"
            )
            for one, fingerprint in zip(new, fingerprints, strict=True):
                role = f"series {table.stored_name(one)}"
                self.known[one] = Known(
                    one,
                    fingerprint,
                    table.lock(f"fingerprint {fingerprint}", role),
                    [] if self._options.counter_table or table.scope else [table.lock(role)],
                    last_earlier(client, table, one, self._options.earlier),
                )
        return {one: self.known[one] for one in wanted}

    def find_counter_rows(self, client: Client, known: Known) -> None:
        if self.counters and not known.counter_names:
            known.counter_names = self.counters.names_of(client, known.series)

    def counter_names(self, known: Known) -> list[str]:
        return known.counter_names or [self.table.stored_name(known.series)]

    def read_counter(self, client: Client, known: Known, *, lock: bool) -> int:
        """The last number in the counter table, or 0."""
        return self.counters.read(client, self.counter_names(known), lock=lock) if self.counters else 0

    def last(self, search: Search, known: Known, issued: int) -> int:
        """The last number of a series, or 0 if it has none.

        :param issued: a number that is known to have been issued, or 0.
        """
        # A new counter row must start from the very largest number, since that may be archived later.
        if self._options.counter_table and not issued:
            issued = search.scan()
        last = max(issued, search.climb(issued or known.last))
        return last if last >= known.earlier else max(known.earlier, search.climb(known.earlier))

    def following(self, last: int, count: int) -> range:
        first = last + 1 if last else self._options.start
        return range(first, first + count)

    def store_sql(self, known: Known, last: int) -> list[str]:
        """Statements that store a series' last number in the counter table, if there is one."""
        counters = self.counters
        return [counters.set_sql(name, last) for name in self.counter_names(known)] if counters else []
