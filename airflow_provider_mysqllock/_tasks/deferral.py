"""A task's side of waiting in the triggerer: one deadline over all its starts."""

import math
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import pymysql
from airflow.sdk import Context
from airflow.sdk.exceptions import TaskDeferred

from airflow_provider_mysqllock import _airflow
from airflow_provider_mysqllock._airflow.wrapping import RESUME
from airflow_provider_mysqllock._core.lock import waitlist
from airflow_provider_mysqllock._core.lock.names import LockName, describe, parse_name
from airflow_provider_mysqllock._core.lock.waiting import blocker_of
from airflow_provider_mysqllock.errors import LockBusyError, LockError
from airflow_provider_mysqllock.hooks import MySqlLockHook, internals
from airflow_provider_mysqllock.triggers import MySqlLockTrigger


class DeferredWait:
    """:param resumed_with: what the task was resumed with, or ``None`` at its first start."""

    def __init__(
        self,
        context: Context,
        hook: MySqlLockHook,
        names: Sequence[LockName],
        timeout: float,
        resumed_with: Mapping[str, Any] | None,
    ) -> None:
        event = resumed_with["event"] if resumed_with else {}
        if error := event.get("error"):
            raise LockError(f"The wait for {describe(names)} failed in the triggerer. {error}", names[0].text)
        since = event.get("since") or time.time()
        # The triggerer's word counts, or a worker whose clock is behind would defer again and again.
        deadline = 0 if event.get("timed_out") else event.get("deadline") or since + timeout
        self._waiter = waitlist.Waiter(names, _airflow.run_key(context), since, deadline, timeout)
        self._hook = hook
        self._in_turn = event.get("timed_out") is False

    def acquired(self) -> None:
        if self._in_turn:
            waitlist.end_turn(internals(self._hook).session().open_marker(), self._waiter.names[0])

    def goes_on(self, busy: LockBusyError) -> bool:
        """Whether to wait after finding the lock busy."""
        if time.time() < self._waiter.deadline:
            return True
        try:
            holder_id, same_run = blocker_of(internals(self._hook).session(), parse_name(busy.lock_name))
        except pymysql.Error as error:
            raise LockError(f"Could not take {describe(self._waiter.names)}: {error}", busy.lock_name) from error
        if same_run or holder_id is None:  # One that has just gone may have been a sibling too.
            self._waiter.outwait_sibling()
            return True
        return False

    def defer(self, execution_timeout: timedelta | None) -> NoReturn:
        waiter = self._waiter
        # execution_timeout ends a wait on a worker, but Airflow does not count the time that a task is deferred.
        waited = timedelta(seconds=time.time() - waiter.since)
        time_left = execution_timeout and max(execution_timeout - waited, timedelta(0))
        limited = math.isfinite(waiter.timeout)  # JSON has no infinity.
        trigger = MySqlLockTrigger(
            [name.text for name in waiter.names],
            self._hook.get_conn_id(),
            waiter.run,
            waiter.since,
            waiter.deadline if limited else None,
            waiter.timeout if limited else None,
        )
        raise TaskDeferred(trigger=trigger, method_name=RESUME, timeout=time_left)
