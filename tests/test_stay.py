"""A task that stays on its worker ends as it would have after leaving it. No server is involved."""

import asyncio
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from unittest import mock

import pytest
from airflow.providers.standard.operators.python import PythonOperator
from airflow.sdk import BaseOperator, BaseSensorOperator
from airflow.sdk.exceptions import (
    AirflowException,
    AirflowRescheduleException,
    AirflowSensorTimeout,
    AirflowSkipException,
    AirflowTaskTimeout,
    TaskDeferralError,
    TaskDeferralTimeout,
    TaskDeferred,
)
from airflow.sdk.execution_time.timeout import timeout
from airflow.triggers.base import BaseTrigger, TaskFailedEvent, TaskSkippedEvent, TaskSuccessEvent, TriggerEvent

from airflow_provider_mysqllock._airflow.wrapping import RESUME
from airflow_provider_mysqllock._tasks.guards import guard_task


class Scripted(BaseTrigger):
    """Gives an event, raises an error, waits for some seconds, or with `None` just ends."""

    def __init__(self, script, calls):
        super().__init__()
        self.script, self.calls = script, calls

    def serialize(self):
        return "test_stay.Scripted", {}

    async def run(self):
        if isinstance(self.script, Exception):
            raise self.script
        if isinstance(self.script, TriggerEvent):
            yield self.script
        elif self.script:
            await asyncio.sleep(self.script)

    async def on_kill(self):
        self.calls.append("trigger killed")

    async def cleanup(self):
        self.calls.append("cleaned up")
        raise ValueError("Airflow ignores this.")


class Defers(BaseOperator):
    """Defers once for each of `scripts`, and returns the events."""

    scripts, limit, method = (), None, "go_on"

    def execute(self, context):
        return self.defer_next([])

    def go_on(self, context, event, events):
        return self.defer_next([*events, event])

    def defer_next(self, events):
        if len(events) == len(self.scripts):
            return events
        trigger = Scripted(self.scripts[len(events)], self.calls)
        raise TaskDeferred(trigger=trigger, method_name=self.method, kwargs={"events": events}, timeout=self.limit)

    def on_kill(self):
        self.calls.append("operator killed")


class Senses(Defers, BaseSensorOperator):
    pass


def pass_through(task, context, work):
    return work()


def staying(kind=Defers, **attributes):
    task = kind(task_id="t")
    vars(task).update(attributes, calls=[])
    return guard_task(task, pass_through, must_stay=True)


def execute(task, ti=None):
    return task.execute({"ti": ti or mock.Mock(task=task)})


@pytest.mark.parametrize("limit", [None, 60, timedelta(minutes=1)])
def test_each_deferral_resumes_with_its_arguments_and_its_event(limit):
    task = staying(scripts=[TriggerEvent("a"), TriggerEvent({"b": 1})], limit=limit)
    assert execute(task) == ["a", {"b": 1}]
    assert task.calls == ["cleaned up"] * 2


def test_a_trigger_can_end_the_task():
    task = staying(scripts=[TaskSuccessEvent(xcoms={"rows": 3})])
    ti = mock.Mock(task=task)
    assert execute(task, ti) is None
    ti.xcom_push.assert_called_once_with("rows", 3)
    with pytest.raises(AirflowSkipException, match="as skipped"):
        execute(staying(scripts=[TaskSkippedEvent()]))
    with pytest.raises(AirflowException, match="as failed"):
        execute(staying(scripts=[TaskFailedEvent()]))


@pytest.mark.parametrize(
    ("kind", "attributes", "error"),
    [
        (Defers, {"scripts": [ValueError()]}, TaskDeferralError),
        (Defers, {"scripts": [TimeoutError()], "limit": 60}, TaskDeferralError),
        (Defers, {"scripts": [None]}, TaskDeferralError),
        (Defers, {"scripts": [60], "limit": timedelta(seconds=0.01)}, TaskDeferralTimeout),
        (Senses, {"scripts": [60], "limit": 0.01}, AirflowSensorTimeout),
        (Senses, {"scripts": [60], "limit": 0.01, "soft_fail": True}, AirflowSkipException),
    ],
)
def test_a_trigger_that_fails_or_times_out_has_its_job_cancelled_and_ends_the_task_as_usual(kind, attributes, error):
    task = staying(kind, **attributes)
    with pytest.raises(error) as caught:
        execute(task)
    assert caught.type is error
    assert task.calls == ["trigger killed", "cleaned up", "operator killed"]


def test_the_failed_trigger_of_a_wait_for_a_lock_fails_even_a_soft_fail_sensor():
    with pytest.raises(TaskDeferralError):
        execute(staying(Senses, scripts=[ValueError()], method=RESUME, soft_fail=True))


def test_execution_timeout_cancels_the_triggers_job():
    task = staying(scripts=[60])
    execute(staying())  # The imports must not use up the time.
    with pytest.raises(AirflowTaskTimeout), timeout(1):
        execute(task)
    assert task.calls == ["trigger killed", "cleaned up"]


def test_async_work_that_is_cut_short_cleans_up_inside_its_guard():
    calls = []

    async def work():
        try:
            asyncio.get_running_loop().call_soon(sys.exit)  # An interrupt leaves the event loop in the same way.
            await asyncio.sleep(60)
        finally:
            await asyncio.sleep(0)
            calls.append("cleaned up")

    def guard(task, context, work):
        with suppress(SystemExit):
            work()
        calls.append("released")

    guard_task(PythonOperator(task_id="t", python_callable=work), guard, must_stay=True).execute({})
    assert calls == ["cleaned up", "released"]


def test_work_that_asks_to_be_rescheduled_starts_again_at_that_time():
    moment = datetime.now(UTC) + timedelta(seconds=0.2)

    class Pauses(BaseOperator):
        def execute(self, context):
            self.calls.append(time.time())
            if len(self.calls) == 1:
                raise AirflowRescheduleException(moment)

    execute(task := staying(Pauses))
    assert task.calls[1] >= moment.timestamp()


def test_a_sensor_in_reschedule_mode_still_times_out():
    class Never(BaseSensorOperator):
        def poke(self, context):
            return False

    with pytest.raises(AirflowSensorTimeout):
        execute(staying(Never, mode="reschedule", poke_interval=0.01, timeout=0.05))


@pytest.mark.parametrize(
    "leaving",
    [AirflowRescheduleException(datetime.now(UTC)), TaskDeferred(trigger=Scripted(60, []), method_name=RESUME)],
)
def test_a_guard_that_waits_for_its_lock_still_leaves_the_worker(leaving):
    task = guard_task(Defers(task_id="t"), mock.Mock(side_effect=leaving), must_stay=True)
    with pytest.raises(type(leaving)):
        execute(task)
