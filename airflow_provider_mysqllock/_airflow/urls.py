"""Where things are on Airflow's web server. The plugin imports this in every Airflow process."""

from collections.abc import Mapping
from urllib.parse import urlencode, urlsplit

from airflow.sdk import conf

APP_PREFIX = "mysqllock"
PAGE_ROUTE = "locks"


def ui_path(path: str) -> str:
    """An address with no host, since a worker may know the server by another name than a browser does."""
    root = urlsplit(conf.get("api", "base_url", fallback="") or "").path
    return f"{root.rstrip('/')}/{path}"


def page_path(focus: Mapping[str, object]) -> str:
    """The Locks page, narrowed by ``dag_id``, ``run_id``, ``task_id`` and ``map_index``."""
    query = urlencode({key: value for key, value in focus.items() if value not in (None, -1)})
    return ui_path(f"plugin/{PAGE_ROUTE}?{query}")
