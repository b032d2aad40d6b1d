"""Run a task's trigger in the task's own process, as the triggerer would."""

import asyncio
import logging
import traceback
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from airflow.sdk import Context
from airflow.sdk.bases.operator import TriggerFailureReason
from airflow.sdk.exceptions import TaskDeferred
from airflow.triggers.base import TriggerEvent

from airflow_provider_mysqllock._airflow.version import AIRFLOW_VERSION

log = logging.getLogger(__name__)

_ON_KILL_TIMEOUT = 30
"""Seconds, as in the triggerer."""


@dataclass(frozen=True)
class TriggerFailure:
    """A trigger raised, timed out, or ended without an event."""

    arguments: dict[str, Any]
    """What Airflow resumes the task with in that case."""


async def first_event(deferral: TaskDeferred, context: Context) -> TriggerEvent | TriggerFailure:
    """Wait for the trigger to fire. If the wait ends in any other way, the trigger is told to stop its remote job."""
    trigger: Any = deferral.trigger
    trigger.task_instance = context["ti"]
    seconds = deferral.timeout.total_seconds() if isinstance(deferral.timeout, timedelta) else deferral.timeout
    limit = asyncio.timeout(seconds)
    event: TriggerEvent | None = None
    try:
        async with limit:
            event = await anext(trigger.run(), None)
        return event or TriggerFailure({"error": "The trigger ended without an event."})
    except Exception as error:
        if limit.expired():
            return TriggerFailure({"error": TriggerFailureReason.TRIGGER_TIMEOUT})
        lines = "".join(traceback.format_exception(error)).splitlines()
        return TriggerFailure({"error": TriggerFailureReason.TRIGGER_FAILURE, "traceback": lines})
    finally:
        if event is None:
            await _kill(trigger)
        with suppress(Exception):  # Airflow documents that it ignores these.
            await trigger.cleanup()


async def _kill(trigger: Any) -> None:
    # Triggers have on_kill from Airflow 3.3. Before that, one from a newer provider may still define it.
    if AIRFLOW_VERSION >= (3, 3) or hasattr(trigger, "on_kill"):
        try:
            await asyncio.wait_for(trigger.on_kill(), _ON_KILL_TIMEOUT)
        except Exception:
            log.exception("The trigger's on_kill() failed, so work that runs elsewhere may go on without the lock.")
