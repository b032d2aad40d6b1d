"""Business serial numbers, such as ``BATCH-202604-0001``, with no duplicates and no gaps."""

import datetime
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import pendulum
import pymysql

from airflow_provider_mysqllock._core.lock.session import Session
from airflow_provider_mysqllock._serials import SerialNumberError
from airflow_provider_mysqllock._serials.issuing import Issue
from airflow_provider_mysqllock._serials.one_trip import OneTrip
from airflow_provider_mysqllock._serials.pattern import Pattern
from airflow_provider_mysqllock._serials.rows import Batch, Row
from airflow_provider_mysqllock._serials.sources import CounterRow, LargestRow
from airflow_provider_mysqllock._serials.sql import Link, TableName, parse_identifier, quote
from airflow_provider_mysqllock._serials.table import Table
from airflow_provider_mysqllock._values.parsing import Seconds, parse_timeout
from airflow_provider_mysqllock.hooks import MySqlLockHook

__all__ = ["SerialNumberError", "SerialNumbers"]

Day = datetime.date | str | None


class _Known(NamedTuple):
    """What a session has learnt about the tables. Not kept in a SerialNumbers, which Airflow copies and pickles."""

    database: str | None
    source: LargestRow
    one_trip: OneTrip | None


class SerialNumbers:
    """Inserts rows with the next numbers of a series. A number commits with its row, or is not used up.

    .. code-block:: python

        batches = SerialNumbers(table="order_batches", column="batch_no", pattern="BATCH-{date:%Y%m}-{n:04d}")
        batches.insert(hook, {"customer": "acme", "ref": run_id}, date=day, once_per=["ref"])

    Making one does no I/O, so it can stand at the top of a DAG file.

    :param table: ``name`` or ``schema.name``.
    :param column: a CHAR or VARCHAR column with a UNIQUE key of its own.
    :param pattern: a format string with ``{n}``, and optionally ``{date}`` and columns of the row. Numbers start
        again from 1 whenever the text around ``{n}`` changes.
    :param counter_table: keep the last number of each series in this table, which is created on first use.
        Without it the largest number in ``table`` counts, so deleting the last row frees its number.
    :param timezone: the zone to which an aware datetime is converted before it is formatted.
    :param timeout: how long a call goes on waiting and trying again. ``None`` or negative: no limit.
    """

    def __init__(
        self,
        *,
        table: str,
        column: str,
        pattern: str,
        counter_table: str | None = None,
        timezone: str | datetime.tzinfo = "UTC",
        timeout: Seconds | None = 120,
    ) -> None:
        self._table = TableName.parse("table", table)
        self._column = parse_identifier("column", column)
        self._pattern = Pattern(pattern, _parse_timezone(timezone))
        self._counter_table = None if counter_table is None else TableName.parse("counter_table", counter_table)
        self._timeout = parse_timeout("timeout", timeout)
        self._key = f"{self._table} {quote(self._column)} {self._counter_table}"

    def insert(self, hook: MySqlLockHook, row: Row, *, date: Day = None, once_per: Iterable[str] | None = None) -> str:
        """Insert a row with the next number, commit, and return the number.

        :param row: values by column name, without the number's column.
        :param date: for ``{date}``. A date, a datetime, or ISO 8601 text.
        :param once_per: indexed columns that identify the row. If a stored row has the same values in them, its
            number is returned and nothing is inserted, which makes a retry safe.
        :raises SerialNumberError: the table is unfit, a transaction is open, or the timeout ended.
        """
        return self.insert_many(hook, [row], date=date, once_per=once_per)[0]

    def insert_many(
        self, hook: MySqlLockHook, rows: Iterable[Row], *, date: Day = None, once_per: Iterable[str] | None = None
    ) -> list[str]:
        """Like :meth:`insert`, for all of the rows or none. In each series, the new numbers are consecutive."""
        batch = Batch(rows, self._column, self._pattern, date)
        if not batch.rows:
            return []
        known: _Known | None = _session_of(hook).memo.get(self._key)
        if known and known.one_trip and not once_per and (numbers := known.one_trip.insert(batch)):
            return numbers
        with self._issue(hook, batch, once_per) as (numbers, _):
            return numbers

    @contextmanager
    def transaction(
        self, hook: MySqlLockHook, row: Row, *, date: Day = None, once_per: Iterable[str] | None = None
    ) -> Iterator[tuple[str, Any]]:
        """Like :meth:`insert`, but yield the number and a cursor, and commit at the end of the block.

        The row is in the table by then, and ``cursor.lastrowid`` is its AUTO_INCREMENT id. An error rolls back
        the row, the block's writes and the number. Other writers of the series wait, so keep the block short.

        If ``once_per`` finds the row, an earlier try has committed the whole block, and the cursor is ``None``.
        """
        with self._issue(hook, Batch([row], self._column, self._pattern, date), once_per) as (numbers, cursor):
            yield numbers[0], cursor

    @contextmanager
    def _issue(
        self, hook: MySqlLockHook, batch: Batch, once_per: Iterable[str] | None
    ) -> Iterator[tuple[list[str], Any]]:
        once_columns = batch.parse_once_per(once_per)
        session = _session_of(hook)
        with session.transactions.mutex:
            if session.transactions.is_open():
                raise SerialNumberError(
                    "A serial number needs a transaction of its own, and one is open on this hook. Commit or roll "
                    "back first. To write more with the number, do it inside "
                    "`with serials.transaction(hook, row) as (number, cursor):`."
                )
            try:
                link = Link(session, hook.get_conn())
                issue = Issue(link, batch, once_columns, self._timeout, hook.transaction)
                with issue.transaction(self._source(link)) as numbers_and_cursor:
                    yield numbers_and_cursor
            except (SerialNumberError, pymysql.ProgrammingError):
                session.memo.pop(self._key, None)  # The table may be altered next.
                raise

    def _source(self, link: Link) -> LargestRow:
        try:
            isolation = "@@tx_isolation" if link.session.main.mariadb else "@@transaction_isolation"
            ((database, level),) = link.run(f"SELECT DATABASE(),{isolation} LIMIT 1")
            if level == "READ-UNCOMMITTED":
                raise SerialNumberError(
                    "This session is READ UNCOMMITTED, so it could count a number that is then rolled back. "
                    "Use any other isolation level."
                )
            known: _Known | None = link.session.memo.get(self._key)
            if not known or known.database != database:
                table = Table(link, self._table, self._column)
                if self._counter_table:
                    counter = CounterRow(link, table, self._counter_table)
                    known = _Known(database, counter, OneTrip(link.session, counter, database))
                else:
                    known = _Known(database, LargestRow(table), None)
                link.session.memo[self._key] = known
            return known.source
        finally:
            link.handle.rollback()


def _session_of(hook: MySqlLockHook) -> Session:
    if not isinstance(hook, MySqlLockHook):
        raise ValueError(f"SerialNumbers needs a MySqlLockHook, which keeps one session, not {hook!r:.80}.")
    return hook._session()


def _parse_timezone(value: object) -> datetime.tzinfo:
    if isinstance(value, datetime.tzinfo):
        return value
    names = {name.lower(): name for name in pendulum.timezones()} if value != "UTC" else {"utc": "UTC"}
    if name := names.get(str(value).strip().lower()):
        return pendulum.timezone(name)
    raise ValueError(f"timezone must be a tzinfo or a name such as 'Europe/Berlin', not {value!r:.80}.")
