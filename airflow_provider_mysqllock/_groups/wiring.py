"""Fit the hold task and the gate into a finished DAG, so that every other task triggers as it would without them."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import TaskGroup, TriggerRule, XComArg

from airflow_provider_mysqllock._airflow import groups as airflow

# Rules that one more successful upstream task leaves as they were.
_UNMOVED_BY_SUCCESS = ("all_success", "all_done", "none_failed", "none_skipped", "all_done_setup_success")
_STOPPED_BY_FAILURE = ("all_success", "none_failed", "none_failed_min_one_success")

_HELPER_ARGS: dict[str, Any] = {
    # In the members' pool the holder would take a slot that they need.
    "pool": "default_pool",
    "pool_slots": 1,
    "trigger_rule": TriggerRule.ALL_SUCCESS,
    "execution_timeout": None,
    "depends_on_past": False,
    "wait_for_downstream": False,
    "max_active_tis_per_dag": None,
    "multiple_outputs": False,
    "inlets": None,
    "outlets": None,
    "pre_execute": None,
    "post_execute": None,
    "on_execute_callback": None,
    "on_success_callback": None,
}
"""Overrides for the ``default_args`` that are meant for tasks which do work."""

GATE_RETRIES: dict[str, Any] = {"retries": 3, "retry_delay": timedelta(seconds=10), "on_retry_callback": None}
"""The gate only looks, so a mishap of its own is no reason to fail the group."""


def helper_arguments(group: TaskGroup, role: str) -> dict[str, Any]:
    task_id = role if group.prefix_group_id else f"{group.group_id}.{role}"
    return {"task_id": task_id, "dag": group.dag, "task_group": group, **_HELPER_ARGS}


def sources(lock: Mapping[str, Any]) -> set[str]:
    """The tasks whose results name the lock or its connection."""
    values = [list(value) if isinstance(value, set | frozenset) else value for value in lock.values()]
    return {task.task_id for task, _ in XComArg.iter_xcom_references(values)}


def outside_upstream(group: TaskGroup, members: list[Any], source_ids: set[str]) -> list[Any]:
    """The tasks outside the group that a member or the lock's name needs."""
    inside = {member.task_id for member in members}
    needed = source_ids | (set().union(*(member.upstream_task_ids for member in members)) - inside)
    tasks = [group.dag.get_task(task_id) for task_id in sorted(needed)]
    for task in tasks:
        if first := inside & {task.task_id, *task.get_flat_relative_ids(upstream=True)}:
            raise ValueError(
                f"Group {group.group_id!r} cannot take its lock before {task.task_id!r} is done, but that needs "
                f"{min(first)!r}, which runs under the lock. Move one of the two into or out of the group."
            )
    return tasks


def connect(group: TaskGroup, members: list[Any], outside: list[Any], hold: Any, gate: Any) -> None:
    """Put the hold task and the gate after the outside tasks, and the first members after the gate.

    Neither helper comes after a member, and nothing comes after the hold task. So the members decide the run's
    state as before, and a failed hold fails it.
    """
    inside = {member.task_id for member in members}
    outside_ids = {task.task_id for task in outside}
    roots = [member for member in members if not member.upstream_task_ids & inside]
    after_all = {root.task_id for root in roots if outside_ids <= root.get_flat_relative_ids(upstream=True)}
    branches = any(
        airflow.is_branching(ancestor)
        for task in outside
        for ancestor in (task, *task.get_flat_relatives(upstream=True))
    )

    if len(after_all) == len(roots) and all(member.trigger_rule in _STOPPED_BY_FAILURE for member in members):
        # The helpers share the members' fate, so that clearing the failed tasks brings them back too.
        rule = TriggerRule.NONE_FAILED
    else:
        rule = TriggerRule.ALL_DONE
    for helper in (hold, gate):
        if outside:
            helper.trigger_rule = rule
    for number, task in enumerate(outside, 1):
        before = task
        # A branch skips each direct downstream task that it did not pick, and a setup allows them only one rule.
        if task.is_setup or airflow.is_branching(task):
            before = EmptyOperator(**helper_arguments(group, f"lock_after_{number}"))
            before.set_upstream(task)
        before.set_downstream([hold, gate])

    # A member that is left out waits for the lock by itself. A branch follows all that comes after its pick, so
    # near one the gate must not give a member new ancestors.
    for root in roots:
        if root.trigger_rule in _UNMOVED_BY_SUCCESS and (root.task_id in after_all or not branches):
            gate.set_downstream(root)
