"""What task groups need of Airflow beyond its public interface."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from pkgutil import resolve_name
from typing import Any

from airflow.sdk import DAG, Context, TaskGroup

from airflow_provider_mysqllock._airflow import in_task_process
from airflow_provider_mysqllock._airflow.reporting import resumed_at

TRIGGER_TIMED_OUT = "Trigger timeout"
"""The error with which Airflow resumes a task whose trigger took too long."""


def before_validation(dag: DAG, step: Callable[[], None]) -> None:
    """Run a step once the DAG is complete: Airflow validates a DAG before it stores, tests or runs any of it.

    The step that was added last runs first.
    """
    dag.validate = partial(_in_turn, step, dag.validate)  # type: ignore[method-assign]


def _in_turn(first: Callable[[], None], second: Callable[[], None]) -> None:
    first()
    second()


def repeats(group: TaskGroup) -> bool:
    """Whether one run has several instances of the group's tasks: it is mapped, or a loop."""
    return hasattr(group, "iter_mapped_dependencies") or hasattr(group, "max_iterations")


def is_branching(task: Any) -> bool:
    """Whether the task picks which of its downstream tasks to skip."""
    return bool(task.inherits_from_skipmixin)


def skips_all_downstream(task: Any) -> bool:
    """Whether the task is a short circuit that heeds no trigger rule."""
    return getattr(task, "ignore_downstream_trigger_rules", False) is True


def decides_the_run(task: Any) -> bool:
    """Whether the scheduler takes the task for a leaf, whose failure fails the run."""

    def counts(other: Any) -> bool:
        return not other.is_teardown or bool(other.on_failure_fail_dagrun)

    return counts(task) and not any(map(counts, task.downstream_list))


def start_on_worker(task: Any) -> None:
    """A task that starts in the triggerer would begin its work before any guard had run."""
    if (shared := getattr(task, "partial_kwargs", {})).get("start_from_trigger"):
        shared["start_from_trigger"] = False
    if task.start_from_trigger:
        object.__setattr__(task, "start_from_trigger", False)


def defer_to_start_trigger(task: Any) -> None:
    """Defer as the scheduler would have, had the task started in the triggerer. Returns if it has no such start."""
    if start := task.start_trigger_args:
        arguments = start.trigger_kwargs or {}
        rendered = {key: getattr(task, key) for key in task.template_fields if key in arguments}
        trigger = resolve_name(start.trigger_cls)(**arguments | rendered)
        task.defer(trigger=trigger, method_name=start.next_method, kwargs=start.next_kwargs, timeout=start.timeout)


async def first_event(trigger: Any, context: Context) -> Any:
    """Run a trigger as the triggerer would."""
    trigger.task_instance = context["ti"]
    try:
        return await anext(trigger.run())
    finally:
        await trigger.cleanup()


def times_cleared(context: Context) -> int:
    return getattr(context["dag_run"], "clear_number", None) or 0


def was_cleared(context: Context) -> bool:
    """Whether this task was ever cleared after it had run. Clearing gives it a new allowance of tries."""
    ti: Any = context["ti"]
    return bool(ti.max_tries > (ti.task.retries or 0))


def is_retry(context: Context) -> bool:
    """Whether this try follows a failure, and is not the task's first or its first since it was cleared."""
    ti: Any = context["ti"]
    return bool(ti.try_number > ti.max_tries - (ti.task.retries or 0) + 1)


def is_tested_alone(context: Context) -> bool:
    """Whether this is ``airflow tasks test``, in a run of its own, where no other task will start."""
    return context["ti"].run_id.startswith("__airflow_temporary_run_") and not in_task_process()


def is_resuming(context: Context) -> bool:
    return bool(resumed_at(context))


def is_paused(dag_id: str) -> bool:
    return bool(_api().get_dag(dag_id).is_paused)


def task_states(dag_id: str, run_id: str, task_ids: Sequence[str]) -> dict[str, str | None]:
    """By task id. A mapped task that has expanded has no entry under its own id."""
    states = _api().get_task_states(dag_id, task_ids=list(task_ids), run_ids=[run_id])
    return dict(states.get(run_id, {}))


def count_tasks(dag_id: str, run_id: str, task_ids: Sequence[str], states: Collection[str | None]) -> int:
    wanted = [state or "null" for state in states]
    return int(_api().get_ti_count(dag_id, task_ids=list(task_ids), run_ids=[run_id], states=wanted))


def count_tasks_in_database(dag_id: str, run_id: str, task_ids: Sequence[str], states: Collection[str | None]) -> int:
    """For ``dag.test()``, whose API answers only the task that is running."""
    from airflow.models.dagrun import DagRun

    return sum(ti.state in states for ti in DagRun.fetch_task_instances(dag_id, run_id, list(task_ids)))


def read_xcom(dag_id: str, run_id: str, task_id: str, key: str) -> Any:
    """Works in the triggerer too, which has no task instance to pull with."""
    from airflow.sdk.execution_time.xcom import XCom

    return XCom.get_one(key=key, dag_id=dag_id, task_id=task_id, run_id=run_id, map_index=-1)


def _api() -> Any:
    from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

    return RuntimeTaskInstance
