"""Take part in the scheduler's decisions about a DAG run. Only a scheduler imports this.

Airflow tells no listener that a task of a running DAG run was cleared, and lets no task clear another. So this wraps
``DagRun.update_state``, which the scheduler calls for each running DAG run, in its transaction and with the run's row
locked. Nothing here commits.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache, wraps
from typing import Any

from airflow.jobs.job import Job
from airflow.models import xcom
from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from airflow.models.pool import Pool
from airflow.models.taskinstance import TaskInstance, clear_task_instances
from airflow.sdk import conf
from airflow.utils.types import DagRunTriggeredByType
from sqlalchemy import func, or_, select

from airflow_provider_mysqllock._airflow.run import SHORTEST_RESCHEDULE, takes_a_lock

TI: Any = TaskInstance


@dataclass(frozen=True)
class Usage:
    """How a set of slots is used."""

    slots: float
    holds: int
    """The hold tasks that have a slot or are about to get one."""
    others: int
    """The other tasks that have a slot."""
    newest_hold_age: float
    """Seconds since the last of those hold tasks was scheduled."""


class ScheduledRun:
    """A DAG run during one pass of the scheduler. Its tasks are the serialized ones."""

    def __init__(self, dag_run: Any, session: Any) -> None:
        self._run, self._session = dag_run, session
        self.dag = dag_run.get_dag()

    def instances(self, task_ids: Collection[str], states: Collection[str | None] | None = None) -> list[Any]:
        query = select(TI).where(TI.dag_id == self._run.dag_id, TI.run_id == self._run.run_id, TI.task_id.in_(task_ids))
        if states is not None:
            in_states = TI.state.in_([state for state in states if state])
            query = query.where(or_(in_states, TI.state.is_(None)) if None in states else in_states)
        return list(self._session.scalars(query))

    def was_cleared_after(self, ti: Any, earlier: Any) -> bool:
        """Whether a task instance was cleared after another last changed. A clear stamps both it and its run."""
        return bool(
            self._run.clear_number
            and ti.state in (None, "restarting")
            and min(self._run.queued_at, ti.updated_at) >= earlier.updated_at
        )

    def clear(self, instances: list[Any]) -> None:
        clear_task_instances(instances, self._session, dag_run_state=False)

    def set_state(self, ti: Any, state: str) -> None:
        ti.set_state(state, session=self._session)

    def xcom(self, task_id: str, key: str) -> Any:
        """The value as the database has it. With a custom XCom backend that may be a reference."""
        query = xcom.XComModel.get_many(run_id=self._run.run_id, dag_ids=self._run.dag_id, task_ids=task_id, key=key)
        return self._session.scalar(query.with_only_columns(query.selected_columns.value))

    def set_xcom(self, task_id: str, key: str, value: Any) -> None:
        run = {"dag_id": self._run.dag_id, "run_id": self._run.run_id}
        xcom.XComModel.set(key, value, task_id=task_id, serialize=False, session=self._session, **run)

    def own_usage(self, hold_type: str) -> Usage:
        """Of this run's ``max_active_tasks``."""
        ours = (TI.dag_id == self._run.dag_id, TI.run_id == self._run.run_id)
        return self._usage(self.dag.max_active_tasks, hold_type, *ours)

    def shared_usage(self, hold_type: str) -> Usage:
        """Of the deployment's slots. An executor may have fewer than Airflow knows of, as Celery's workers often do."""
        silence = timedelta(seconds=conf.getint("scheduler", "scheduler_health_check_threshold"))
        alive = (Job.job_type == "SchedulerJob", Job.state == "running", Job.latest_heartbeat > _now() - silence)
        schedulers = self._session.scalar(select(func.count()).select_from(Job).where(*alive)) or 1
        pool = self._session.scalar(select(Pool.slots).where(Pool.pool == Pool.DEFAULT_POOL_NAME))
        slots = schedulers * conf.getint("core", "parallelism")
        return self._usage(slots if pool < 0 else min(slots, pool), hold_type)

    def _usage(self, slots: float, hold_type: str, *conditions: Any) -> Usage:
        is_hold = TI.operator == hold_type
        # A scheduled task of a paused DAG stays scheduled, and takes no slot.
        paused = select(DagModel.dag_id).where(DagModel.is_paused)
        active = or_(
            TI.state.in_(["queued", "running"]), is_hold & (TI.state == "scheduled") & TI.dag_id.not_in(paused)
        )
        query = select(TI.operator, func.count(), func.max(TI.scheduled_dttm)).where(active, *conditions)
        rows = {operator: rest for operator, *rest in self._session.execute(query.group_by(TI.operator))}
        holds, newest = rows.pop(hold_type, (0, None))
        age = (_now() - newest).total_seconds() if newest else float("inf")
        return Usage(slots, holds, sum(count for count, _ in rows.values()), age)


Steer = Callable[[ScheduledRun, Callable[[], list[Any]]], list[Any]]
"""Gets a run and a function that gives its task instances that are ready. Returns those to schedule."""


@cache
def steer_runs(steer: Steer) -> None:
    """From now on, have this process ask ``steer`` what to schedule."""
    update_state: Any = DagRun.update_state

    @wraps(update_state)
    def steered(dag_run: Any, *, session: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        callback = None

        def find_ready() -> list[Any]:
            nonlocal callback
            ready, callback = update_state(dag_run, session=session, **kwargs)
            return [ti for ti in ready if not _may_still_be_exiting(ti)]

        # dag.test() schedules its own run, in which a hold task ends before the members start.
        if dag_run.triggered_by == DagRunTriggeredByType.TEST and not dag_run.clear_number:
            return find_ready(), callback
        return steer(ScheduledRun(dag_run, session), find_ready), callback

    DagRun.update_state = steered  # type: ignore[method-assign,assignment]


def _may_still_be_exiting(ti: Any) -> bool:
    """Whether a waiter's reschedule has only just been stored. A slow API server can use up the pause it asked for."""
    return (
        ti.state == "up_for_reschedule"
        and takes_a_lock(ti.task)
        and _now() - ti.updated_at < timedelta(seconds=SHORTEST_RESCHEDULE)
    )


def _now() -> datetime:
    return datetime.now(UTC)
