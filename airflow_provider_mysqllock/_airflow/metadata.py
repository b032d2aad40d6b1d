"""Read task instances and their records from Airflow's database: in the API server and the CLI, never in a task.

No query's cost grows with Airflow's history. Each finds task instances through an index, and only then their XComs.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from airflow.models import xcom
from airflow.models.connection import Connection
from airflow.models.taskinstance import TaskInstance
from airflow.utils.session import create_session
from pydantic import TypeAdapter
from sqlalchemy import and_, or_, select

from airflow_provider_mysqllock._core.inspection import TaskIdentity
from airflow_provider_mysqllock._core.names import LockName, parse_names
from airflow_provider_mysqllock._core.record import XCOM_KEY, Record

RECENT_TASKS = 10_000
"""Skips are looked for among this many tasks, the last to have run."""
CLOCK_SLACK = 2

TI: Any = TaskInstance
_RECORD = TypeAdapter(Record)


@dataclass(frozen=True)
class TaskRow:
    task: TaskIdentity
    state: str | None
    host: str | None
    started: float | None
    ended: float | None
    record: Record | None
    names: tuple[LockName, ...]
    """The record's."""

    def ran_at(self, moment: float) -> bool:
        return (self.started or 0) - CLOCK_SLACK <= moment <= (self.ended or moment) + CLOCK_SLACK


def live_tasks() -> list[TaskRow]:
    """Tasks that run, are deferred, or are on their way back from the triggerer."""
    resuming = and_(TI.state.in_(["scheduled", "queued"]), TI.next_method.is_not(None))
    return _rows(_tasks().where(or_(TI.state.in_(["running", "deferred"]), resuming)))


def latest_skips(limit: int) -> list[TaskRow]:
    said_skipped = _record()["state"].as_string() == "skipped"
    query = _tasks().where(_is_recent(), TI.state == "skipped", said_skipped)
    return _rows(query.order_by(TI.last_heartbeat_at.desc()).limit(limit))


def ended_tasks(running_at: Collection[float]) -> list[TaskRow]:
    """Recent tasks that have ended, and were running at one of these moments."""
    if not running_at:
        return []
    spans = (
        and_(TI.start_date <= _date(moment + CLOCK_SLACK), TI.end_date >= _date(moment - CLOCK_SLACK))
        for moment in running_at
    )
    return _rows(_tasks().where(_is_recent(), or_(*spans)))


def one_task(key: Mapping[str, object]) -> TaskRow | None:
    """By ``dag_id``, ``run_id``, ``task_id`` and ``map_index``."""
    return next(iter(_rows(_tasks().where(*(getattr(TI, column) == value for column, value in key.items())))), None)


def connection(conn_id: str) -> Any:
    """Outside a task, ``BaseHook.get_connection`` misses the connections in the metadata database."""
    return Connection.get_connection_from_secrets(conn_id)


def _is_recent() -> Any:
    # The only indexed time. A task that was skipped without running has none.
    beat = TI.last_heartbeat_at
    with create_session() as session:
        query = select(beat).where(beat.is_not(None)).order_by(beat.desc()).offset(RECENT_TASKS).limit(1)
        # Without this option Airflow 3.4 adds a condition that the index does not cover.
        oldest = session.scalar(query.execution_options(include_all_attempts=True))
    return beat > oldest if oldest else beat.is_not(None)


def _record() -> Any:
    """A subquery, not a join, which a planner might start from every record that there has ever been."""
    if table := getattr(xcom, "XComModelV2", None):  # From Airflow 3.4.
        same_task = [table.task_instance_id == TI.id]
    else:
        table = xcom.XComModel
        same_task = [getattr(table, key) == getattr(TI, key) for key in ("dag_id", "task_id", "run_id", "map_index")]
    return select(table.value).where(*same_task, table.key == XCOM_KEY).correlate(TI).scalar_subquery()


def _tasks() -> Any:
    identity = (TI.dag_id, TI.task_id, TI.run_id, TI.map_index, TI.try_number)
    return select(*identity, TI.state, TI.hostname, TI.start_date, TI.end_date, _record())


def _rows(query: Any) -> list[TaskRow]:
    with create_session() as session:
        found = session.execute(query).all()
    rows = []
    for *identity, state, host, start, end, value in found:
        task = TaskIdentity(*identity)
        times = (date.timestamp() if date else None for date in (start, end))
        rows.append(TaskRow(task, state, host, next(times), next(times), *_parse(value, task)))
    return rows


def _parse(value: object, task: TaskIdentity) -> tuple[Record | None, tuple[LockName, ...]]:
    """Anyone may edit an XCom, and an earlier try's may still be there."""
    with suppress(ValueError, OverflowError, OSError):
        if value and (record := _RECORD.validate_python(value)).try_number == task.try_number:
            _date(record.since)
            return record, parse_names(record.names)
    return None, ()


def _date(moment: float) -> datetime:
    return datetime.fromtimestamp(moment, UTC)
