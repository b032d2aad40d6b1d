"""What task groups need of Airflow beyond its public interface."""

from collections.abc import Callable, Collection
from typing import Any

from airflow.sdk import DAG, Context, TaskGroup
from airflow.sdk.definitions.taskgroup import MappedTaskGroup

from airflow_provider_mysqllock._airflow import current_context, in_task_process
from airflow_provider_mysqllock._airflow.reporting import resumed_at
from airflow_provider_mysqllock._airflow.version import AIRFLOW_VERSION


class _Preceded:
    """A DAG's method, with steps that run before it. The step that was added last runs first."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self.method = method
        self.steps: list[Callable[[], None]] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for step in reversed(self.steps):
            step()
        return self.method(*args, **kwargs)


def _precede(dag: DAG, name: str, step: Callable[[], None]) -> None:
    if not isinstance(method := getattr(dag, name), _Preceded):
        setattr(dag, name, method := _Preceded(method))
    method.steps.append(step)


def before_validation(dag: DAG, step: Callable[[], None]) -> None:
    """Run a step once the DAG's file is read: Airflow validates a DAG before it stores, tests or runs any of it."""
    _precede(dag, "validate", step)


def before_each_task(dag: DAG, step: Callable[[], None]) -> None:
    """Run a step in a task's process, after the cluster policies and before the task. An error in it fails the task.

    Airflow asks the DAG for its Jinja environment then. It does at other times too: see :func:`starting_task`.
    """
    _precede(dag, "get_template_env", step)


def starting_task(dag: DAG) -> Any:
    """The copy of a task of this DAG that Airflow is running, or ``None``."""
    context = current_context()
    return context["task"] if context and context["task"].dag is dag else None


def repeats(group: TaskGroup) -> bool:
    """Whether one run has several instances of the group's tasks: it is mapped, or a loop."""
    if AIRFLOW_VERSION >= (3, 4):
        from airflow.sdk.definitions._internal.loop import LoopTaskGroup

        return isinstance(group, MappedTaskGroup | LoopTaskGroup)
    return isinstance(group, MappedTaskGroup)


def is_branching(task: Any) -> bool:
    """Whether the task picks which of its downstream tasks to skip."""
    return bool(task.inherits_from_skipmixin)


def skips_all_downstream(task: Any) -> bool:
    """Whether the task is a short circuit that heeds no trigger rule."""
    if not is_branching(task):  # The import is slow, and most DAGs can do without it.
        return False
    from airflow.providers.standard.operators.python import ShortCircuitOperator

    return isinstance(task, ShortCircuitOperator) and bool(task.ignore_downstream_trigger_rules)


def decides_the_run(task: Any) -> bool:
    """Whether the scheduler takes the task for a leaf, whose failure fails the run."""

    def counts(other: Any) -> bool:
        return not other.is_teardown or bool(other.on_failure_fail_dagrun)

    return counts(task) and not any(map(counts, task.downstream_list))


def is_retry(context: Context) -> bool:
    """Whether this try follows a failure, and is not the task's first or its first since it was cleared."""
    ti: Any = context["ti"]
    return bool(ti.try_number > ti.max_tries - (ti.task.retries or 0) + 1)


def is_tested_alone(context: Context) -> bool:
    """Whether this is ``airflow tasks test``, in a run of its own, where no other task will start."""
    return context["ti"].run_id.startswith("__airflow_temporary_run_") and not in_task_process()


def is_resuming(context: Context) -> bool:
    return bool(resumed_at(context))


def states_in_database(dag_id: str, run_id: str, task_ids: Collection[str]) -> set[str | None]:
    """The states of these tasks' instances. It is for ``dag.test()``, whose API answers only the running task."""
    from airflow.models.dagrun import DagRun

    return {ti.state for ti in DagRun.fetch_task_instances(dag_id, run_id, list(task_ids))}
