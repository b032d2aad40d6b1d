"""Find out by trial, with a lock that nobody else knows of, whom a connection excludes and what it can see."""

import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress

import pymysql

from airflow_provider_mysqllock._core.lock import holders, survey
from airflow_provider_mysqllock._core.lock.names import LockName, parse_name
from airflow_provider_mysqllock._core.lock.sql import get_lock, release_lock
from airflow_provider_mysqllock._core.mysql.connection import Connection
from airflow_provider_mysqllock.errors import LockError


def excluded(holder: Connection, rivals: Mapping[str, Sequence[Connection]]) -> list[str]:
    """The rivals whose connections are all refused a name while the holder has it, and all get it afterwards."""
    name = _take_fresh_name(holder)

    def gets(conn: Connection) -> bool:
        if granted := get_lock(conn, name, 0):
            release_lock(conn, name)
        return granted

    others = {rival: [conn for conn in conns if conn is not holder] for rival, conns in rivals.items()}
    refused = [rival for rival, conns in others.items() if not any(map(gets, conns))]
    release_lock(holder, name)
    return [rival for rival in refused if all(map(gets, others[rival]))]


def visible(conn: Connection, holder: Connection) -> list[str]:
    """What one connection of an account can learn about another that holds a lock."""
    name = _take_fresh_name(holder)
    (holder_id,) = holder.select("CONNECTION_ID()")
    has_attributes = False
    with suppress(pymysql.Error):
        has_attributes = bool(conn.rows("SELECT 1 FROM performance_schema.session_account_connect_attrs LIMIT 1"))
    seen = {
        "holder's user and host": holders.describe_holder(conn, holder_id).user,
        "holder's task": has_attributes,
        "all locks": name in (survey.listed_names(conn) or ()),
    }
    release_lock(holder, name)
    return [what for what, is_seen in seen.items() if is_seen]


def _take_fresh_name(conn: Connection) -> LockName:
    name = parse_name(f"mysqllock-check-{secrets.token_hex(8)}")
    if not get_lock(conn, name, 0):
        raise LockError("a lock that no one else knows of was busy.")
    return name
