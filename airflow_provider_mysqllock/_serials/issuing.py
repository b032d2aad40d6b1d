"""One call's transaction: the order of its locks, and when it is tried again."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import pymysql
import tenacity
from pymysql.constants import ER

from airflow_provider_mysqllock._core.mysql.connection import has_code
from airflow_provider_mysqllock._serials import SerialNumberError, once
from airflow_provider_mysqllock._serials.pattern import Series
from airflow_provider_mysqllock._serials.rows import Batch
from airflow_provider_mysqllock._serials.sources import LargestRow
from airflow_provider_mysqllock._serials.sql import CONFLICTS, Link
from airflow_provider_mysqllock._serials.table import Table, chunks, spell


class _OvertakenError(Exception):
    """A writer that does not take our locks used one of the numbers first."""


def _is_conflict(error: BaseException) -> bool:
    return isinstance(error, _OvertakenError) or has_code(error, *CONFLICTS)


class Issue:
    """Numbers for one batch.

    :param begin: opens a transaction and gives its cursor.
    """

    def __init__(
        self,
        link: Link,
        batch: Batch,
        once_per: list[str],
        timeout: float,
        begin: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        self._link = link
        self._batch = batch
        self._once_per = once_per
        self._begin = begin
        self._deadline = time.monotonic() + timeout
        self._values = spell(link, batch)
        self._overtaken: dict[Series, int] = {}

    @contextmanager
    def transaction(self, source: LargestRow) -> Iterator[tuple[list[str], Any]]:
        """Insert, yield the numbers and the cursor, and commit. With no row to insert, there is no cursor.

        Named locks are taken before any row lock and released after the commit. The server does not detect a
        deadlock between the two kinds.
        """
        link, table, batch = self._link, source.table, self._batch
        with ExitStack() as stack:
            numbers: dict[int, str] = {}
            if self._once_per:
                once.refuse_unindexed(table, self._once_per)
                stack.enter_context(link.holding([table.once_per_lock()], self._deadline))
                numbers = self._retried(lambda: once.look_up(link, table, self._once_per, batch.rows))
                link.handle.rollback()  # Its snapshot would be older than the series' locks.
                once.refuse_ambiguous(numbers, self._once_per, len(numbers))
            new = {place: table.identity(one) for place, one in enumerate(batch.series) if place not in numbers}
            cursor = None
            if new:
                stack.enter_context(link.holding(source.locks(set(new.values())), self._deadline))
                inserted, cursor = self._retried(lambda: self._attempt(source, new, stack))
                numbers |= inserted
            yield [numbers[place] for place in range(len(batch.rows))], cursor

    def _retried(self, attempt: Callable[[], Any]) -> Any:
        """Only what comes before the caller's block and the commit: those are not safe to repeat."""

        def rolled_back_on_error() -> Any:
            try:
                return attempt()
            except BaseException:
                self._link.handle.rollback()
                raise

        try:
            return tenacity.Retrying(
                retry=tenacity.retry_if_exception(_is_conflict),
                wait=tenacity.wait_random_exponential(multiplier=0.002, max=0.1),
                stop=tenacity.stop_after_delay(self._deadline - time.monotonic()),
            )(rolled_back_on_error)
        except tenacity.RetryError as error:
            cause = error.last_attempt.exception()
            raise SerialNumberError(
                f"No number was issued: other transactions were in the way of all {error.last_attempt.attempt_number} "
                f"tries until the timeout ended (the last: {cause}). Shorten them, or raise timeout."
            ) from cause

    def _attempt(self, source: LargestRow, new: dict[int, Series], outer: ExitStack) -> tuple[dict[int, str], Any]:
        """Insert the rows at these places, and leave the open transaction to ``outer``."""
        link, table, batch = self._link, source.table, self._batch
        counts = dict(sorted(Counter(new.values()).items()))
        for series, count in counts.items():
            table.refuse_overflow(series, count)
            source.prepare(link, series)
        with ExitStack() as stack:
            cursor = stack.enter_context(self._begin())
            # Every lock comes before the first plain read, which fixes what the transaction sees.
            issued = {series: max(source.lock(link, series), self._overtaken.get(series, 0)) for series in counts}
            claimed = {series: source.claim(link, series, issued[series], count) for series, count in counts.items()}
            unused = {series: iter(numbers) for series, numbers in claimed.items()}
            numbers = self._insert(table, cursor, [(place, next(unused[series])) for place, series in new.items()])
            if self._once_per:
                found = once.look_up(link, table, self._once_per, batch.rows)
                once.refuse_ambiguous(found, self._once_per, len(batch.rows))
            outer.push(stack.pop_all())
        return numbers, cursor

    def _insert(self, table: Table, cursor: Any, places_and_numbers: list[tuple[int, int]]) -> dict[int, str]:
        batch = self._batch
        texts = {place: batch.series[place].number(n) for place, n in places_and_numbers}
        literals = [self._link.text(text) for text in texts.values()]
        values = [f"({literal}{self._values[place]}" for place, literal in zip(texts, literals, strict=True)]
        for chunk in chunks(values):
            try:
                cursor.execute(table.insert_sql(batch, values[chunk]))
            except pymysql.IntegrityError as error:
                # Unless one of this statement's numbers is taken, the error is about a key of the caller's.
                if not has_code(error, ER.DUP_ENTRY) or not (taken := table.taken(self._link, literals[chunk])):
                    raise
                for index in taken:
                    place, n = places_and_numbers[chunk][index]
                    self._overtaken[table.identity(batch.series[place])] = n
                raise _OvertakenError(str(error)) from error
        return texts
