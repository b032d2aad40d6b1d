"""For how long a server has been there to write to, as far as it tells an account with no grants."""

from contextlib import suppress
from dataclasses import dataclass

import pymysql

from airflow_provider_mysqllock._core.mysql.connection import Connection


@dataclass(frozen=True)
class Age:
    seconds: float
    event: str
    """What happened that long ago: ``"started"`` or ``"became writable"``."""
    knows_promotion: bool
    """Whether the server records when it became writable. MariaDB does not."""


def age(conn: Connection) -> Age:
    # Uptime is a difference of whole seconds, so it can be up to one too high.
    uptime = int(conn.rows("SHOW GLOBAL STATUS LIKE 'Uptime'")[0][1]) - 1
    rows: tuple[tuple[int | None], ...] = ()
    if not conn.mariadb:
        with suppress(pymysql.ProgrammingError, pymysql.OperationalError):  # A hardened server hides the table.
            rows = conn.rows(
                "SELECT TIMESTAMPDIFF(MICROSECOND,SET_TIME,NOW(6)) FROM performance_schema.variables_info"
                " WHERE VARIABLE_NAME='read_only'"
            )
    if rows and rows[0][0] is not None and rows[0][0] / 1e6 < uptime:
        return Age(max(0, rows[0][0] / 1e6), "became writable", True)
    return Age(max(0, uptime), "started", bool(rows))
