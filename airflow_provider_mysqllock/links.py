"""Links that a locked task shows in the UI."""

from typing import Any

from airflow.sdk import BaseOperatorLink

from airflow_provider_mysqllock._airflow.urls import page_path


class MySqlLockLink(BaseOperatorLink):
    """The Locks page, narrowed to this task's locks."""

    name = "Locks"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        return page_path({key: getattr(ti_key, key) for key in ("dag_id", "run_id", "task_id", "map_index")})


LOCK_LINKS: tuple[BaseOperatorLink, ...] = (MySqlLockLink(),)
