"""How a run learns that the lock which it waits for is held by the run that triggered it.

Airflow does not tell a task who triggered its run. Named locks are all that one connection can show another with no
table and no grant, so the parent holds one lock for each of its children, and one for each set bit of its own name.
"""

from collections.abc import Iterable

from airflow_provider_mysqllock._core.lock.names import digest
from airflow_provider_mysqllock._core.lock.sql import numbers
from airflow_provider_mysqllock._core.mysql.connection import Connection

_BYTES = 512


def announce_child(conn: Connection, dag_id: str, run_id: str, parent_text: str) -> None:
    """On a holder's marker connection: say, until it is closed, that this run is a child of the holder's."""
    value = int.from_bytes(parent_text.encode()[:_BYTES], "little")
    locks = [_bit_sql("CONNECTION_ID()", bit) for bit in range(value.bit_length()) if value >> bit & 1]
    locks.append(_child_sql("CONNECTION_ID()", dag_id, run_id))  # Last, so that nobody reads half a name.
    conn.rows("DO " + ",".join(f"IS_USED_LOCK({lock}) OR GET_LOCK({lock},0)" for lock in locks))


def parent_among(conn: Connection, connection_ids: Iterable[int], dag_id: str, run_id: str) -> str | None:
    """The name that one of these connections has given, if it has announced this run as its child."""
    for id_ in connection_ids:
        if conn.select(f"IS_USED_LOCK({_child_sql(id_, dag_id, run_id)}) a")[0]:
            bits = conn.rows(f"SELECT n FROM {numbers(8 * _BYTES)} WHERE IS_USED_LOCK({_bit_sql(id_, 'n')})")
            value = sum(1 << bit for (bit,) in bits)
            return value.to_bytes(_BYTES, "little").rstrip(b"\0").decode(errors="replace")
    return None


def _child_sql(holder: int | str, dag_id: str, run_id: str) -> str:
    return f"CONCAT('mysqllock:child:{digest(dag_id, run_id)}:',{holder})"


def _bit_sql(holder: int | str, bit: int | str) -> str:
    return f"CONCAT('mysqllock:parent:',{holder},':',{bit})"
