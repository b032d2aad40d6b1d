"""The hold task: take the lock, keep it while the members need it, and let go once they have stopped."""

import logging
import threading
import time
from collections.abc import Collection
from concurrent.futures import Future
from contextlib import suppress
from graphlib import TopologicalSorter
from typing import Any

import pymysql
from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from airflow_provider_mysqllock import _airflow
from airflow_provider_mysqllock._airflow import groups as airflow
from airflow_provider_mysqllock._core.lock.names import LockName, parse_names
from airflow_provider_mysqllock._core.process.interrupts import interruptible, shielded
from airflow_provider_mysqllock._groups.gate import come_back_later
from airflow_provider_mysqllock._groups.layout import (
    ASKED,
    FAILED,
    HELD,
    UNFINISHED,
    WAITING,
    WORKING,
    Count,
    GroupRun,
    HoldTask,
    new_token,
)
from airflow_provider_mysqllock._tasks.locking import run_locked
from airflow_provider_mysqllock.errors import LockError, LockLostError
from airflow_provider_mysqllock.hooks import MySqlLockHook, get_current_lock, internals

log = logging.getLogger(__name__)

_POLL = 1.0
_NEED_ONE_SUCCESS = ("one_success", "none_failed_min_one_success", "all_done_min_one_success")


def run_hold(task: Any, context: Context) -> None:
    run = GroupRun(task.layout, context)
    layout = run.layout
    if not airflow.is_resuming(context):
        with suppress(ValueError):  # A bad name matters only if the lock is needed, and run_locked reports it.
            names = [name.text for name in parse_names(task.lock_name)]
            context["ti"].xcom_push(ASKED, {"names": names, "conn_id": task.mysql_conn_id})
    if airflow.is_retry(context) and _had_begun(run):
        raise AirflowFailException(
            f"Group {layout.group_id!r} may have lost its lock part of the way through, so this task does not try "
            "again. Clear the whole group to run it again."
        )
    if run.count(layout.outside_ids, UNFINISHED):  # Not every one has an edge to this task.
        log.info("Waiting for the tasks before group %r to end.", layout.group_id)
        come_back_later(run)
    if not _has_work(run):
        log.info("No task of group %r is left to run, so its lock is not taken.", layout.group_id)
        return
    if "skipped" in run.states(*layout.source_ids).values():
        raise AirflowSkipException("The task that gives the group its lock name or connection was skipped.")
    if _crowds_the_run(run):
        log.info("Other groups' holders have half of the run's max_active_tasks; waiting for one to end.")
        come_back_later(run, spread=20)
    in_worker = _airflow.in_task_process()
    work = (lambda: _hold(run)) if in_worker else (lambda: get_current_lock().names)
    try:
        taken = run_locked(task, context, work, name=task.lock_name, conn_id=task.mysql_conn_id, options=layout.options)
    except LockLostError as error:
        raise AirflowFailException(f"{error} Clear the whole group to run it again.") from error
    if taken:
        _hold_in_thread(run, taken, task.mysql_conn_id)


def _had_begun(run: GroupRun) -> bool:
    """Whether the group may have worked under the try of the hold task that failed."""
    if "success" in run.states(run.layout.gate_id).values():
        return True
    # Some members do not come after the gate.
    begun = ("success", "deferred", "up_for_retry")
    return not airflow.was_cleared(run.context) and run.count(run.layout.working_ids, begun) > 0


