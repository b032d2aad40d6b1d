"""Do on the worker what a task would leave it for, since a lock of the task's own ends when it leaves."""

import asyncio
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

from airflow.sdk import BaseSensorOperator, Context
from airflow.sdk.exceptions import (
    AirflowException,
    AirflowFailException,
    AirflowRescheduleException,
    AirflowSkipException,
    TaskDeferred,
)
from airflow.triggers.base import BaseTaskEndEvent

from airflow_provider_mysqllock._airflow import groups as airflow
from airflow_provider_mysqllock._airflow import wrapping
from airflow_provider_mysqllock._airflow.wrapping import RESUME


def stay_on_worker(task: Any, context: Context, work: Callable[[], Any], hold_id: str) -> Any:
    if isinstance(task, BaseSensorOperator):
        task.mode = "poke"  # Its timeout counts from a reschedule that Airflow has recorded.
    step = work
    while True:
        try:
            return step()
        except AirflowRescheduleException as pause:
            time.sleep(max(0, pause.reschedule_date.timestamp() - time.time()))
            step = work
        except TaskDeferred as deferral:
            step = partial(_resume, task, context, work, deferral)
        except tuple(wrapping.LEAVING) as error:
            raise AirflowFailException(
                f"This task would {wrapping.LEAVING[type(error)]} without its group's lock, since the group has "
                f"ended. Clear {hold_id!r} with it."
            ) from None


def _resume(task: Any, context: Context, work: Callable[[], Any], deferral: TaskDeferred) -> Any:
    limit = deferral.timeout.total_seconds() if isinstance(deferral.timeout, timedelta) else deferral.timeout
    try:
        event = asyncio.run(asyncio.wait_for(airflow.first_event(deferral.trigger, context), limit))
    except TimeoutError:
        return task.resume_execution(wrapping.TRIGGER_FAILED, {"error": airflow.TRIGGER_TIMED_OUT}, context)
    if isinstance(event, BaseTaskEndEvent):
        for key, value in (event.xcoms or {}).items():
            context["ti"].xcom_push(key, value)
        if event.task_instance_state == "success":
            return None
        ending = AirflowSkipException if event.task_instance_state == "skipped" else AirflowException
        raise ending(f"The trigger ended the task as {event.task_instance_state}.")
    arguments = {**(deferral.kwargs or {}), "event": event.payload}
    if deferral.method_name == RESUME:  # It waited for a lock of its own, whose guard is part of `work`.
        with wrapping.shadowed(task, _lock_wait=arguments):
            return work()
    return task.resume_execution(deferral.method_name, arguments, context)
