"""GET_LOCK and RELEASE_LOCK on one connection, and what their answers mean."""

import math

import pymysql

from airflow_provider_mysqllock._core.lock.names import LockName
from airflow_provider_mysqllock._core.mysql.connection import Connection, has_code
from airflow_provider_mysqllock.errors import LockError, LockLostError

_STATEMENT_TIMED_OUT = 3024


def taken(answer: int | None, name: LockName) -> bool:
    """Read GET_LOCK's answer: 1 is ours, 0 is busy, and NULL is an error, never busy."""
    if answer is None:
        raise LockError(
            f"GET_LOCK gave NULL for lock {name}: the wait was killed or the server failed. "
            "Nothing ran; see the server's log.",
            name.text,
        )
    return answer == 1


def get_lock(conn: Connection, name: LockName, seconds: float) -> bool:
    """Take a lock that this session does not hold, waiting up to a finite number of seconds."""
    if seconds <= 0:
        return taken(conn.select(f"GET_LOCK({name.sql},0) a")[0], name)
    # Each form overrides a server-wide limit on statement time, for this statement only.
    if conn.mariadb:
        sql = f"SET STATEMENT max_statement_time=0 FOR SELECT GET_LOCK({name.sql},{seconds:.6f}) a"
    else:  # MySQL rounds the timeout to whole seconds, so the hint is what ends the wait.
        limit = f"/*+ MAX_EXECUTION_TIME({math.ceil(seconds * 1000)}) */"
        sql = f"SELECT {limit} GET_LOCK({name.sql},{math.ceil(seconds)}) a"
    try:
        return taken(conn.rows(f"{sql} LIMIT 1", seconds + conn.answer_timeout)[0][0], name)
    except pymysql.OperationalError as error:
        if not has_code(error, _STATEMENT_TIMED_OUT):
            raise
        # A statement that fails just after the grant keeps the lock.
        return bool(conn.select(f"IS_USED_LOCK({name.sql})=CONNECTION_ID() a")[0])


def released(answer: int | None, name: LockName) -> None:
    """Read RELEASE_LOCK's answer: 1 was ours, 0 is another's, and NULL is free."""
    if answer != 1:
        state = "free" if answer is None else "held by another session"
        raise LockLostError(f"at its release, lock {name} was {state}", name.text)


def release_lock(conn: Connection, name: LockName, lock_sql: str | None = None) -> None:
    """Release the name, or one of its companions."""
    released(conn.select(f"RELEASE_LOCK({lock_sql or name.sql}) a")[0], name)
