"""How a triggerer passes its place at the front of a line to the task that it has woken.

The triggerer takes ``turn`` and keeps its place while the task starts. The task asks for the lock, and then holds
``arrived`` until the triggerer has seen that and let go. Without this, the triggerer would miss a short task.
"""

from airflow_provider_mysqllock._core.lock.names import LockName, literal
from airflow_provider_mysqllock._core.lock.sql import get_lock, release_all, user
from airflow_provider_mysqllock._core.mysql.connection import Connection

_ANSWER_TIME = 0.5


def begin(conn: Connection, name: LockName) -> bool:
    """False while another waiter's turn has not quite ended."""
    return not has_arrived(conn, name) and get_lock(conn, name, 0, _turn_sql(name))


def has_arrived(conn: Connection, name: LockName) -> bool:
    return bool(conn.select(f"{user(name, 'arrived')} a")[0])


def end(conn: Connection, name: LockName) -> None:
    release_all(conn, [_turn_sql(name)])


def arrive(conn: Connection, name: LockName) -> None:
    arrived = literal(name.companion("arrived"))
    get_lock(conn, name, 0, arrived)
    get_lock(conn, name, _ANSWER_TIME, _turn_sql(name))
    release_all(conn, [arrived, _turn_sql(name)])


def _turn_sql(name: LockName) -> str:
    return literal(name.companion("turn"))
