"""Ask one server about many locks at once, on a session that holds none of them."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import pymysql

from airflow_provider_mysqllock._core.lock.names import LockName, digest, literal, parse_name
from airflow_provider_mysqllock._core.mysql.connection import Connection
from airflow_provider_mysqllock._core.mysql.endpoint import Endpoint

MAX_LISTED = 10_000
_COLUMNS_PER_QUERY = 1000


@dataclass(frozen=True)
class Claim:
    """The connection ids that have a name and its marker."""

    name: int | None
    marker: int | None


@contextmanager
def connect(endpoint: Endpoint, answer_timeout: float) -> Iterator[Connection]:
    """A session that waits no longer than ``answer_timeout`` for any answer."""
    timeout = min(answer_timeout, endpoint.driver_args["connect_timeout"])
    endpoint = replace(endpoint, driver_args={**endpoint.driver_args, "connect_timeout": timeout})
    conn = Connection(endpoint, answer_timeout=answer_timeout, charset="utf8mb4", autocommit=True)
    try:
        conn.rows(f"SET SESSION wait_timeout={math.ceil(10 * answer_timeout)},sql_select_limit={2**63}")
        yield conn
    finally:
        conn.hang_up()


def _evaluate(conn: Connection, expressions: Sequence[str]) -> list[int | None]:
    chunks = (expressions[at : at + _COLUMNS_PER_QUERY] for at in range(0, len(expressions), _COLUMNS_PER_QUERY))
    return [value for chunk in chunks for value in conn.select(" a,".join(chunk) + " a")]


def claims(conn: Connection, names: Collection[LockName]) -> dict[LockName, Claim]:
    ids = _evaluate(conn, [f"IS_USED_LOCK({sql})" for name in names for sql in (name.sql, name.marker_sql)])
    found = {name: Claim(*pair) for name, *pair in zip(names, ids[::2], ids[1::2], strict=True)}
    # A group's members keep the next holder out after their own has gone.
    free = [name for name, claim in found.items() if claim == Claim(None, None)]
    for name, member in zip(free, _evaluate(conn, [name.any_member_sql for name in free]), strict=True):
        found[name] = Claim(None, member)
    return found


def owners(conn: Connection, names: Collection[LockName]) -> dict[LockName, int | None]:
    """The connection id that has each name itself."""
    return dict(zip(names, _evaluate(conn, [f"IS_USED_LOCK({name.sql})" for name in names]), strict=True))


def held(conn: Connection, tags: Collection[str]) -> set[str]:
    ids = _evaluate(conn, [f"IS_USED_LOCK({literal(tag)})" for tag in tags])
    return {tag for tag, id_ in zip(tags, ids, strict=True) if id_}


def listed_names(conn: Connection) -> list[LockName] | None:
    """Every named lock on the server but our companions, or ``None`` if the server does not list them to us."""
    try:
        # This query's own lock on the table is a row, unless the schema or its instrument is off.
        if not conn.rows("SELECT 1 FROM performance_schema.metadata_locks LIMIT 1"):
            return None
        rows = conn.rows(
            # MariaDB has the name in the other column.
            "SELECT DISTINCT COALESCE(NULLIF(OBJECT_NAME,''),OBJECT_SCHEMA) name FROM performance_schema.metadata_locks"
            f" WHERE OBJECT_TYPE='USER LEVEL LOCK' HAVING name NOT LIKE 'mysqllock:%' LIMIT {MAX_LISTED}"
        )
    except pymysql.Error:
        if conn.fault:
            raise
        return None
    return [_as_it_stands(name) for (name,) in rows]


def _as_it_stands(server_name: str) -> LockName:
    """Another program may use a name that we would trim, shorten or refuse."""
    with suppress(ValueError):
        if (name := parse_name(server_name)).server == server_name:
            return name
    return LockName(digest("foreign", server_name), server_name, server_name)
