"""What a task writes to Airflow about its lock."""

from typing import Any

from airflow.sdk import Context
from airflow.sdk.execution_time import comms, task_runner


def push_xcom(context: Context, key: str, value: object) -> None:
    """Straight to the metadata database, as Airflow does for links: the page cannot afford a custom XCom backend."""
    ti: Any = context["ti"]
    task_runner._xcom_push_to_db(ti, key, value)


def was_deferred(context: Context) -> bool:
    return bool(getattr(getattr(context["ti"], "_ti_context_from_server", None), "next_method", None))


def can_write_note(context: Context) -> bool:
    """From Airflow 3.4."""
    return hasattr(context["ti"], "update_dagrun_note")


def read_note(context: Context) -> str:
    """The run's note as it is now. The context has it as it was when the task started."""
    ti = context["ti"]
    run: Any = task_runner.SUPERVISOR_COMMS.send(comms.GetDagRun(dag_id=ti.dag_id, run_id=ti.run_id))
    return run.note or ""


def write_note(context: Context, note: str) -> None:
    ti: Any = context["ti"]
    ti.update_dagrun_note(note)
