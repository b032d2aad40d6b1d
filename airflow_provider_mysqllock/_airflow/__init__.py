"""Every call into Airflow that is private or differs between its versions."""

import os
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from airflow.sdk import Context

_forked_from_task = False


def _supervisor_comms() -> object:
    return getattr(sys.modules.get("airflow.sdk.execution_time.task_runner"), "SUPERVISOR_COMMS", None)


def _note_fork() -> None:
    global _forked_from_task
    _forked_from_task = current_context() is not None


os.register_at_fork(after_in_child=_note_fork)


def current_context() -> "Context | None":
    contexts = getattr(sys.modules.get("airflow.sdk.definitions._internal.contextmanager"), "_CURRENT_CONTEXT", ())
    return contexts[-1] if contexts else None


def in_task_process() -> bool:
    """Whether this process exists to run one task: not ``dag.test()``, the DAG processor or the triggerer."""
    return type(_supervisor_comms()).__name__ == "CommsDecoder" and bool(current_context()) and not _forked_from_task


def is_later_attempt(context: "Context") -> bool:
    """Whether the task may have begun its work before: it is retried or was cleared."""
    # A retry policy (Airflow 3.4) can answer a failure with a reschedule, which is no new try.
    rescheduled = context.get("task_reschedule_count") and getattr(context["task"], "retry_policy", None)
    return context["ti"].try_number > 1 or bool(rescheduled)


def run_key(context: "Context") -> str:
    """Equal for the tasks of one DAG run. Two deployments can share a DAG id and a run id, but not the start time."""
    run = context["dag_run"]
    return f"{run.dag_id}\n{run.run_id}\n{run.start_date and run.start_date.timestamp()}"
