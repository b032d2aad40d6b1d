"""Read task instances and their records from Airflow's database. A task never does this.

No query's cost grows with Airflow's history. Each finds task instances through an index, and only then their XComs.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from airflow.models import xcom
from airflow.models.dag import DagModel
from airflow.models.taskinstance import TaskInstance
from airflow.utils.session import create_session
from pydantic import TypeAdapter
from sqlalchemy import and_, null, or_, select

from airflow_provider_mysqllock._airflow import selfcheck
from airflow_provider_mysqllock._airflow.record import XCOM_KEY, Record
from airflow_provider_mysqllock._airflow.version import AIRFLOW_VERSION
from airflow_provider_mysqllock._core.lock.names import LockName, parse_names
from airflow_provider_mysqllock._values.holder import TaskIdentity

RECENT_TASKS = 10_000
"""Skips and history are looked for among this many tasks, the last to have run."""
MAX_HISTORY = 4000
"""How many of those are read for the timeline."""
MAX_FOCUSED = 1000
CLOCK_SLACK = 2
_LONGEST_SILENCE = 600  # Seconds between a running task's heartbeats. Airflow gives it up after 300.
END_OF_TIME = 2**32

selfcheck.require("database")

TI: Any = TaskInstance
XCOM: Any = vars(xcom)["XComModelV2" if AIRFLOW_VERSION >= (3, 4) else "XComModel"]
_RECORDS = TypeAdapter(list[Record])


@dataclass(frozen=True)
class TaskRow:
    """A task instance with one of its records, or with none."""

    task: TaskIdentity
    state: str | None
    paused: bool
    """Whether its DAG is paused. It is read only for live tasks."""
    host: str | None
    started: float | None
    ended: float | None
    record: Record | None
    names: tuple[LockName, ...]
    """The record's names."""

    def ran_at(self, moment: float) -> bool:
        return (self.started or 0) - CLOCK_SLACK <= moment <= (self.ended or moment) + CLOCK_SLACK


def live_tasks() -> list[TaskRow]:
    """Tasks that run, and those that have left a record and are to go on later."""
    away = and_(TI.state.in_(["deferred", "up_for_reschedule", "scheduled", "queued"]), _record().is_not(None))
    paused = select(DagModel.is_paused).where(DagModel.dag_id == TI.dag_id).scalar_subquery()
    return _rows(tasks(paused).where(or_(TI.state == "running", away)))


def latest_skips(limit: int) -> list[TaskRow]:
    said_skipped = _record()[(0, "state")].as_string() == "skipped"
    query = _recent_tasks().where(TI.state == "skipped", said_skipped)
    return _rows(query.order_by(TI.last_heartbeat_at.desc()).limit(limit))


def ended_tasks(running_at: Collection[float]) -> list[TaskRow]:
    """Recent tasks that have ended, and were running at one of these moments."""
    if not running_at:
        return []
    spans = (
        and_(TI.start_date <= _date(moment + CLOCK_SLACK), TI.end_date >= _date(moment - CLOCK_SLACK))
        for moment in running_at
    )
    alive = TI.last_heartbeat_at >= _date(min(running_at) - _LONGEST_SILENCE)
    # From Airflow 3.4 a try that was retried or cleared is still there.
    return _rows(_recent_tasks().where(alive, or_(*spans)).execution_options(include_all_attempts=True))


def tasks_between(since: float, until: float) -> tuple[list[TaskRow], float]:
    """The tasks that ran in this span and have stopped, and the time back to which that list is complete."""
    beat = TI.last_heartbeat_at
    oldest = _edge(beat <= _date(until), beat.desc())
    newest = _edge(beat > _date(until), beat.asc())
    query = _by_heartbeat().where(
        beat > max(_date(since - _LONGEST_SILENCE), oldest or _date(0)),
        beat <= (newest or _date(END_OF_TIME)),
        TI.start_date <= _date(until),
        TI.state.is_distinct_from("running"),
        _record().is_not(None),
    )
    query = query.add_columns(beat).order_by(beat.desc()).limit(MAX_HISTORY)
    with create_session() as session:
        found = session.execute(query.execution_options(include_all_attempts=True)).all()
    if len(found) == MAX_HISTORY:
        oldest = found[-1][-1]
    rows = [row for row in parse_rows(columns[:-1] for columns in found) if row.record]
    return rows, max(since, oldest.timestamp() if oldest else since)


