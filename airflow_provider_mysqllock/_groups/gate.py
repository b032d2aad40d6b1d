"""The gate: it ends when the hold task has the lock, or passes on why it has not."""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta
from typing import Any, NoReturn

from airflow.sdk import Context
from airflow.sdk.exceptions import (
    AirflowFailException,
    AirflowRescheduleException,
    AirflowSkipException,
    DownstreamTasksSkipped,
)
from airflow.triggers.base import BaseTrigger, TriggerEvent
from asgiref.sync import sync_to_async

from airflow_provider_mysqllock import _airflow
from airflow_provider_mysqllock._airflow import groups as airflow
from airflow_provider_mysqllock._groups.layout import ASKED, FAILED, FINISHED, HELD, WAITING, GroupRun
from airflow_provider_mysqllock._tasks.locking import is_deferrable
from airflow_provider_mysqllock.hooks import MySqlLockHook

_PATIENCE = 10
"""How long the gate keeps its slot at first. The hold task starts beside it, and most often gets the lock at once."""
_TRIGGER_POLL = 2


def run_gate(task: Any, context: Context) -> None:
    run = GroupRun(task.layout, context)
    layout, in_worker = run.layout, _airflow.in_task_process()
    resuming = airflow.is_resuming(context)
    if not resuming:
        run.note_opening()
    patient = in_worker and not resuming and not run.reschedules
    leave_at = time.monotonic() + _PATIENCE * patient
    while True:
        state = run.states(layout.hold_id).get(layout.hold_id)
        if state in FINISHED:
            return _pass_on(run, state)
        held = run.from_hold(HELD) if state == "running" else None
        if held and _still_holds(held):
            context["ti"].xcom_push(ASKED, {"names": held["names"], "conn_id": held["conn_id"]})
            return None
        if state in ("deferred", *WAITING) or time.monotonic() >= leave_at:
            break
        time.sleep(0.5)
    if is_deferrable(layout.options) and in_worker:
        trigger = HoldTrigger(run.dag_id, run.run_id, layout.hold_id, held and held["token"])
        task.defer(trigger=trigger, method_name="look")
    come_back_later(run)


def _still_holds(held: dict[str, Any]) -> bool:
    """The XCom may be from before the group was cleared."""
    with MySqlLockHook(held["conn_id"]) as hook:
        return hook.holder(held["token"]) is not None


def _pass_on(run: GroupRun, state: str | None) -> None:
    layout = run.layout
    if state == "success":
        return
    if state != "skipped":
        raise no_lock(run)
    if airflow.was_cleared(run.context):
        raise AirflowFailException(f"{layout.hold_id!r} was skipped. Clear it too, so that the group gets its lock.")
    # Skipping by name reaches members of any trigger rule, but would overwrite a failure on its way down.
    if run.count((*layout.outside_ids, *layout.member_ids), FAILED):
        raise skipped(run)
    raise DownstreamTasksSkipped(tasks=list(layout.member_ids))


def no_lock(run: GroupRun) -> AirflowFailException:
    return AirflowFailException(
        f"Group {run.layout.group_id!r} does not hold its lock, so this task cannot run. The log of "
        f"{run.layout.hold_id!r} says why. Clear the whole group to run it again."
    )


def skipped(run: GroupRun) -> AirflowSkipException:
    return AirflowSkipException(
        f"Group {run.layout.group_id!r} is skipped. The log of {run.layout.hold_id!r} says why."
    )


def come_back_later(run: GroupRun, *, spread: float = 0) -> NoReturn:
    """Give up the slot, for longer each time. The lock may lie idle meanwhile, so never for long.

    :param spread: up to this many seconds more, so that tasks which leave together come back apart.
    """
    # The scheduler fails a task that is due again before the executor has reported its exit.
    pause = min(10 + run.reschedules, 30) + random.uniform(0, spread)
    raise AirflowRescheduleException(datetime.now(UTC) + timedelta(seconds=pause))


class HoldTrigger(BaseTrigger):
    """Fires when a hold task has ended, or has announced a token other than ``stale_token``."""

    def __init__(self, dag_id: str, run_id: str, hold_id: str, stale_token: str | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._hold = (dag_id, run_id, hold_id)
        self._stale_token = stale_token

    def serialize(self) -> tuple[str, dict[str, Any]]:
        arguments = dict(zip(("dag_id", "run_id", "hold_id"), self._hold, strict=True))
        return f"{__name__}.{type(self).__name__}", {**arguments, "stale_token": self._stale_token}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        while not await sync_to_async(self._has_news)():
            await asyncio.sleep(_TRIGGER_POLL)
        yield TriggerEvent(True)

    def _has_news(self) -> bool:
        dag_id, run_id, hold_id = self._hold
        state = airflow.task_states(dag_id, run_id, [hold_id]).get(hold_id)
        held = airflow.read_xcom(*self._hold, HELD) if state == "running" else None
        return state in FINISHED or bool(held and held["token"] != self._stale_token)
