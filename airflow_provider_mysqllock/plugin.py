"""The plugin that serves the Locks page and notes skips. Every task process imports this, so both load late."""

from typing import Any
from urllib.parse import quote

from airflow.listeners import hookimpl
from airflow.sdk.plugins_manager import AirflowPlugin

from airflow_provider_mysqllock._urls import APP_PREFIX, PAGE_ROUTE, ui_path


async def _app(scope: Any, receive: Any, send: Any) -> None:
    from airflow_provider_mysqllock._ui import app

    await app(scope, receive, send)


def _icon(colour: str) -> str:
    return "data:image/svg+xml," + quote(
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24" fill="none" stroke="{colour}" stroke-width="2"'
        ' stroke-linecap="round"><rect x="4" y="10" width="16" height="12" rx="2"/>'
        '<path d="M8 10V6a4 4 0 0 1 8 0v4M12 15v2"/></svg>'
    )


class _RunListener:
    """Airflow logs what a listener raises, and goes on."""

    @hookimpl
    def on_dag_run_success(self, dag_run: Any) -> None:
        from airflow_provider_mysqllock._notes import note_skips

        note_skips(dag_run)

    on_dag_run_failed = on_dag_run_success


class MySqlLockPlugin(AirflowPlugin):
    name = "mysqllock"

    def __init__(self) -> None:
        self.listeners = [_RunListener()]
        self.fastapi_apps = [{"name": "MySQL locks", "app": _app, "url_prefix": f"/{APP_PREFIX}"}]
        self.external_views = [
            {
                "name": "Locks",
                "href": ui_path(f"{APP_PREFIX}/"),
                "destination": "nav",
                "url_route": PAGE_ROUTE,
                "icon": _icon("#1c2b4a"),
                "icon_dark_mode": _icon("#dbe4f5"),
            }
        ]
