"""Airflow's teams, and connections as each of them sees them. Unless ``[core] multi_team`` is set, there is none."""

from typing import Any

from airflow.models.connection import Connection
from airflow.models.dag import DagModel
from airflow.models.team import Team
from airflow.sdk import conf


def names() -> set[str]:
    return Team.get_all_team_names() if _in_use() else set()


def of_dag(dag_id: str) -> str | None:
    return DagModel.get_team_name(dag_id) if _in_use() else None


def of_connection(conn_id: str) -> str | None:
    """The team of a connection that is kept in the metadata database."""
    return Connection.get_team_name(conn_id) if _in_use() else None


def connection(conn_id: str, team: str | None) -> Any:
    """Outside a task, ``BaseHook.get_connection`` misses the connections in the metadata database."""
    return Connection.get_connection_from_secrets(conn_id, team_name=team)


def _in_use() -> bool:
    return conf.getboolean("core", "multi_team", fallback=False)
