"""The gate on a worker: it ends when the hold task has the lock, or passes on why it has not.

A scheduler opens or skips the gate by itself (see ``scheduling``). It starts one only to fail it, and ``dag.test()``
starts every one.
"""

from collections.abc import AsyncIterator
from typing import Any

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException
from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_provider_mysqllock._groups.layout import ASKED, FINISHED, HELD, GroupRun
from airflow_provider_mysqllock._tasks.waiting import reschedule


def run_gate(task: Any, context: Context) -> None:
    run = GroupRun(task.layout, context)
    hold_id = run.layout.hold_id
    state = run.states(hold_id).get(hold_id)
    if state == "success" or (state == "running" and run.xcom(hold_id, HELD)):
        run.ti.xcom_push(ASKED, run.xcom(hold_id, ASKED))
    elif state in FINISHED:
        raise skipped(run) if state == "skipped" else no_lock(run)
    else:
        reschedule(run.reschedules)


def no_lock(run: GroupRun) -> AirflowFailException:
    return AirflowFailException(
        f"Group {run.layout.group_id!r} does not hold its lock, so this task cannot run. The log of "
        f"{run.layout.hold_id!r} says why. Clear the tasks that are to run again, and the group takes the lock anew."
    )


def skipped(run: GroupRun) -> AirflowSkipException:
    return AirflowSkipException(
        f"Group {run.layout.group_id!r} is skipped. The log of {run.layout.hold_id!r} says why."
    )


class HoldTrigger(BaseTrigger):
    """The stored trigger of a gate that release 0.1 deferred. It fires at once, and the gate waits like any other."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._arguments = arguments

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.{type(self).__name__}", self._arguments

    async def run(self) -> AsyncIterator[TriggerEvent]:
        yield TriggerEvent(True)
