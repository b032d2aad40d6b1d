"""Every call into Airflow that is private or differs between its versions. ``selfcheck`` lists the private names.

The plugin imports this package in every Airflow process, so this file imports little until a task asks.
"""

import os
import sys
from typing import Any

from airflow.sdk import Context, get_current_context

from airflow_provider_mysqllock._airflow.version import AIRFLOW_VERSION

_forked_from_task = False


def _note_fork() -> None:
    global _forked_from_task
    # Only a process that has loaded the task runner can be running a task. In others, asking would import the SDK.
    _forked_from_task = "airflow.sdk.execution_time.task_runner" in sys.modules and current_context() is not None


os.register_at_fork(after_in_child=_note_fork)


def current_context() -> Context | None:
    """The context of the running task, or ``None`` outside a task."""
    try:
        return get_current_context()
    except RuntimeError:
        return None


def in_task_process() -> bool:
    """Whether this process exists to run one task: not ``dag.test()``, the DAG processor or the triggerer.

    Once this has said yes, a lost lock never interrupts a request to the task's supervisor.
    """
    if current_context() is None or _forked_from_task:
        return False
    from airflow_provider_mysqllock._airflow import selfcheck, supervisor

    selfcheck.require("running")
    if not supervisor.is_supervised():
        return False
    supervisor.protect_requests()
    return True


def is_later_attempt(context: Context) -> bool:
    """Whether the task may have begun its work before: it is retried or was cleared."""
    task: Any = context["task"]
    # A retry policy can answer a failure with a reschedule, which does not count as a new try.
    rescheduled = AIRFLOW_VERSION >= (3, 3) and context.get("task_reschedule_count") and task.retry_policy
    return context["ti"].try_number > 1 or bool(rescheduled)


def run_key(context: Context) -> str:
    """Equal for the tasks of one DAG run. Two deployments can share a DAG id and a run id, but not the start time."""
    run = context["dag_run"]
    return f"{run.dag_id}\n{run.run_id}\n{run.start_date and run.start_date.timestamp()}"
