"""Refuse to lock an operator whose work would go on after ``execute``, when the lock is gone."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

from airflow_provider_mysqllock._airflow import wrapping
from airflow_provider_mysqllock.errors import LockError

log = logging.getLogger(__name__)

T = TypeVar("T")

USE_GROUP = "put it in a MySqlLockTaskGroup, which holds the lock meanwhile"
_NEVER_RUNS = "Airflow never runs it in a Python worker, so it would take no lock. Lock the tasks that do the work"
_ALWAYS_DEFERS = f"it always defers, which would drop the lock. Use the sensor that does not, or {USE_GROUP}"
# The classes are known by name, since importing them would slow down every DAG file.
_BY_CLASS = {
    "EmptyOperator": _NEVER_RUNS,
    "DateTimeSensorAsync": _ALWAYS_DEFERS,
    "TimeDeltaSensorAsync": _ALWAYS_DEFERS,
    "HITLOperator": f"it waits for input off the worker, which would drop the lock. Instead, {USE_GROUP}",
    "TriggerDagRunOperator": (
        "the run that it triggers would go on without the lock. Lock that DAG's tasks, or set "
        f"wait_for_completion=True and {USE_GROUP}"
    ),
}


def _reason(task: Any) -> str | None:
    for base in task.operator_class.__mro__:
        if base.__name__ in _BY_CLASS:
            return _BY_CLASS[base.__name__]
    if task.operator_name == "@task.stub":
        return _NEVER_RUNS
    arguments = wrapping.known_arguments(task)
    if task.start_from_trigger:
        return f"it starts in the triggerer, where it has no lock. Set start_from_trigger=False, or {USE_GROUP}"
    if arguments.get("deferrable"):
        return (
            "it defers, which would drop the lock while its work goes on. Give the operator deferrable=False "
            f"(the lock's own deferrable=True still frees the slot while it waits), or {USE_GROUP}"
        )
    if arguments.get("mode") == "reschedule":
        return f"it would drop the lock between pokes. Set mode='poke', or {USE_GROUP}"
    return None


def check(task: Any) -> None:
    """Refuse an operator or a mapped operator for what is known of it so far."""
    if reason := _reason(task):
        raise ValueError(f"Task {task.task_id!r} ({task.operator_name}) cannot be locked: {reason}.")


def run_to_the_end(task: Any, work: Callable[[], T]) -> T:
    """Do the work. If it tries to go on elsewhere, stop it while the lock is still held, and fail."""
    try:
        return work()
    except tuple(wrapping.LEAVING) as leaving:
        verb = next(verb for kind, verb in wrapping.LEAVING.items() if isinstance(leaving, kind))
        try:
            kill_once(task)
        except Exception:
            log.exception("on_kill() failed, so work that runs elsewhere may go on without the lock.")
        raise LockError(
            f"Task {task.task_id!r} asked to {verb} while it held a lock, which would drop the lock before its "
            f"work is done. Have it finish on the worker, or {USE_GROUP}."
        ) from leaving


def kill_once(task: Any) -> None:
    """Call ``on_kill`` now, and turn later calls off.

    After a timeout Airflow calls it too, when the lock is already gone. Few operators expect a second call.
    """
    on_kill = task.on_kill
    task.on_kill = lambda: None
    on_kill()
