"""Links that a locked task shows in the UI."""

from typing import Any
from urllib.parse import urlencode

from airflow.sdk import BaseOperatorLink

from airflow_provider_mysqllock._airflow.urls import PAGE_ROUTE, ui_path


class MySqlLockLink(BaseOperatorLink):
    """The Locks page, narrowed to this task's locks."""

    name = "Locks"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        task = {key: getattr(ti_key, key) for key in ("dag_id", "run_id", "task_id", "map_index")}
        query = urlencode({key: value for key, value in task.items() if value not in (None, -1)})
        return ui_path(f"plugin/{PAGE_ROUTE}?{query}")


LOCK_LINKS: tuple[BaseOperatorLink, ...] = (MySqlLockLink(),)
