"""What a task writes to Airflow about its lock."""

from typing import Any

from airflow.sdk import Context

# The public module that re-exports this takes 50 ms to import on Airflow 3.2.
from airflow.sdk._shared.observability.metrics.stats import Stats as Stats
from airflow.sdk.execution_time import task_runner


def push_xcom(context: Context, key: str, value: object) -> None:
    """Write to the metadata database, as Airflow does for links. A custom XCom backend would slow the page down."""
    ti: Any = context["ti"]
    task_runner._xcom_push_to_db(ti, key, value)


def resumed_at(context: Context) -> str | None:
    """The method at which a deferred task resumes."""
    ti: Any = context["ti"]
    told = ti._ti_context_from_server
    return told.next_method if told else None
