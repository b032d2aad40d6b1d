"""Put a name and a link to a session."""

from collections.abc import Iterable
from urllib.parse import quote

from airflow_provider_mysqllock._airflow.metadata import TaskRow
from airflow_provider_mysqllock._airflow.urls import ui_path
from airflow_provider_mysqllock._monitor.overview.model import Party
from airflow_provider_mysqllock._values.holder import Holder


class Parties:
    def __init__(self) -> None:
        self._root = ui_path("dags")

    def of_task(self, row: TaskRow, since: float | None = None) -> Party:
        task, record = row.task, row.record
        path = "{}/runs/{}/tasks/{}".format(
            *(quote(part, safe="") for part in (task.dag_id, task.run_id, task.task_id))
        )
        mapped = f"/mapped/{task.map_index}" if task.map_index >= 0 else ""
        return Party(
            task=task,
            url=f"{self._root}/{path}{mapped}?try_number={task.try_number}",
            host=row.host,
            connection_id=record.sessions[0] if record and record.sessions else None,
            since=since,
            deferred=bool(record and record.state == "deferred"),
        )

    def of_holder(self, holder: Holder, now: float, ours: Iterable[TaskRow]) -> Party:
        """As the server described it at ``now``. It gets a link if it is one of ``ours``."""
        seconds = holder.idle_seconds if holder.held_seconds is None else holder.held_seconds
        row = next((row for row in ours if row.task == holder.task), None) if holder.task else None
        return Party(
            task=holder.task,
            url=self.of_task(row).url if row else None,
            host=holder.host,
            user=holder.user,
            connection_id=holder.connection_id,
            since=None if seconds is None else now - seconds,
            at_least=holder.held_seconds is None and seconds is not None,
        )
