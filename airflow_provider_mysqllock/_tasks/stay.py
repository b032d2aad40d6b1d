"""Keep a task on its worker when it would defer or be rescheduled, because its lock ends when it leaves."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from airflow.sdk import BaseOperator, BaseSensorOperator, Context
from airflow.sdk.exceptions import AirflowException, AirflowRescheduleException, AirflowSkipException, TaskDeferred
from airflow.triggers.base import BaseTaskEndEvent

from airflow_provider_mysqllock._airflow import triggerer, wrapping
from airflow_provider_mysqllock._tasks.refusals import USE_GROUP, kill_once
from airflow_provider_mysqllock.errors import LockError

log = logging.getLogger(__name__)

_ADVICE = f"Have it finish on the worker, or {USE_GROUP}."


def stay_on_worker(task: Any, context: Context, work: Callable[[], Any], advice: str = _ADVICE) -> Any:
    """Do all of the work here, including the waits that Airflow would do elsewhere.

    :param advice: the remedy to give if the task asks for something that cannot be done here.
    :raises LockError: it asked to wait for input or to trigger a DAG run. Its ``on_kill`` has been called.
    """
    if isinstance(task, BaseSensorOperator) and task.reschedule:
        # In that mode the sensor's timeout counts from the first reschedule that Airflow recorded, and there is none.
        task.mode = "poke"
        _log_stay("be rescheduled between pokes")
    step = work
    while True:
        try:
            return step()
        except AirflowRescheduleException as pause:
            _log_stay("be rescheduled")
            step = partial(_start_again, work, pause.reschedule_date.timestamp())
        except TaskDeferred as deferral:
            _log_stay(f"defer to {type(deferral.trigger).__name__}")
            step = partial(_resume, task, context, work, deferral)
        except tuple(wrapping.LEAVING) as leaving:
            verb = next(verb for kind, verb in wrapping.LEAVING.items() if isinstance(leaving, kind))
            _stop_remote_work(task)
            raise LockError(
                f"Task {task.task_id!r} asked to {verb} while it held a lock, which would drop the lock before its "
                f"work is done. {advice}"
            ) from leaving


def _log_stay(verb: str) -> None:
    log.info("This task would %s, which would drop its lock. It stays on its worker instead.", verb)


def _start_again(work: Callable[[], Any], moment: float) -> Any:
    time.sleep(max(0, moment - time.time()))
    return work()


def _resume(task: Any, context: Context, work: Callable[[], Any], deferral: TaskDeferred) -> Any:
    """Wait for the trigger, and go on as Airflow would after its event."""
    # `work` can include a guard, when a member of a group has a lock of its own and defers to wait for it.
    waits_for_lock = deferral.method_name == wrapping.RESUME
    # Unlike asyncio.run(), this leaves the thread's current event loop as it is, for the rest of the work.
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        event = runner.run(triggerer.first_event(deferral, context))
    if isinstance(event, triggerer.TriggerFailure):
        if waits_for_lock:  # A sensor's soft_fail must not turn the lock's failure into a skip.
            return BaseOperator.resume_execution(task, wrapping.TRIGGER_FAILED, event.arguments, context)
        _stop_remote_work(task)
        return task.resume_execution(wrapping.TRIGGER_FAILED, event.arguments, context)
    if isinstance(event, BaseTaskEndEvent):
        return _end_task(event, context)
    arguments = {**(deferral.kwargs or {}), "event": event.payload}
    if waits_for_lock:
        with wrapping.shadowed(task, _lock_wait=arguments):
            return work()
    return task.resume_execution(deferral.method_name, arguments, context)


def _end_task(event: BaseTaskEndEvent, context: Context) -> None:
    for key, value in (event.xcoms or {}).items():
        context["ti"].xcom_push(key, value)
    if event.task_instance_state != "success":
        ending = AirflowSkipException if event.task_instance_state == "skipped" else AirflowException
        raise ending(f"The trigger ended the task as {event.task_instance_state.value}.")


def _stop_remote_work(task: Any) -> None:
    """The lock is about to be released, and what the task started elsewhere may still be running."""
    try:
        kill_once(task)
    except Exception:
        log.exception("on_kill() failed, so work that runs elsewhere may go on without the lock.")
