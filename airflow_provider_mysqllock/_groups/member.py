"""Run a member under its group's lock, or under a lock of its own once the group has ended, and never without."""

import dataclasses
import logging
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from airflow.sdk import BaseOperator, Context
from airflow.sdk.exceptions import AirflowFailException

from airflow_provider_mysqllock._airflow import groups as airflow
from airflow_provider_mysqllock._airflow import in_task_process
from airflow_provider_mysqllock._core.lock.claims import HolderGoneError
from airflow_provider_mysqllock._core.lock.names import LockName, parse_name, parse_names
from airflow_provider_mysqllock._groups.gate import come_back_later, no_lock, skipped
from airflow_provider_mysqllock._groups.layout import FINISHED, HELD, UNFINISHED, GroupRun, HoldTask, Layout, new_token
from airflow_provider_mysqllock._groups.stay import stay_on_worker
from airflow_provider_mysqllock._tasks.locking import run_locked
from airflow_provider_mysqllock._tasks.membership import covered
from airflow_provider_mysqllock.errors import LockLostError
from airflow_provider_mysqllock.hooks import configured_lease, get_current_lock

log = logging.getLogger(__name__)

_RAN = ("success", "failed")
_RESCHEDULES_BEFORE_REFUSING = 5
"""About a minute, in which someone who clears one task at a time gets to the hold task."""


class _NotHeldError(Exception):
    """The work has not started, because the hold task does not have the lock."""


def run_member(layout: Layout, task: BaseOperator, context: Context, work: Callable[[], Any]) -> Any:
    run = GroupRun(layout, context)
    work = partial(_execute_or_defer, task, context, work)
    # The states must be older than the look at the lock: the gate may have opened in between.
    states = run.states(layout.hold_id, layout.gate_id)
    hold = states.get(layout.hold_id)
    # A hold task that was marked or cleared has the lock until its next heartbeat, and would take us down with it.
    # Under dag.test() it has ended, and a thread has the lock.
    if hold == "running" or not in_task_process():
        with suppress(_NotHeldError):
            return _join(run, task, work)
    if airflow.is_tested_alone(context):
        holder: Any = context["dag"].get_task(layout.hold_id)
        asked = holder.render_template({"names": holder.lock_name, "conn_id": holder.mysql_conn_id}, context)
        return _run_alone(run, task, work, asked)
    resuming = airflow.is_resuming(context)
    cleared = run.was_cleared(after_skip=hold == "skipped")
    if resuming:  # What it started before deferring has been without the lock.
        if task.is_teardown:  # Unlike other members, it has a use for its retries.
            raise LockLostError(f"Group {layout.group_id!r} lost its lock while this teardown was deferred.")
        raise no_lock(run)
    opened = states.get(layout.gate_id) == "success"
    # Airflow runs a teardown even in a run marked failed. Marking skips a hold task that was waiting for its retry.
    cleans_up = task.is_teardown and opened and (hold != "skipped" or run.count(layout.working_ids, _RAN) > 0)
    if hold == "success" or (hold in FINISHED and (cleared or cleans_up)):
        if isinstance(task, HoldTask):  # It must not keep this lock from its own members.
            return work()
        if not cleans_up:
            _refuse_unless_last(run, task)
        return _run_alone(run, task, work, run.asked())
    if hold == "skipped":
        raise skipped(run)
    if hold in FINISHED or (opened and not (cleared or cleans_up)):
        raise no_lock(run)
    log.info("Waiting for %r to take the group's lock.", layout.hold_id)
    come_back_later(run)


def _execute_or_defer(task: BaseOperator, context: Context, work: Callable[[], Any]) -> Any:
    try:
        return work()
    except NotImplementedError:  # An operator that starts in the triggerer needs no execute().
        if not airflow.is_resuming(context):
            airflow.defer_to_start_trigger(task)
        raise


def _join(run: GroupRun, task: BaseOperator, work: Callable[[], Any]) -> Any:
    if not (held := run.from_hold(HELD)):
        raise _NotHeldError
    token = parse_name(held["token"])
    started = False

    def work_as_member() -> Any:
        nonlocal started
        started = True
        return _covered(token, work)

    options = dataclasses.replace(run.layout.options, timeout=math.inf)  # The only wait is for a free member marker.
    names, conn_id = held["names"], held["conn_id"]
    try:
        return run_locked(
            task, run.context, work_as_member, name=names, conn_id=conn_id, options=options, member_of=token
        )
    except HolderGoneError:
        if started:
            raise
        raise _NotHeldError from None


def _refuse_unless_last(run: GroupRun, task: BaseOperator) -> None:
    """A lock of the task's own would be free again before the next member had it."""
    layout = run.layout
    if not run.count([task_id for task_id in layout.working_ids if task_id != task.task_id], UNFINISHED):
        return
    problem = (
        f"Several tasks of group {layout.group_id!r} are to run, but {layout.hold_id!r} has ended, so others could "
        "take the lock between them."
    )
    if run.reschedules < _RESCHEDULES_BEFORE_REFUSING:
        log.warning("%s Clear %r too, or this task will fail.", problem, layout.hold_id)
        come_back_later(run)
    raise AirflowFailException(f"{problem} Clear them again and then {layout.hold_id!r}, or clear the whole group.")


def _run_alone(run: GroupRun, task: BaseOperator, work: Callable[[], Any], asked: Mapping[str, Any] | None) -> Any:
    layout = run.layout
    if not asked:
        raise AirflowFailException(f"The group's lock name is not known. Clear {layout.hold_id!r} with this task.")
    log.info("Group %r does not hold its lock, so this task takes it by itself.", layout.group_id)

    def work_alone() -> Any:
        lock, token = get_current_lock(), new_token()
        lock.hook.acquire(token.text)
        try:
            return _covered(token, lambda: stay_on_worker(task, run.context, work, layout.hold_id))
        finally:
            lock.hook.release(token.text)

    timeout = max(layout.options.timeout, layout.options.lease or configured_lease())
    options = dataclasses.replace(layout.options, timeout=timeout, on_busy="fail", deferrable=False)
    return run_locked(task, run.context, work_alone, name=asked["names"], conn_id=asked["conn_id"], options=options)


def _covered(token: LockName, work: Callable[[], Any]) -> Any:
    with covered(parse_names(get_current_lock().names), token):
        return work()
