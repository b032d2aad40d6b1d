"""Ask one server about many locks at once, on a connection that holds none of them."""

import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import pymysql

from airflow_provider_mysqllock._core.lock.claims import CREW_MARKERS
from airflow_provider_mysqllock._core.lock.line import PLACES, in_order
from airflow_provider_mysqllock._core.lock.names import LockName, digest, literal, parse_name
from airflow_provider_mysqllock._core.lock.options import MAX_HOLDERS
from airflow_provider_mysqllock._core.lock.sql import numbers
from airflow_provider_mysqllock._core.mysql.connection import Connection
from airflow_provider_mysqllock._core.mysql.endpoint import Endpoint

MAX_LISTED = 10_000
_COLUMNS_PER_QUERY = 1000
_NAMES_PER_QUERY = 200


@dataclass
class Usage:
    """The ids of the connections that have a part in holding one name."""

    owner: int | None
    """The one that has the name itself."""
    marker: int | None
    seats: list[int] = field(default_factory=list)
    """One for each holder of a seat."""
    member: int | None = None
    """Any member of a group. Members keep the next holder out after their own has gone."""


@contextmanager
def connect(endpoint: Endpoint, answer_timeout: float) -> Iterator[Connection]:
    """A connection that waits no longer than ``answer_timeout`` for any answer."""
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


def usage(conn: Connection, names: Collection[LockName], shared: Collection[LockName] = ()) -> dict[LockName, Usage]:
    """:param shared: names whose seats are read even if someone has the name itself."""
    ids = _evaluate(conn, [f"IS_USED_LOCK({sql})" for name in names for sql in (name.sql, name.marker_sql)])
    found = {name: Usage(owner, marker) for name, owner, marker in zip(names, ids[::2], ids[1::2], strict=True)}
    unsure = [name for name, one in found.items() if name in shared or not (one.owner or one.marker)]
    seat, marker, crew = _nth("seat:"), _nth(""), f"IF(n<{CREW_MARKERS},{_nth('crew:')},NULL)"
    columns = f"COALESCE({seat},{_nth('seated:')}) a,COALESCE({marker},{crew}) b"
    for name, rows in _scan(conn, unsure, MAX_HOLDERS, columns, f"COALESCE({seat},{marker},{crew})").items():
        found[name].seats = [seated for seated, _ in rows if seated]
        found[name].member = next((member for seated, member in rows if not seated), None)
    return found


def lines(conn: Connection, names: Collection[LockName]) -> dict[LockName, list[int]]:
    """For each name, what ``line.standing`` gives."""
    found = {}
    for name, rows in _scan(conn, names, PLACES, f"n,{_nth('line:')} a", _nth("line:")).items():
        ids = {place: id_ for place, id_ in rows if id_}
        found[name] = [ids[place] for place in in_order(list(ids))]
    return found


def _nth(role: str) -> str:
    """``sql.nth_user`` for a row of :func:`_scan`."""
    return f"IS_USED_LOCK(CONCAT(prefix,'{role}',n))"


def _scan(
    conn: Connection, names: Collection[LockName], count: int, columns: str, condition: str
) -> dict[LockName, list[list[Any]]]:
    """For each name, the columns for every ``n`` below the count that meets the condition."""
    prefixes = list({name.companion("") for name in names})
    found = defaultdict(list)
    for at in range(0, len(prefixes), _NAMES_PER_QUERY):
        values = json.dumps(prefixes[at : at + _NAMES_PER_QUERY])
        table = f"JSON_TABLE('{values}','$[*]' COLUMNS(prefix VARCHAR(64) PATH '$')) prefixes"
        for prefix, *row in conn.rows(f"SELECT prefix,{columns} FROM {table} JOIN {numbers(count)} WHERE {condition}"):
            found[prefix].append(row)
    return {name: found[name.companion("")] for name in names}


def owners(conn: Connection, names: Collection[LockName]) -> dict[LockName, int | None]:
    """The connection id that has each name itself."""
    return dict(zip(names, _evaluate(conn, [f"IS_USED_LOCK({name.sql})" for name in names]), strict=True))


def held(conn: Connection, server_names: Collection[str]) -> set[str]:
    """Those of the locks that someone holds."""
    ids = _evaluate(conn, [f"IS_USED_LOCK({literal(name)})" for name in server_names])
    return {name for name, id_ in zip(server_names, ids, strict=True) if id_}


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
