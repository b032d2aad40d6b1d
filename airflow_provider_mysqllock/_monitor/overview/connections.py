"""The connections that the page and the CLI look at."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from airflow.sdk import conf
from airflow.sdk.exceptions import AirflowNotFoundException

from airflow_provider_mysqllock._airflow import teams
from airflow_provider_mysqllock._airflow.metadata import TaskRow
from airflow_provider_mysqllock._core.lock import survey
from airflow_provider_mysqllock._core.lock.options import DEFAULT_CONN_ID
from airflow_provider_mysqllock._core.mysql.connection import Connection
from airflow_provider_mysqllock._core.mysql.endpoint import Endpoint
from airflow_provider_mysqllock.hooks import MySqlLockHook, internals

ANSWER_TIMEOUT = 3
READERS = 8
"""How many requests for the page a process serves at a time."""


@dataclass
class Source:
    """The server that a connection id leads to. Teams can each have their own under one id."""

    conn_id: str
    team: str | None
    endpoint: Endpoint
    dag_ids: set[str] = field(default_factory=set)
    """The DAGs whose tasks are known to use it."""

    def serves(self, row: TaskRow) -> bool:
        return row.record is not None and row.record.conn_id == self.conn_id and row.task.dag_id in self.dag_ids

    def connect(self) -> AbstractContextManager[Connection]:
        return survey.connect(self.endpoint, ANSWER_TIMEOUT)


def configured() -> list[str]:
    return split(conf.get("mysqllock", "conn_ids", fallback=DEFAULT_CONN_ID) or "")


def split(text: str) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))


def sources(conn_id: str, tasks: Iterable[TaskRow] = ()) -> list[Source]:
    """Where the id leads for these tasks. A team's connection in a secrets backend is found only by the team's name."""
    dag_ids: dict[str | None, set[str]] = {None: set(), teams.of_connection(conn_id): set()}
    for dag_id in {row.task.dag_id for row in tasks if row.record and row.record.conn_id == conn_id}:
        dag_ids.setdefault(teams.of_dag(dag_id), set()).add(dag_id)
    found: dict[str, Source] = {}
    for team in chain(dag_ids, teams.names() - dag_ids.keys()):
        if found and team not in dag_ids:  # The other teams are tried only if the id leads nowhere so far.
            break
        try:
            connection = teams.connection(conn_id, team)
        except AirflowNotFoundException as error:
            missing = error
            continue
        source = found.setdefault(connection.get_uri(), Source(conn_id, team, _endpoint(conn_id, connection)))
        source.dag_ids |= dag_ids.get(team, set())
    if not found:
        raise missing
    return list(found.values())


def _endpoint(conn_id: str, connection: Any) -> Endpoint:
    class Hook(MySqlLockHook):
        @classmethod
        def get_connection(cls, conn_id: str) -> Any:
            return connection

    return internals(Hook(conn_id)).endpoint()


def explain(error: Exception) -> str:
    """The error as text. It is never empty, which would read as "no error"."""
    return str(error) or type(error).__name__