def tasks_of(key: Mapping[str, object]) -> list[TaskRow]:
    """The latest tasks with a record, by ``dag_id`` and any of ``run_id``, ``task_id`` and ``map_index``."""
    query = (tasks() if "run_id" in key else _recent_tasks()).filter_by(**key).where(_record().is_not(None))
    return [row for row in _rows(query.order_by(TI.last_heartbeat_at.desc()).limit(MAX_FOCUSED)) if row.record]


def tasks(paused: Any = None) -> Any:
    """A query whose rows :func:`parse_rows` reads."""
    identity = (TI.dag_id, TI.task_id, TI.run_id, TI.map_index, TI.try_number)
    details = (TI.state, null() if paused is None else paused, TI.hostname, TI.start_date, TI.end_date)
    return select(*identity, *details, _record()).select_from(TI)


def xcom_value(key: str) -> Any:
    """One XCom of each task. It is a subquery, since a planner might start a join from every XCom there is."""
    if AIRFLOW_VERSION >= (3, 4):
        same_task = [XCOM.task_instance_id == TI.id]
    else:
        same_task = [getattr(XCOM, part) == getattr(TI, part) for part in ("dag_id", "task_id", "run_id", "map_index")]
    return select(XCOM.value).where(*same_task, XCOM.key == key).correlate(TI).scalar_subquery()


def _record() -> Any:
    return xcom_value(XCOM_KEY)


def _recent_tasks() -> Any:
    beat = TI.last_heartbeat_at
    oldest = _edge(beat.is_not(None), beat.desc())
    return _by_heartbeat().where(beat > oldest if oldest else beat.is_not(None))


def _by_heartbeat() -> Any:
    """The heartbeat is a task's only indexed time. A task that was skipped without running has none."""
    # Without the hint, MySQL scans the whole table until that is many times as long as the part that is read.
    return tasks().with_hint(TI, "FORCE INDEX (ti_heartbeat)", "mysql")


def _edge(condition: Any, order: Any) -> datetime | None:
    """The heartbeat that comes after ``RECENT_TASKS`` others, if there are that many."""
    query = select(TI.last_heartbeat_at).where(condition).order_by(order).offset(RECENT_TASKS).limit(1)
    with create_session() as session:
        # Without this option Airflow 3.4 adds a condition that the index does not cover.
        edge: datetime | None = session.scalar(query.execution_options(include_all_attempts=True))
    return edge


def _rows(query: Any) -> list[TaskRow]:
    with create_session() as session:
        return parse_rows(session.execute(query))


def parse_rows(found: Any) -> list[TaskRow]:
    rows = []
    for *identity, state, paused, host, start, end, value in found:
        task = TaskIdentity(*identity)
        details = (state, bool(paused), host, start and start.timestamp(), end and end.timestamp())
        rows += [TaskRow(task, *details, *told) for told in _parse(value, task) or [(None, ())]]
    return rows


def _parse(value: object, task: TaskIdentity) -> Sequence[tuple[Record | None, tuple[LockName, ...]]]:
    """The records of this try that make sense. Anyone may edit an XCom, and an earlier try's may still be there."""
    with suppress(ValueError):
        return [
            (record, parse_names(record.names))
            for record in _RECORDS.validate_python(value or [])
            if record.try_number == task.try_number and _is_sound(record)
        ]
    return []


def _is_sound(record: Record) -> bool:
    """Whether its times can be reckoned with, and the server will take its tag for a name."""
    holder = record.holder
    times = (record.since, record.asked, record.until, holder and holder.held_seconds, holder and holder.idle_seconds)
    tag_is_a_name = record.tag is None or bool(re.fullmatch("[!-~]{1,64}", record.tag))
    return tag_is_a_name and all(0 <= (seconds or 0) < END_OF_TIME for seconds in times)


def _date(moment: float) -> datetime:
    return datetime.fromtimestamp(max(0, moment), UTC)
