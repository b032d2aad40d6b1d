"""The Airflow plugin that serves the Locks page. Every task process imports this, so the page loads on first use."""

from typing import Any
from urllib.parse import quote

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


class MySqlLockPlugin(AirflowPlugin):
    name = "mysqllock"

    def __init__(self) -> None:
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
