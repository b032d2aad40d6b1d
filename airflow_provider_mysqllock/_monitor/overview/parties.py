"""Put a name and a link to a connection."""

from collections.abc import Iterable
from urllib.parse import quote

from airflow_provider_mysqllock._airflow.metadata import TaskRow
from airflow_provider_mysqllock._airflow.urls import ui_path
from airflow_provider_mysqllock._monitor.overview.model import Party
from airflow_provider_mysqllock._values.holder import Holder, TaskIdentity


class Parties:
    def __init__(self) -> None:
        self._root = ui_path("dags")

    def log_url(self, task: TaskIdentity) -> str:
        dag_id, run_id, task_id = (quote(part, safe="") for part in (task.dag_id, task.run_id, task.task_id))
        mapped = f"/mapped/{task.map_index}" if task.map_index >= 0 else ""
        return f"{self._root}/{dag_id}/runs/{run_id}/tasks/{task_id}{mapped}?try_number={task.try_number}"

    def of_task(self, row: TaskRow, since: float | None = None) -> Party:
        record = row.record
        return Party(
            task=row.task,
            url=self.log_url(row.task),
            host=row.host,
            connection_id=record.sessions[0] if record and record.sessions else None,
            since=since,
        )

    def of_holder(self, holder: Holder, now: float, ours: Iterable[TaskRow]) -> Party:
        """A holder as the server described it at ``now``. It gets a link if it is one of ``ours``."""
        seconds = holder.idle_seconds if holder.held_seconds is None else holder.held_seconds
        row = next((row for row in ours if row.task == holder.task), None) if holder.task else None
        return Party(
            task=holder.task,
            url=self.log_url(row.task) if row else None,
            host=holder.host,
            user=holder.user,
            connection_id=holder.connection_id,
            since=None if seconds is None else now - seconds,
            at_least=holder.held_seconds is None and seconds is not None,
        )
