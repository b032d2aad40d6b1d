"""Fit the hold task and the gate into a finished DAG, so that every other task triggers as it would without them."""

from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import timedelta
from typing import Any

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import TaskGroup, TriggerRule, XComArg

from airflow_provider_mysqllock._airflow import groups as airflow

Tasks = dict[str, Any]
"""By task id."""

# Rules that one more successful upstream task leaves as they were.
_UNMOVED_BY_SUCCESS = ("all_success", "all_done", "none_failed", "none_skipped", "all_done_setup_success")
_STOPPED_BY_FAILURE = ("all_success", "none_failed", "none_failed_min_one_success")

_HELPER_ARGS: dict[str, Any] = {
    "trigger_rule": TriggerRule.ALL_SUCCESS,
    "depends_on_past": False,
    "wait_for_downstream": False,
    "multiple_outputs": False,
    "inlets": None,
    "outlets": None,
    "pre_execute": None,
    "post_execute": None,
    "on_execute_callback": None,
    "on_success_callback": None,
    "default_args": {"retry_policy": None},  # Airflow 3.2 has no such argument.
}
"""Overrides for the ``default_args`` that are meant for tasks which do work."""

GATE_RETRIES: dict[str, Any] = {"retries": 3, "retry_delay": timedelta(seconds=10), "on_retry_callback": None}
"""The gate does no work, so an error of its own is no reason to fail the group."""


def helper_arguments(group: TaskGroup, role: str) -> dict[str, Any]:
    task_id = role if group.prefix_group_id else f"{group.group_id}.{role}"
    return {"task_id": task_id, "dag": group.dag, "task_group": group, **_HELPER_ARGS}


def sources(lock: Mapping[str, Any]) -> set[str]:
    """The tasks whose results name the lock or its connection."""
    return {task.task_id for task, _ in XComArg.iter_xcom_references(list(lock.values()))}


def outside_upstream(group: TaskGroup, members: Tasks, source_ids: set[str]) -> Tasks:
    """The tasks outside the group that a member or the lock's name needs."""
    needed = source_ids | (set().union(*(member.upstream_task_ids for member in members.values())) - members.keys())
    outside = {task_id: group.dag.get_task(task_id) for task_id in sorted(needed)}
    if first := members.keys() & _ancestry(outside.values()).keys():
        between = next(key for key, task in outside.items() if min(first) in _ancestry([task]))
        raise ValueError(
            f"Group {group.group_id!r} cannot take its lock before {between!r} is done, but that needs "
            f"{min(first)!r}, which runs under the lock. Move one of the two into or out of the group."
        )
    return outside


def connect(group: TaskGroup, members: Tasks, outside: Tasks, hold: Any, gate: Any) -> None:
    """Put the hold task and the gate after the outside tasks, and the first members after the gate.

    Neither helper comes after a member, and nothing comes after the hold task. So the members decide the run's
    state as before, and a failed hold fails it.
    """
    roots = [member for member in members.values() if members.keys().isdisjoint(member.upstream_task_ids)]
    before = _ancestry(outside.values()).values()
    # The scheduler holds back the members that get no edge from the gate. A branch spares every task that comes after
    # the one it picks, so after a branch the gate must not give a member new ancestors.
    gated = [root for root in roots if root.trigger_rule in _UNMOVED_BY_SUCCESS]
    if any(map(airflow.is_branching, before)):
        gated = [root for root in gated if outside.keys() <= _ancestry([root]).keys()]
    if outside:
        # An outside failure may fail the helpers only if it fails every member and the run in any case.
        shared_fate = _any_failure_stops_all(outside, members, roots) and _fail_the_run(members)
        hold.trigger_rule = gate.trigger_rule = TriggerRule.NONE_FAILED if shared_fate else TriggerRule.ALL_DONE
        _follow_outside(group, outside, _partly_short_circuited(before, members), [hold, gate])
    _follow_past(group, members, [hold, gate])
    gate.set_downstream(gated)


def _follow_outside(group: TaskGroup, outside: Tasks, without_edge: Collection[str], helpers: list[Any]) -> None:
    """Put the helpers after the outside tasks.

    :param without_edge: tasks that get no edge. The hold task looks for itself whether they have ended.
    """
    for number, task in enumerate(outside.values(), 1):
        # The failure of a leaf fails the run. With a helper after it, the task would no longer be a leaf.
        if task.task_id in without_edge or airflow.decides_the_run(task):
            continue
        last = task
        # A branch skips each direct downstream task that it did not pick, and a setup allows them only one rule.
        if task.is_setup or airflow.is_branching(task):
            last = EmptyOperator(**helper_arguments(group, f"lock_after_{number}"))
            last.set_upstream(task)
        last.set_downstream(helpers)


def _follow_past(group: TaskGroup, members: Tasks, helpers: list[Any]) -> None:
    """Keep a run from holding the lock while it waits for an earlier run that needs it."""
    if waiting := [member for member in members.values() if member.depends_on_past]:
        # This empty task runs once the tasks directly after it have succeeded, or were skipped, in the run before.
        arguments = helper_arguments(group, "lock_after_past")
        arguments.update(wait_for_downstream=True, ignore_first_depends_on_past=True)
        past = EmptyOperator(**arguments)
        past.set_downstream([*helpers, *(member for member in waiting if member.trigger_rule in _UNMOVED_BY_SUCCESS)])


def _partly_short_circuited(before: Iterable[Any], members: Tasks) -> set[str]:
    """The short circuits that come before only some members, and the tasks after them.

    With an edge from one of these, the helpers would be skipped although other members have to run.
    """
    reaches = (
        {task.task_id, *task.get_flat_relative_ids(upstream=False)}
        for task in before
        if airflow.skips_all_downstream(task)
    )
    return set().union(*(reach for reach in reaches if not members.keys() <= reach))


def _any_failure_stops_all(outside: Tasks, members: Tasks, roots: list[Any]) -> bool:
    return all(map(_stops_on_failure, members.values())) and all(
        outside.keys() <= _walk([root], lambda task: task.upstream_list if _stops_on_failure(task) else ()).keys()
        for root in roots
    )


def _fail_the_run(members: Tasks) -> bool:
    """Whether the run fails if every member does, as opposed to a later task handling that."""
    stopped = _walk(members.values(), lambda task: filter(_stops_on_failure, task.downstream_list))
    return any(map(airflow.decides_the_run, stopped.values()))


def _stops_on_failure(task: Any) -> bool:
    return task.trigger_rule in _STOPPED_BY_FAILURE


def _ancestry(tasks: Iterable[Any]) -> Tasks:
    return _walk(tasks, lambda task: task.upstream_list)


def _walk(tasks: Iterable[Any], neighbours: Callable[[Any], Iterable[Any]]) -> Tasks:
    """These tasks, and all that can be reached from them."""
    found: Tasks = {}
    stack = list(tasks)
    while stack:
        if (task := stack.pop()).task_id not in found:
            found[task.task_id] = task
            stack.extend(neighbours(task))
    return found