def _crowds_the_run(run: GroupRun) -> bool:
    """Whether too many hold tasks run. With all of the run's slots, they would wait for members that cannot start."""
    dag = run.context["dag"]
    depths = {task.task_id: task.layout.depth for task in dag.tasks if isinstance(task, HoldTask)}
    deepest = max(depths.values())
    # Outer groups leave room for inner ones, without which they cannot end.
    room = max(dag.max_active_tasks // 2, deepest) - (deepest - run.layout.depth)
    return len(depths) > room and run.count(list(depths), ("running",)) > room


def _has_work(run: GroupRun) -> bool:
    """False if no member will run. The scheduler takes a while to pass a skip or a failure down a chain."""
    layout = run.layout
    if not run.count(layout.member_ids, UNFINISHED):
        return False
    if not layout.outside_ids:
        return True
    states = run.states(*layout.member_ids, *layout.outside_ids)
    no_success = {task_id for task_id, state in states.items() if state in ("skipped", *FAILED)}
    members = {task_id: run.context["dag"].get_task(task_id) for task_id in layout.member_ids}
    for task_id in TopologicalSorter({key: task.upstream_task_ids for key, task in members.items()}).static_order():
        if (member := members.get(task_id)) and not states.get(task_id) and (upstream := member.upstream_task_ids):
            rule = member.trigger_rule
            if (rule == "all_success" and upstream & no_success) or (
                rule in _NEED_ONE_SUCCESS and upstream <= no_success
            ):
                no_success.add(task_id)
    return not members.keys() <= no_success


@shielded
def _hold(run: GroupRun) -> None:
    """Shielded, because in a run marked failed SIGTERM can come while we already wait for the members to stop."""
    lock, token = get_current_lock(), new_token()
    try:
        with lock.hook.lock(token.text):
            _announce(run, lock.names, lock.hook.get_conn_id(), token)
            _watch(run, airflow.count_tasks, _POLL)
    finally:
        _outlast_members(lock.hook, parse_names(lock.names))


def _hold_in_thread(run: GroupRun, names: list[str], conn_id: str) -> None:
    """``dag.test()`` runs one task at a time, so there the hold task has to end and leave the lock with a thread."""
    hook, token = MySqlLockHook(conn_id, lease=run.layout.options.lease), new_token()
    taken: Future[None] = Future()

    def keep() -> None:
        try:
            with hook, hook.lock(names, timeout=None), hook.lock(token.text):
                taken.set_result(None)
                _watch(run, airflow.count_tasks_in_database, _POLL / 10)
        except Exception as error:
            if taken.done():
                log.error("%s", error)
            else:
                taken.set_exception(error)

    threading.Thread(target=keep, name=f"mysqllock-hold-{run.layout.group_id}", daemon=True).start()
    taken.result()
    _announce(run, names, conn_id, token)


def _announce(run: GroupRun, names: list[str], conn_id: str, token: LockName) -> None:
    run.context["ti"].xcom_push(HELD, {"names": names, "conn_id": conn_id, "token": token.text})


@interruptible
def _watch(run: GroupRun, ask: Count, interval: float) -> None:
    """Return when every member has ended. Raise if they stall."""
    layout = run.layout

    # An interrupt between a request and its answer would leave the answer for the next request to read.
    @shielded
    def count(states: Collection[str | None], *more_ids: str) -> int:
        return run.count((*layout.member_ids, *more_ids), states, ask)

    @shielded
    def is_paused() -> bool:
        return ask is airflow.count_tasks and airflow.is_paused(run.dag_id)

    busy_at, left = time.monotonic(), -1
    while True:
        try:
            before, left = left, count(UNFINISHED)
            if not left:
                return
            # A short task can start and end between two looks. In a paused DAG, no retry ever comes.
            if left != before or count(WORKING, layout.gate_id) or (count(WAITING, layout.gate_id) and not is_paused()):
                busy_at = time.monotonic()
        except Exception as error:  # The members may well be working: this is no reason to stop them.
            log.warning("Could not read the states of the group's tasks: %s", error)
        if time.monotonic() - busy_at > layout.max_idle:
            cause = (
                "Its DAG is paused."
                if is_paused()
                else "They may be waiting for a slot (a pool, max_active_tasks, parallelism) or for an earlier run."
            )
            raise AirflowFailException(
                f"Group {layout.group_id!r} gave up its lock: none of its {left} unfinished tasks has run for "
                f"{layout.max_idle:g} s (max_idle). {cause} Clear the whole group to run it again."
            )
        time.sleep(interval)


def _outlast_members(hook: MySqlLockHook, names: Collection[LockName]) -> None:
    """Keep the names while a member still works, whatever its state says: plain GET_LOCK clients see no marker.

    The token is gone by now, which tells the members to stop.
    """
    deadline = time.monotonic() + hook.lease
    with suppress(LockError, pymysql.Error):
        marker = internals(hook).session().open_marker()
        for name in names:
            while marker.select(f"{name.any_member_sql} a")[0] and time.monotonic() < deadline:
                time.sleep(0.05)
