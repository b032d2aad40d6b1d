"""Refuse to lock an operator whose work cannot be kept on its worker, where the lock is."""

from typing import Any

USE_GROUP = "put it in a MySqlLockTaskGroup, which holds the lock meanwhile"
_NEVER_RUNS = "Airflow never runs it in a Python worker, so it would take no lock. Lock the tasks that do the work"
# By the name of the operator or of a class that it inherits from. Importing these would slow down every DAG file.
_REASONS = {
    "EmptyOperator": _NEVER_RUNS,
    "@task.stub": _NEVER_RUNS,
    "HITLOperator": f"it waits for input off the worker, which would drop the lock. Instead, {USE_GROUP}",
    "TriggerDagRunOperator": (
        "the run that it triggers would go on without the lock. Lock that DAG's tasks, or set "
        f"wait_for_completion=True and {USE_GROUP}"
    ),
}


def check(task: Any) -> None:
    """:raises ValueError: this operator or mapped operator cannot be locked."""
    for name in (task.operator_name, *(base.__name__ for base in task.operator_class.__mro__)):
        if name in _REASONS:
            raise ValueError(f"Task {task.task_id!r} ({task.operator_name}) cannot be locked: {_REASONS[name]}.")


def kill_once(task: Any) -> None:
    """Call ``on_kill`` now, and turn later calls off.

    After a timeout Airflow calls it too, when the lock is already gone. Few operators expect a second call.
    """
    on_kill = task.on_kill
    task.on_kill = lambda: None
    on_kill()
