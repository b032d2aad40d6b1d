"""The connections that the page and the CLI look at."""

from contextlib import AbstractContextManager
from typing import Any

from airflow.sdk import conf

from airflow_provider_mysqllock._airflow import metadata
from airflow_provider_mysqllock._core.lock import survey
from airflow_provider_mysqllock._core.lock.options import DEFAULT_CONN_ID
from airflow_provider_mysqllock._core.mysql.connection import Connection
from airflow_provider_mysqllock._core.mysql.endpoint import Endpoint
from airflow_provider_mysqllock.hooks import MySqlLockHook, internals

ANSWER_TIMEOUT = 3
READERS = 8
"""How many requests for the page a process serves at a time."""


class _Hook(MySqlLockHook):
    @classmethod
    def get_connection(cls, conn_id: str) -> Any:
        return metadata.connection(conn_id)


def configured() -> list[str]:
    return split(conf.get("mysqllock", "conn_ids", fallback=DEFAULT_CONN_ID) or "")


def split(text: str) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))


def endpoint(conn_id: str) -> Endpoint:
    return internals(_Hook(conn_id)).endpoint()


def connect(conn_id: str) -> AbstractContextManager[Connection]:
    return survey.connect(endpoint(conn_id), ANSWER_TIMEOUT)


def explain(error: Exception) -> str:
    """Never empty, which would read as "no error"."""
    return str(error) or type(error).__name__
