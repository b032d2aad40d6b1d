"""Run a member under its group's lock, and never without.

The first row that fits says what a member does when it starts or resumes:

==================================================  ==========================================================
The hold task has the lock                          It joins, unless it had left its worker under another hold.
``airflow tasks test`` runs it                      It takes the lock by itself.
The run has no hold task                            It fails.
It resumes                                          It fails, since what it started has been without the lock.
The hold task has not ended                         It waits.
It is a teardown, and the group had begun           It takes the lock by itself.
The hold task was skipped                           It is skipped.
The hold task succeeded                             It waits for the scheduler to clear the hold task.
The hold task failed                                It fails.
==================================================  ==========================================================

A member never asks whether it was cleared. If it was, the scheduler has cleared the hold task too.
"""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from airflow.sdk import BaseOperator, Context
from airflow.sdk.exceptions import AirflowFailException

from airflow_provider_mysqllock._airflow import groups as airflow
from airflow_provider_mysqllock._airflow import in_task_process, wrapping
from airflow_provider_mysqllock._core.lock.claims import HolderGoneError
from airflow_provider_mysqllock._core.lock.names import LockName, parse_name, parse_names
from airflow_provider_mysqllock._groups import children
from airflow_provider_mysqllock._groups.gate import no_lock, skipped
from airflow_provider_mysqllock._groups.layout import FINISHED, HELD, HOLD_TYPE, GroupRun, Layout, new_proof
from airflow_provider_mysqllock._tasks.locking import run_locked
from airflow_provider_mysqllock._tasks.membership import covered
from airflow_provider_mysqllock._tasks.stay import stay_on_worker
from airflow_provider_mysqllock._tasks.waiting import reschedule
from airflow_provider_mysqllock.errors import LockLostError
from airflow_provider_mysqllock.hooks import configured_lease, get_current_lock

log = logging.getLogger(__name__)

_LEFT = "mysqllock_left."
"""Followed by the hold task's id: a member's XCom with the proof of the hold under which it left its worker."""
_RESCHEDULES_BEFORE_FAILING = 5
"""About a minute."""


class _NotHeldError(Exception):
    """The work has not started, because the hold task does not have the lock."""


def run_member(layout: Layout, task: BaseOperator, context: Context, work: Callable[[], Any]) -> Any:
    run = GroupRun(layout, context)
    work = partial(_execute, run, task, work)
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
    if layout.hold_id not in states:
        raise AirflowFailException(
            f"Group {layout.group_id!r} has no task {layout.hold_id!r} in this run, so nothing holds its lock. Code "
            "that adds a locked group after Airflow has validated the DAG, such as a cluster policy, must call "
            "dag.validate() again."
        )
    if airflow.is_resuming(context):
        if task.is_teardown:  # Unlike other members, it has a use for its retries.
            raise LockLostError(f"Group {layout.group_id!r} lost its lock while this teardown was deferred.")
        raise no_lock(run)
    if hold not in FINISHED:
        log.info("Waiting for %r to take the group's lock.", layout.hold_id)
        reschedule(run.reschedules)
    # Airflow runs a teardown even in a run that was marked failed, which fails or skips the hold task.
    if task.is_teardown and states.get(layout.gate_id) == "success":
        return _run_alone(run, task, work, run.asked())
    if hold == "skipped":
        raise skipped(run)
    if hold != "success":
        raise no_lock(run)
    if run.reschedules < _RESCHEDULES_BEFORE_FAILING:
        log.info("Waiting for the scheduler to start %r again.", layout.hold_id)
        reschedule(run.reschedules)
    raise AirflowFailException(
        f"The scheduler has not started {layout.hold_id!r} again. Check that it has this release of "
        f"airflow-provider-mysqllock and loads its plugin, or clear {layout.hold_id!r} with this task."
    )


def _execute(run: GroupRun, task: BaseOperator, work: Callable[[], Any]) -> Any:
    children.note_dag(run, task)
    return work()


def _join(run: GroupRun, task: BaseOperator, work: Callable[[], Any]) -> Any:
    if not (held := run.xcom(run.layout.hold_id, HELD)):
        raise _NotHeldError
    names, proof = parse_names(held["names"]), parse_name(held["token"])
    if _needs_no_marker(task, names):
        return work()
    left = _LEFT + run.layout.hold_id
    if airflow.is_resuming(run.context) and run.own_xcom(left) not in (None, proof.text):
        raise _NotHeldError
    started = False

    def work_as_member() -> Any:
        nonlocal started
        started = True
        with covered(names, proof):
            return work()

    lock = {"name": held["names"], "conn_id": held["conn_id"], "options": run.layout.options}
    try:
        return run_locked(task, run.context, work_as_member, **lock, member_of=held)
    except HolderGoneError:
        if started:
            raise
        raise _NotHeldError from None
    except tuple(wrapping.LEAVING):
        run.ti.xcom_push(left, proof.text)
        raise


def _needs_no_marker(task: Any, group_names: tuple[LockName, ...]) -> bool:
    """An inner group's hold task does no work. It joins only if it asks for one of the outer group's names."""
    return task.task_type == HOLD_TYPE and set(parse_names(task.lock_name)).isdisjoint(group_names)


def _run_alone(run: GroupRun, task: BaseOperator, work: Callable[[], Any], asked: Mapping[str, Any] | None) -> Any:
    layout = run.layout
    if not asked:
        raise AirflowFailException(f"The group's lock name is not known. Clear {layout.hold_id!r} with this task.")
    log.info("Group %r does not hold its lock, so this task takes it by itself.", layout.group_id)

    def work_alone() -> Any:
        lock, proof = get_current_lock(), new_proof()
        lock.hook.acquire(proof.text)
        try:
            with covered(parse_names(lock.names), proof):
                return stay_on_worker(task, run.context, work, f"Clear it with {layout.hold_id!r}.")
        finally:
            lock.hook.release(proof.text)

    timeout = max(layout.options.timeout, layout.options.lease or configured_lease())
    options = dataclasses.replace(layout.options, timeout=timeout, on_busy="fail", deferrable=False)
    return run_locked(task, run.context, work_alone, name=asked["names"], conn_id=asked["conn_id"], options=options)
