"""The DAG runs that members trigger. One that needs the group's lock while the group waits for it would never end."""

import itertools
from collections.abc import Iterator
from typing import Any

from airflow_provider_mysqllock._groups.layout import GroupRun

_DAG_ID = "mysqllock_triggers"
"""A member's XCom with the rendered id of the DAG that it triggers."""
_RUN_ID = "trigger_run_id"
"""The XCom in which Airflow puts the id of the triggered run."""


def note_dag(run: GroupRun, task: Any) -> None:
    """In a member. A run that nothing in the group can wait for is left out: it may simply wait for the lock."""
    if _is_a(task, "TriggerDagRunOperator") and (
        task.wait_for_completion or any(_is_a(other, "BaseSensorOperator") for other in run.roster.members.values())
    ):
        run.ti.xcom_push(_DAG_ID, task.trigger_dag_id)


def triggered_runs(run: GroupRun) -> Iterator[tuple[str, str]]:
    """In the hold task: the DAG id and run id of each run that a member has triggered."""
    for task_id, task in run.roster.members.items():
        if _is_a(task, "TriggerDagRunOperator") and (dag_ids := _pull(run, task_id, _DAG_ID)):
            yield from itertools.product(dag_ids, _pull(run, task_id, _RUN_ID))


def _pull(run: GroupRun, task_id: str, key: str) -> set[str]:
    """The values of all the instances of a task, which may be mapped."""
    return set(filter(None, run.ti.xcom_pull(task_ids=[task_id], key=key)))


def _is_a(task: Any, class_name: str) -> bool:
    """By name, since importing these classes would slow down the start of every member."""
    return any(base.__name__ == class_name for base in task.operator_class.__mro__)
