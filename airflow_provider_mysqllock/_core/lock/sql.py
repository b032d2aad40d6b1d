"""The statements and expressions from which the lock protocol is built, and what their answers mean."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import pymysql

from airflow_provider_mysqllock._core.lock.names import LockName, literal
from airflow_provider_mysqllock._core.mysql.connection import Connection, has_code
from airflow_provider_mysqllock.errors import LockError, LockLostError

_STATEMENT_TIMED_OUT = 3024
_POLLS_PER_STATEMENT = 200
_OVERTIME = 5


def taken(answer: int | None, name: LockName) -> bool:
    """Read GET_LOCK's answer: 1 is ours, 0 is busy, and NULL is an error, never busy."""
    if answer is None:
        raise LockError(
            f"GET_LOCK gave NULL for lock {name}: the wait was killed or the server failed. "
            "Nothing ran; see the server's log.",
            name.text,
        )
    return answer == 1


def get_lock(conn: Connection, name: LockName, seconds: float, lock_sql: str | None = None) -> bool:
    """Take the name or one of its companions, which this connection does not hold. The wait must be finite."""
    lock = lock_sql or name.sql
    if seconds <= 0:
        return taken(conn.select(f"GET_LOCK({lock},0) a")[0], name)
    # MySQL rounds the timeout to whole seconds, so there the statement's time limit is what ends the wait.
    timeout = f"{seconds:.6f}" if conn.mariadb else math.ceil(seconds)
    if row := _select_within(conn, f"GET_LOCK({lock},{timeout}) a", seconds):
        return taken(row[0], name)
    # A statement that fails just after the grant keeps the lock.
    return bool(conn.select(f"IS_USED_LOCK({lock})=CONNECTION_ID() a")[0])


def select_after(conn: Connection, busy_sql: str, seconds: float, interval: float, then_sql: str) -> int | None:
    """Have the server wait while a condition is true, and then give an expression. It may stop waiting early.

    BENCHMARK is the only loop that a plain statement has. Once the condition is false its turns cost next to nothing.
    """
    polls = min(_POLLS_PER_STATEMENT, math.ceil(max(0, seconds) / interval))
    wait = f"BENCHMARK({polls},{busy_sql} AND SLEEP({interval}))" if polls else "0"
    # The time limit only overrides the server's. It must not strike after the expression has taken a lock.
    if not (row := _select_within(conn, f"{wait} a,{then_sql} b", _OVERTIME + polls * interval)):
        raise LockError("The server took too long over a look at a lock.")
    return None if row[1] is None else int(row[1])


def _select_within(conn: Connection, columns: str, seconds: float) -> tuple[Any, ...] | None:
    """Select, whatever limit the server has on a statement's time. ``None`` if MySQL ended it after these seconds."""
    if conn.mariadb:
        sql = f"SET STATEMENT max_statement_time=0 FOR SELECT {columns}"
    else:
        sql = f"SELECT /*+ MAX_EXECUTION_TIME({math.ceil(seconds * 1000)}) */ {columns}"
    try:
        return conn.rows(f"{sql} LIMIT 1", seconds + conn.answer_timeout)[0]
    except pymysql.OperationalError as error:
        if not has_code(error, _STATEMENT_TIMED_OUT):
            raise
        return None


def released(answer: int | None, name: LockName) -> None:
    """Read RELEASE_LOCK's answer: 1 was ours, 0 is another's, and NULL is free."""
    if answer != 1:
        state = "free" if answer is None else "held by another session"
        raise LockLostError(f"at its release, lock {name} was {state}", name.text)


def release_lock(conn: Connection, name: LockName, lock_sql: str | None = None) -> None:
    """Release the name, or one of its companions."""
    released(conn.select(f"RELEASE_LOCK({lock_sql or name.sql}) a")[0], name)


def release_all(conn: Connection, locks_sql: Sequence[str]) -> None:
    """Release those of the locks that this connection holds, in this order."""
    if locks_sql:
        conn.rows("DO " + ",".join(f"RELEASE_LOCK({lock})" for lock in locks_sql))


def user(name: LockName, role: str) -> str:
    """An expression for the id of the connection that holds one of a name's companions, or NULL."""
    return f"IS_USED_LOCK({literal(name.companion(role))})"


def nth_user(name: LockName, role: str) -> str:
    """The same, for the companion whose role ends in the column ``n`` of :func:`numbers`."""
    return f"IS_USED_LOCK(CONCAT({literal(name.companion(role))},n))"


@cache
def numbers(count: int, *, backwards: bool = False) -> str:
    """A table with the column ``n``, from 0 to below the count. A loop over it is parsed far faster than a list."""
    values = ",".join(map(str, sorted(range(count), reverse=backwards)))
    return f"JSON_TABLE('[{values}]','$[*]' COLUMNS(n INT PATH '$')) numbers"


def any_of(count: int, expression: str) -> str:
    """An expression for one of the values that are not NULL, as ``n`` goes from 0 to below the count."""
    return f"(SELECT MAX({expression}) FROM {numbers(count)})"
