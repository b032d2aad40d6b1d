"""The plugin that serves the Locks page, notes skips and schedules groups.

Every task process imports this, so the code for each of those is imported only when it is needed.
"""

import logging
from typing import Any
from urllib.parse import quote

from airflow.listeners import hookimpl
from airflow.sdk.plugins_manager import AirflowPlugin

from airflow_provider_mysqllock._airflow.urls import APP_PREFIX, PAGE_ROUTE, ui_path

log = logging.getLogger(__name__)


async def _app(scope: Any, receive: Any, send: Any) -> None:
    from airflow_provider_mysqllock._monitor.web import app

    await app(scope, receive, send)


def _icon(colour: str, outline: str) -> str:
    """Airflow shows the same image on a light button and on the dark one that is selected, hence the outline."""
    shape = '<rect x="4" y="10" width="16" height="12" rx="2"/><path d="M8 10V6a4 4 0 0 1 8 0v4M12 15v2" fill="none"/>'
    return "data:image/svg+xml," + quote(
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24" stroke-linecap="round">'
        f'<g stroke="{outline}" fill="{outline}" stroke-width="4">{shape}</g>'
        f'<g stroke="{colour}" fill="none" stroke-width="2">{shape}</g></svg>'
    )


class _RunListener:
    @hookimpl
    def on_dag_run_success(self, dag_run: Any) -> None:
        try:
            from airflow_provider_mysqllock._monitor.notes import note_skips

            note_skips(dag_run)
        except Exception as error:  # An error here would keep the later listeners from being called.
            log.warning("Could not add the skips to the note of %s: %r", dag_run, error)

    on_dag_run_failed = on_dag_run_success


class _JobListener:
    @hookimpl
    def on_starting(self, component: Any) -> None:
        # Airflow calls this for a task too, and for a job before it knows whether that is a scheduler's.
        if type(component).__name__ == "Job":
            from airflow_provider_mysqllock._airflow.scheduler import steer_runs
            from airflow_provider_mysqllock._groups.scheduling import steer

            steer_runs(steer)


class MySqlLockPlugin(AirflowPlugin):
    name = "mysqllock"

    def __init__(self) -> None:
        self.listeners = [_RunListener(), _JobListener()]
        self.fastapi_apps = [{"name": "MySQL locks", "app": _app, "url_prefix": f"/{APP_PREFIX}"}]
        self.external_views = [
            {
                "name": "Locks",
                "href": ui_path(f"{APP_PREFIX}/"),
                "destination": "nav",
                "url_route": PAGE_ROUTE,
                "icon": _icon("#344a6b", "#dbe6f5"),
                "icon_dark_mode": _icon("#b4c8e6", "none"),
            }
        ]
