"""Who holds a lock, as far as the server shows it to an account with no grants."""

import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import pymysql

from airflow_provider_mysqllock._core.names import LockName
from airflow_provider_mysqllock._core.wire import Wire


@dataclass(frozen=True)
class TaskIdentity:
    dag_id: str
    task_id: str
    run_id: str
    map_index: int
    try_number: int


@dataclass(frozen=True)
class Holder:
    """A session that holds a lock. What the server hides is ``None``."""

    connection_id: int
    user: str | None = None
    host: str | None = None
    task: TaskIdentity | None = None

    def __str__(self) -> str:
        if task := self.task:
            index = f"[{task.map_index}]" if task.map_index >= 0 else ""
            return f"{task.dag_id}.{task.task_id}{index} (run {task.run_id}, try {task.try_number}, {self.host})"
        account = f" ({self.user}@{self.host})" if self.user else ""
        return f"MySQL connection {self.connection_id}{account}"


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


def holder_id_sql(name: LockName, ignore: tuple[int, int] = (0, 0)) -> str:
    """An expression for the session that keeps a new holder out: it has the name, or failing that a marker.

    :param ignore: the asker's own two sessions.
    """
    return (
        f"COALESCE(NULLIF(IS_USED_LOCK({name.sql}),{ignore[0]}),"
        f"NULLIF(IS_USED_LOCK({name.marker_sql}),{ignore[1]}),{name.any_member_sql})"
    )


def describe_holder(wire: Wire, connection_id: int) -> Holder:
    user = host = None
    attributes: dict[str, str] = {}
    # A description is a courtesy: a proxy or a hardened server may refuse either table.
    with suppress(pymysql.Error):
        for row in wire.rows(f"SELECT USER, HOST FROM information_schema.PROCESSLIST WHERE ID={connection_id:d}"):
            user, host = row
        attributes = dict(
            wire.rows(
                "SELECT ATTR_NAME, ATTR_VALUE FROM performance_schema.session_account_connect_attrs"
                f" WHERE PROCESSLIST_ID={connection_id:d}"
            )
        )
    return Holder(connection_id, user, attributes.get("af_host", host), _task(attributes))
