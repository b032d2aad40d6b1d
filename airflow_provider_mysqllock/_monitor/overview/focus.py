"""The locks that a DAG, a run or a task has to do with."""

from collections.abc import Iterable, Mapping

from airflow_provider_mysqllock._airflow import metadata
from airflow_provider_mysqllock._airflow.metadata import TaskRow


def tasks(key: Mapping[str, object]) -> list[TaskRow]:
    """The records of these tasks. One that has none, such as a member of a skipped group, gets those of its run."""
    rows = metadata.tasks_of(key)
    if not rows and {"run_id", "task_id"} <= key.keys():
        return metadata.tasks_of({part: key[part] for part in ("dag_id", "run_id")})
    return rows


def keys(rows: Iterable[TaskRow]) -> set[tuple[str, str]]:
    """The connection id and the name's key of each of their locks."""
    return {(row.record.conn_id, name.key) for row in rows if row.record for name in row.names}
