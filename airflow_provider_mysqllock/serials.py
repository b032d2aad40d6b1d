"""Business serial numbers, such as ``BATCH-202604-0001``, with no duplicates and no gaps."""

import datetime
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import pendulum
import pymysql

from airflow_provider_mysqllock._core.lock.names import digest
from airflow_provider_mysqllock._serials import SerialNumberError, shortcut
from airflow_provider_mysqllock._serials.client import Client
from airflow_provider_mysqllock._serials.earlier import Entries, parse_earlier
from airflow_provider_mysqllock._serials.issuing import Block, Issue, Issued
from airflow_provider_mysqllock._serials.largest import Search
from airflow_provider_mysqllock._serials.numbering import Numbering, Options
from airflow_provider_mysqllock._serials.pattern import MAX_DIGITS, Pattern
from airflow_provider_mysqllock._serials.rows import (
    Row,
    parse_fields,
    parse_row,
    parse_rows,
    require_values,
    series_of,
)
from airflow_provider_mysqllock._serials.sql import TableName, parse_columns, parse_identifier
from airflow_provider_mysqllock._serials.table import Table
from airflow_provider_mysqllock._serials.writes import Assign, Insert, Write
from airflow_provider_mysqllock._values.parsing import Seconds, parse_timeout
from airflow_provider_mysqllock.hooks import MySqlLockHook, internals

__all__ = ["SerialNumberError", "SerialNumbers"]

Day = datetime.date | str | None
Columns = Iterable[str] | None

_Plan = Callable[[Client, Table, bool], Write]
"""Makes a call's write, once its table is known. The flag is true for the shortcut."""


