"""Where things are on Airflow's web server. The plugin imports this in every Airflow process."""

from urllib.parse import urlsplit

from airflow.sdk import conf

APP_PREFIX = "mysqllock"
PAGE_ROUTE = "locks"


def ui_path(path: str) -> str:
    """With no host: a worker may know the server by another name than a browser does."""
    root = urlsplit(conf.get("api", "base_url", fallback="") or "").path
    return f"{root.rstrip('/')}/{path}"
