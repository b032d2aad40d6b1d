"""The hold task: take the lock, keep it while the members need it, and let go once they have stopped."""

import logging
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from graphlib import TopologicalSorter
from typing import Any

import pymysql
from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from airflow_provider_mysqllock import _airflow
from airflow_provider_mysqllock._airflow import groups as airflow
from airflow_provider_mysqllock._core.lock.members import Members
from airflow_provider_mysqllock._core.lock.names import parse_names
from airflow_provider_mysqllock._core.process.interrupts import shielded
from airflow_provider_mysqllock._groups.layout import ASKED, FAILED, FINISHED, HELD, GroupRun, new_proof
from airflow_provider_mysqllock._groups.watch import Watch
from airflow_provider_mysqllock._tasks.guards import is_locked
from airflow_provider_mysqllock._tasks.locking import run_locked
from airflow_provider_mysqllock._tasks.membership import describe_hold
from airflow_provider_mysqllock._tasks.waiting import reschedule
from airflow_provider_mysqllock.errors import LockError, LockLostError
from airflow_provider_mysqllock.hooks import MySqlLockHook, claims_of, get_current_lock, internals

log = logging.getLogger(__name__)

_NEED_ONE_SUCCESS = ("one_success", "none_failed_min_one_success", "all_done_min_one_success")
_ADVICE = "Clear the tasks that are to run again, and the group takes the lock anew."


def run_hold(task: Any, context: Context) -> None:
    run = GroupRun(task.layout, context)
    layout = run.layout
    if not airflow.is_resuming(context):
        with suppress(ValueError):  # A bad name matters only if the lock is needed, and run_locked reports it.
            names = [name.text for name in parse_names(task.lock_name)]
            run.ti.xcom_push(ASKED, {"names": names, "conn_id": task.mysql_conn_id})
    had_lock = run.states(layout.gate_id).get(layout.gate_id) == "success"
    if had_lock and airflow.is_retry(context):
        raise AirflowFailException(
            f"Group {layout.group_id!r} may have lost its lock part of the way through, so this task does not try "
            f"again. {_ADVICE}"
        )
    if run.unfinished(layout.outside_ids):  # Not every task before the group has an edge to this one.
        log.info("Waiting for the tasks before group %r to end.", layout.group_id)
        reschedule(run.reschedules)
    if not _has_work(run):
        return _end_without_lock(run)
    if "skipped" in run.states(*layout.source_ids).values():
        raise AirflowSkipException("The task that gives the group its lock name or connection was skipped.")
    in_worker = _airflow.in_task_process()
    work = (lambda: _hold(run, had_lock)) if in_worker else (lambda: get_current_lock().names)
    lock = {"name": task.lock_name, "conn_id": task.mysql_conn_id, "options": layout.options}
    try:
        taken = run_locked(task, context, work, **lock, group=True, own_work=_own_work(run, task, had_lock))
    except LockLostError as error:
        raise AirflowFailException(f"{error} {_ADVICE}") from error
    if taken:
        _hold_in_thread(run, taken, task.mysql_conn_id)


def _own_work(run: GroupRun, task: Any, had_lock: bool) -> str | None:
    """Why no other run can stand in for the group, where the hold task's own place in the DAG does not show it."""
    outside = [run.context["dag"].get_task(task_id) for task_id in run.layout.outside_ids]
    before = [*outside, *(earlier for last in outside for earlier in last.get_flat_relatives(upstream=True))]
    past = (member.depends_on_past or member.wait_for_downstream for member in run.roster.members.values())
    reasons = {
        "a member depends on its past runs": any(past),
        "this group is inside another locked group": is_locked(task),
        "this run has already worked under a lock": any(map(is_locked, before)),
        "this group has had the lock, and gave it back for want of a slot": had_lock,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _end_without_lock(run: GroupRun) -> None:
    """End the hold task of a group that has nothing to run.

    It is skipped if no member has run. It is also skipped if one has yet to end, since the scheduler would start a
    hold task again that succeeded before its members had ended.
    """
    member_ids = run.roster.member_ids
    log.info("No task of group %r is left to run, so its lock is not taken.", run.layout.group_id)
    if run.unfinished(member_ids) or not run.count(member_ids, ("success", "failed")):
        raise AirflowSkipException("To run the group, clear its first tasks with Downstream.")


def _has_work(run: GroupRun) -> bool:
    """False if no member will run. The scheduler takes a while to pass a skip or a failure down a chain."""
    layout, tasks = run.layout, run.roster.members
    if not run.unfinished(tasks):
        return False
    if not layout.outside_ids:
        return True
    states = run.states(*tasks, *layout.outside_ids)
    no_success = {task_id for task_id, state in states.items() if state in ("skipped", *FAILED)}
    for task_id in TopologicalSorter({key: task.upstream_task_ids for key, task in tasks.items()}).static_order():
        if (member := tasks.get(task_id)) and not states.get(task_id) and (upstream := member.upstream_task_ids):
            rule = member.trigger_rule
            if (rule == "all_success" and upstream & no_success) or (
                rule in _NEED_ONE_SUCCESS and upstream <= no_success
            ):
                no_success.add(task_id)
    return not tasks.keys() <= no_success


@shielded
def _hold(run: GroupRun, had_lock: bool) -> None:
    """Keep the lock until the members have ended, or have stopped.

    It is shielded because, in a run that was marked failed, SIGTERM can come during the wait for them to stop.
    """
    lock, proof = get_current_lock(), new_proof()
    members = Members(internals(lock.hook).session(), claims_of(lock))
    try:
        with lock.hook.lock(proof.text):
            Watch(run, members, describe_hold(lock, proof), returning=had_lock).until_ended()
    finally:
        # The proof is gone, which tells the members to stop. Keep the names until they have, whatever their states
        # say, since plain GET_LOCK clients see no marker.
        deadline = time.monotonic() + lock.hook.lease
        with suppress(LockError, pymysql.Error):
            while members.any_at_work() and time.monotonic() < deadline:
                time.sleep(0.05)


def _hold_in_thread(run: GroupRun, names: list[str], conn_id: str) -> None:
    """``dag.test()`` runs one task at a time, so there the hold task has to end and leave the lock with a thread."""
    options = run.layout.options
    hook, proof = MySqlLockHook(conn_id, lease=options.lease), new_proof()
    taken: Future[dict[str, Any]] = Future()

    def keep() -> None:
        try:
            with hook, hook.lock(names, None, max_holders=options.max_holders) as lock, hook.lock(proof.text):
                taken.set_result(describe_hold(lock, proof))
                while airflow.states_in_database(run.ti.dag_id, run.ti.run_id, run.roster.member_ids) - set(FINISHED):
                    time.sleep(0.1)
        except Exception as error:
            if taken.done():
                log.error("%s", error)
            else:
                taken.set_exception(error)

    threading.Thread(target=keep, name=f"mysqllock-hold-{run.layout.group_id}", daemon=True).start()
    run.ti.xcom_push(HELD, taken.result())