class SerialNumbers:
    """Gives rows the next numbers of a series. A number commits with its row, or is not used up.

    .. code-block:: python

        batches = SerialNumbers(table="order_batches", column="batch_no", pattern="BATCH-{date:%Y%m}-{n:04d}")
        batches.insert(hook, {"customer": "acme", "ref": run_id}, date=day, once_per=["ref"])

    Making one does no I/O, so it can stand at the top of a DAG file.

    :param table: ``name`` or ``schema.name``.
    :param column: a CHAR or VARCHAR column with a UNIQUE key of its own, or one on ``scope`` and the column.
    :param pattern: a format string with ``{n}``, and optionally ``{date}`` and columns of the row. A new series
        begins whenever the text around ``{n}`` changes.
    :param counter_table: keep the last number of each series in this table, which is created on first use.
        Without it the largest number in ``table`` counts, so deleting the last row frees its number.
    :param start: the first number of a series that has none yet.
    :param continue_after: the last numbers of an earlier system, whose rows are not in the table. Their series
        go on from them. With ``scope``, give each as a dict of the scope's columns and ``column``.
    :param scope: columns, such as a company, for each of whose values the series count on their own.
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
        start: int | str = 1,
        continue_after: Entries = None,
        scope: Columns = None,
        timezone: str | datetime.tzinfo = "UTC",
        timeout: Seconds | None = 120,
    ) -> None:
        self._pattern = Pattern(pattern, _parse_timezone(timezone))
        self._timeout = parse_timeout("timeout", timeout)
        column, scope = parse_identifier("column", column).lower(), parse_columns("scope", scope)
        if column in scope:
            raise ValueError(f"scope must leave out {column!r}, which is where the number goes.")
        self._options = Options(
            TableName.parse("table", table),
            column,
            scope,
            None if counter_table is None else TableName.parse("counter_table", counter_table),
            _parse_start(start),
            parse_earlier(continue_after, self._pattern, column, scope),
        )
        self._memo_key = digest(repr(self._options))

    def insert(
        self, hook: MySqlLockHook, row: Row, *, date: Day = None, once_per: Columns = None, fields: Row | None = None
    ) -> str:
        """Insert a row with the next number, commit, and return the number.

        :param row: values by column name, without the number's column.
        :param date: for ``{date}``. A date, a datetime, or ISO 8601 text.
        :param once_per: indexed columns that identify the row in its scope. If a stored row has the same values
            in them, its number is returned and nothing is inserted, which makes a retry safe.
        :param fields: values for the pattern that no column stores, such as a fiscal year.
        :raises SerialNumberError: the table is unfit, a transaction is open, or the timeout ended.
        """
        return self.insert_many(hook, [row], date=date, once_per=once_per, fields=fields)[0]

    def insert_many(
        self,
        hook: MySqlLockHook,
        rows: Iterable[Row],
        *,
        date: Day = None,
        once_per: Columns = None,
        fields: Row | None = None,
    ) -> list[str]:
        """Like :meth:`insert`, for all of the rows or none. In each series, the new numbers are consecutive."""
        parsed = parse_rows(rows, self._options.column)
        return self._issue(hook, self._plan_insert(parsed, date, once_per, fields)) if parsed else []

    def assign(self, hook: MySqlLockHook, key: Row, *, date: Day = None, fields: Row | None = None) -> str:
        """Give a stored row the next number, commit, and return the number. A row that has one keeps it.

        :param key: the row's values in a PRIMARY or UNIQUE key. The pattern and the scope read the stored row.
        :raises SerialNumberError: there is no such row, or as for :meth:`insert`.
        """
        key, given = parse_row(key, "The key"), parse_fields(fields, self._pattern)
        require_values("The key", key, [key])

        def plan(client: Client, table: Table, for_shortcut: bool) -> Write:
            table.refuse_unstored(self._pattern.columns - given.keys())
            return Assign(client, table, key, self._pattern, date, given, read=not for_shortcut)

        return self._issue(hook, plan)[0]

    @contextmanager
    def transaction(
        self, hook: MySqlLockHook, row: Row, *, date: Day = None, once_per: Columns = None, fields: Row | None = None
    ) -> Iterator[tuple[str, Any]]:
        """Like :meth:`insert`, but yield the number and a cursor, and commit at the end of the block.

        The row is in the table by then, and ``cursor.lastrowid`` is its AUTO_INCREMENT id. Numbers that the block
        takes on the same hook commit with it. An error rolls back the rows, the block's writes and the numbers.
        Other writers of these series wait, so keep the block short.

        If ``once_per`` finds the row, an earlier try has committed the whole block, and the cursor is ``None``.
        """
        plan = self._plan_insert(parse_rows([row], self._options.column), date, once_per, fields)
        with self._call(hook) as (client, issue), ExitStack() as stack:
            numbers, cursor = issue.retried(lambda: stack.enter_context(self._attempt(client, issue, plan)))
            if cursor is None:
                stack.close()
                yield numbers[0], None
                return
            memo = client.session.memo
            outer, memo[Block] = memo.get(Block), issue.block
            try:
                yield numbers[0], cursor
            finally:
                memo[Block] = outer
            client.deadline = time.monotonic() + self._timeout  # The commit gets a timeout of its own.
            with issue.explained():
                stack.close()

    def last(
        self, hook: MySqlLockHook, row: Row | None = None, *, date: Day = None, fields: Row | None = None
    ) -> str | None:
        """The last number of the series that this row would be in, or ``None``. It writes and locks nothing."""
        parsed = [{} if row is None else parse_row(row)]
        require_values("scope", self._options.scope, parsed)
        (series,) = series_of(parsed, self._pattern, date, parse_fields(fields, self._pattern))

        def read() -> str | None:
            numbering = self._numbering(client, create=False)
            scoped = series._replace(scope=numbering.table.scope_of(parsed[0]))
            known = numbering.learn(client, [scoped])[scoped]
            numbering.find_counter_rows(client, known)
            counted = numbering.read_counter(client, known, lock=False)
            last = numbering.last(Search(client, numbering.table, scoped), known, counted)
            return series.number(last) if last else None

        with self._call(hook, writes=False) as (client, issue):
            return issue.retried(read)

    def _plan_insert(self, rows: list[dict[str, Any]], day: Day, once_per: Columns, fields: Row | None) -> _Plan:
        once_columns, given = parse_columns("once_per", once_per), parse_fields(fields, self._pattern)
        require_values("once_per", once_columns, rows)
        require_values("scope", self._options.scope, rows)
        series = series_of(rows, self._pattern, day, given)

        def plan(client: Client, table: Table, for_shortcut: bool) -> Write:
            table.refuse_unstored([name for name in self._pattern.columns if name in rows[0]])
            return Insert(client, table, rows, series, once_columns)

        return plan

    def _issue(self, hook: MySqlLockHook, plan: _Plan) -> list[str]:
        def by_shortcut() -> list[str] | None:
            numbering: Numbering | None = client.session.memo.get(self._memo_key)
            if not numbering or client.in_transaction:
                return None
            return shortcut.issue(client, numbering, lambda: plan(client, numbering.table, True))

        def step_by_step() -> list[str]:
            with self._attempt(client, issue, plan) as issued:
                return issued.numbers

        with self._call(hook) as (client, issue):
            return by_shortcut() or issue.retried(step_by_step)

    def _attempt(self, client: Client, issue: Issue, plan: _Plan) -> AbstractContextManager[Issued]:
        numbering = self._numbering(client, create=True)
        return issue.attempt(numbering, plan(client, numbering.table, False))

    @contextmanager
    def _call(self, hook: MySqlLockHook, *, writes: bool = True) -> Iterator[tuple[Client, Issue]]:
        """Check the hook, and keep other threads out of its transaction for the length of a call."""
        if not isinstance(hook, MySqlLockHook):
            raise ValueError(f"SerialNumbers needs a MySqlLockHook, which keeps one session, not {hook!r:.80}.")
        session = internals(hook).session()
        with session.transactions.mutex:
            client, outer = Client(session, hook.get_conn(), self._timeout), session.memo.get(Block)
            client.in_transaction = session.transactions.is_open()
            if client.in_transaction and writes and not outer:
                raise SerialNumberError(
                    "A serial number needs a transaction of its own, and one is open on this hook. Commit or roll "
                    "back first. To write more with the number, do it inside "
                    "`with serials.transaction(hook, row) as (number, cursor):`."
                )
            try:
                yield client, Issue(client, hook.transaction, outer)
            except SerialNumberError, ValueError, pymysql.ProgrammingError:
                session.memo.pop(self._memo_key, None)  # The user may now alter the table, so describe it afresh.
                raise

    def _numbering(self, client: Client, *, create: bool) -> Numbering:
        """What this session knows of the table and its series, for the schema that is now in use.

        :param create: create the counter table if it is missing.
        """
        ((database, isolation),) = client.run(f"SELECT DATABASE(),{client.isolation_sql} LIMIT 1")
        if isolation == "READ-UNCOMMITTED":
            raise SerialNumberError(
                "This session is READ UNCOMMITTED, so it could count a number that is then rolled back. "
                "Use any other isolation level."
            )
        numbering: Numbering | None = client.session.memo.get(self._memo_key)
        if not numbering or numbering.database != database:
            numbering = client.session.memo[self._memo_key] = Numbering(client, self._options, database)
        numbering.open_counters(client, create=create)
        return numbering


def _parse_start(value: object) -> int:
    text = str(value).strip()
    if not re.fullmatch(f"0*[1-9][0-9]{{0,{MAX_DIGITS - 1}}}", text):
        raise ValueError(f"start must be a whole number from 1, of up to {MAX_DIGITS} digits, not {value!r:.80}.")
    return int(text)


def _parse_timezone(value: object) -> datetime.tzinfo:
    if isinstance(value, datetime.tzinfo):
        return value
    names = {name.lower(): name for name in pendulum.timezones()} if value != "UTC" else {"utc": "UTC"}
    if name := names.get(str(value).strip().lower()):
        return pendulum.timezone(name)
    raise ValueError(f"timezone must be a tzinfo or a name such as 'Europe/Berlin', not {value!r:.80}.")
