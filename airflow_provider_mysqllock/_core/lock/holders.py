"""Who is behind a connection id, as far as the server shows it to an account with no grants."""

import socket
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress

import pymysql

from airflow_provider_mysqllock._core.mysql.connection import Connection
from airflow_provider_mysqllock._values.holder import Holder, TaskIdentity

_STAMP_BITS = range(32)
_STAMP_WHOLE = 32  # Taken last, so that no one reads half a stamp.
_NOTABLY_IDLE = 60


def labels(task: TaskIdentity | None) -> dict[str, str]:
    """Connection attributes for a session. MySQL keeps their first 512 bytes, so the keys are short."""
    if task is None:
        return {}
    return {
        "af_host": socket.gethostname(),
        "af_map": str(task.map_index),
        "af_try": str(task.try_number),
        "af_dag": task.dag_id,
        "af_task": task.task_id,
        "af_run": task.run_id,
    }


def _task(attributes: Mapping[str, str]) -> TaskIdentity | None:
    with suppress(KeyError, ValueError, TypeError):
        return TaskIdentity(
            attributes["af_dag"],
            attributes["af_task"],
            attributes["af_run"],
            int(attributes["af_map"]),
            int(attributes["af_try"]),
        )
    return None


def stamp(conn: Connection, holder_id: int, held_seconds: float) -> None:
    """Show others since when a holder has had its lock, until ``conn`` is closed.

    With no table and no grant, named locks are all that one connection can show to another. So it takes one lock for
    each bit that is set in the time, by the server's clock.
    """
    ((since,),) = conn.rows(f"SELECT UNIX_TIMESTAMP()-{round(held_seconds)}")
    bits = [*(bit for bit in _STAMP_BITS if since >> bit & 1), _STAMP_WHOLE]
    conn.rows("DO " + ",".join(f"GET_LOCK({_stamp_sql(holder_id, bit)},0)" for bit in bits))


def _stamp_sql(holder_id: int | str, bit: int) -> str:
    return f"CONCAT('mysqllock:since:',{holder_id},':{bit}')"


def describe_holder(conn: Connection, connection_id: int) -> Holder:
    return describe_holders(conn, [connection_id])[connection_id]


def describe_holders(conn: Connection, wanted: Collection[int]) -> dict[int, Holder]:
    if not wanted:
        return {}
    ids = ",".join(f"{id_:d}" for id_ in wanted)
    accounts: dict[int, tuple[str, str, int | None]] = {}
    attributes: defaultdict[int, dict[str, str]] = defaultdict(dict)
    held: dict[int, int] = {}
    # A proxy or a hardened server may refuse any of these queries. The description is then shorter.
    with suppress(pymysql.Error):
        since = "|".join(f"(IS_USED_LOCK({_stamp_sql('id', bit)}) IS NOT NULL)<<{bit}" for bit in _STAMP_BITS)
        each_id = " UNION ALL ".join(f"SELECT {id_:d} id" for id_ in wanted)
        whole = f"IS_USED_LOCK({_stamp_sql('id', _STAMP_WHOLE)})"
        # The last lock is read again after the bits, which the server frees one by one when the connection ends.
        rows = conn.rows(f"SELECT id,UNIX_TIMESTAMP(),{since} a,{whole} b FROM ({each_id}) ids WHERE {whole}")
        held = {id_: max(0, now - stamped) for id_, now, stamped, still in rows if still}
    with suppress(pymysql.Error):
        idle = f"IF(COMMAND='Sleep' AND TIME>={_NOTABLY_IDLE},TIME,NULL)"
        rows = conn.rows(f"SELECT ID,USER,HOST,{idle} FROM information_schema.PROCESSLIST WHERE ID IN ({ids})")
        accounts = {row[0]: row[1:] for row in rows}
        for id_, key, value in conn.rows(
            "SELECT PROCESSLIST_ID,ATTR_NAME,ATTR_VALUE FROM performance_schema.session_account_connect_attrs"
            f" WHERE PROCESSLIST_ID IN ({ids}) AND ATTR_NAME LIKE 'af%'"
        ):
            attributes[id_][key] = value
    holders = {}
    for id_ in wanted:
        user, host, idle_seconds = accounts.get(id_, (None, None, None))
        host = attributes[id_].get("af_host", host)
        holders[id_] = Holder(id_, user, host, _task(attributes[id_]), held.get(id_), idle_seconds)
    return holders
