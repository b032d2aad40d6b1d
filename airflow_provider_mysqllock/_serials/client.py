"""Send one call's SQL on the hook's session, so that no wait outlasts the call's timeout."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from datetime import date, timedelta
from datetime import time as time_of_day
from decimal import Decimal
from enum import Enum
from typing import Any

import pymysql
from pymysql import converters
from pymysql.constants import ER

from airflow_provider_mysqllock._core.lock.session import Session
from airflow_provider_mysqllock._core.mysql.connection import Connection
from airflow_provider_mysqllock._core.mysql.transactions import Handle

# CHECKREAD is MariaDB's answer to locking a row that has changed since the snapshot.
CONFLICTS = (ER.LOCK_DEADLOCK, ER.LOCK_WAIT_TIMEOUT, ER.CHECKREAD)

_LONGEST_WAIT = 10**6
"""Seconds. The server takes no unlimited wait."""
BRIEF_WAIT = 1
"""Seconds. This is the shortest wait for a table or a row that both servers take."""

# The first limits a wait for a table or for a backup's lock, and the second a wait for a row.
_WAITS = ("lock_wait_timeout", "innodb_lock_wait_timeout")
_LIMIT_WAITS = "SET " + ",".join(
    f"@mysqllock_{name}=@@{name},{name}=CAST(LEAST(@@{name},{{0}}) AS UNSIGNED)" for name in _WAITS
)
_RESTORE_WAITS = ",".join(f"{name}=@mysqllock_{name}" for name in _WAITS)


class Client:
    """Each request limits the session's waits for locks, and puts the user's settings back at its end."""

    def __init__(self, session: Session, handle: Handle, timeout: float) -> None:
        self.session = session
        self.text = session.main.escape
        """A ``str`` as a literal, for the session's ``sql_mode``."""
        self.timeout = timeout
        self.deadline = time.monotonic() + timeout
        self.in_transaction = False
        """Whether requests are part of an open transaction. If not, each is a transaction of its own."""
        self.isolation_sql = "@@tx_isolation" if session.main.mariadb else "@@transaction_isolation"
        self._handle = handle
        self._longest_wait = _LONGEST_WAIT

    def run(self, *statements: str) -> list[Any]:
        """Send statements in one round trip. Returns the last one's rows, as tuples. An error stops the rest."""
        return list(self.results(*statements)[-1].rows or ())

    def results(self, *statements: str, variables: Mapping[str, str] = {}, last: str = "") -> list[Any]:
        """Like :meth:`run`, but gives the result of each statement.

        :param variables: expressions to evaluate before the statements, in this order, by the user variable for each.
        :param last: an expression to evaluate after the commit, or after an error.
        """
        conn = self.session.main
        begin = self._limit_waits() + "".join(f",{name}={value}" for name, value in variables.items())
        end = "SET " + (last and f"@mysqllock_last={last},") + _RESTORE_WAITS
        results: list[Any] = []
        with conn.mutex:
            try:
                self._handle.query(";".join([begin, *statements, *([] if self.in_transaction else ["COMMIT"]), end]))
                results.append(conn.result)
                while conn.result.has_next:
                    self._handle.next_result()
                    results.append(conn.result)
            except BaseException:
                self.clean_up()
                with suppress(pymysql.Error):
                    conn.rows(end if results else f"DO {last or 0}")  # A SET that fails sets nothing.
                raise
        return results[1 : len(statements) + 1]

    def clean_up(self) -> None:
        """Roll back after an error. Inside an open transaction, that is left to the code that opened it."""
        if not self.in_transaction:
            self._handle.rollback()

    @contextmanager
    def limited_waits(self) -> Iterator[None]:
        """Limit the waits of statements that are not sent by this class."""
        self.session.main.rows(self._limit_waits())
        try:
            yield
        finally:
            with suppress(pymysql.Error):
                self.session.main.rows(f"SET {_RESTORE_WAITS}")

    @contextmanager
    def brief_waits(self) -> Iterator[None]:
        """Wait only briefly for any one table or row, because other writers are waiting for this one."""
        self._longest_wait = BRIEF_WAIT
        try:
            yield
        finally:
            self._longest_wait = _LONGEST_WAIT

    @contextmanager
    def reader(self) -> Iterator[Connection]:
        """Open another connection, which reads what is committed now, and reads literals as this session does.

        The open transaction cannot do that itself. Its plain reads see its snapshot, and its locking reads either
        wait for uncommitted rows or skip committed rows that are locked.
        """
        main, settings = self.session.main, self.session.settings
        sql_mode, time_zone = main.select("@@sql_mode,@@time_zone")
        # Without autocommit the reads are in a transaction, which a proxy does not send to a replica.
        conn = Connection(
            settings.fresh_endpoint(), answer_timeout=main.answer_timeout, autocommit=False, **settings.main_args
        )
        try:
            conn.rows(f"SET sql_mode='{sql_mode}',time_zone='{time_zone}',lock_wait_timeout={BRIEF_WAIT}")
            conn.rows("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
            yield conn
        finally:
            conn.hang_up()

    def _limit_waits(self) -> str:
        """The server counts these waits in whole seconds, from 1."""
        return _LIMIT_WAITS.format(max(1, math.ceil(min(self.deadline - time.monotonic(), self._longest_wait))))

    def literal(self, value: object) -> str:
        if type(value) is str:
            return self.text(value)
        if type(value) is int:
            return str(value)
        if isinstance(value, Enum):
            return self.literal(value.value)
        if isinstance(value, bytes | bytearray | memoryview):
            return f"X'{value.hex()}'"
        if isinstance(value, Mapping | Set | Sequence) and not isinstance(value, str):
            raise ValueError(f"A column takes one value, not {value!r:.80}. For a JSON column, pass json.dumps(value).")
        if is_missing(value):
            return "NULL"
        if isinstance(value, float):
            return converters.escape_float(float(value))
        if isinstance(value, int | Decimal | date | time_of_day | timedelta):
            # PyMySQL goes by the exact type, and would write pendulum's subclasses as text that MariaDB rejects.
            known = next(kind for kind in type(value).__mro__ if kind in converters.encoders)
            return converters.encoders[known](value, converters.encoders)
        return self.text(str(value))


def is_missing(value: object) -> bool:
    """True for ``None``, and for what pandas and NumPy have in its place: NaN, NaT and NA."""
    try:
        return value is None or bool(value != value)
    except TypeError:  # NA will not say whether it equals itself.
        return True
