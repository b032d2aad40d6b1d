"""Read task instances and their records from Airflow's database: never in a task.

No query's cost grows with Airflow's history. Each finds task instances through an index, and only then their XComs.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from airflow.models import xcom
from airflow.models.connection import Connection
from airflow.models.dagrun import DagRun, DagRunNote
from airflow.models.taskinstance import TaskInstance
from airflow.sdk import conf
from airflow.utils.session import create_session
from pydantic import TypeAdapter
from sqlalchemy import and_, insert, inspect, or_, select, update
from sqlalchemy.orm import object_session

from airflow_provider_mysqllock._airflow.record import XCOM_KEY, Record
from airflow_provider_mysqllock._core.lock.names import LockName, parse_names
from airflow_provider_mysqllock._values.holder import TaskIdentity

RECENT_TASKS = 10_000
"""Skips are looked for among this many tasks, the last to have run."""
CLOCK_SLACK = 2
_LONGEST_SILENCE = 600  # Seconds between a running task's heartbeats. Airflow gives it up after 300.
_END_OF_TIME = 2**32

TI: Any = TaskInstance
_RECORDS = TypeAdapter(list[Record])


@dataclass(frozen=True)
class TaskRow:
    """A task instance with one of its records, or with none."""

    task: TaskIdentity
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


def one_task(key: Mapping[str, object]) -> list[TaskRow]:
    """By ``dag_id``, ``run_id``, ``task_id`` and ``map_index``."""
    return _rows(_tasks().where(*(getattr(TI, column) == value for column, value in key.items())))


def skips_of(dag_run: Any) -> list[TaskRow]:
    """In the scheduler's transaction, which a session of our own would commit."""
    if (session := object_session(dag_run)) is None:
        return []
    ran = TI.last_heartbeat_at.is_not(None)
    query = _tasks().where(TI.dag_id == dag_run.dag_id, TI.run_id == dag_run.run_id, TI.state == "skipped", ran)
    with _savepoint(session):
        rows = _parse_rows(session.execute(query))
    return [row for row in rows if row.record and row.record.state == "skipped"]


def edit_note(dag_run: Any, edit: Callable[[str], str]) -> None:
    """In the scheduler's transaction too. Raises, and does not wait, if someone else is editing the note."""
    session: Any = object_session(dag_run)
    # A request that marks a run may bring a note. The scheduler's changes are left for it to flush, and to retry.
    if inspect(dag_run).attrs.dag_run_note.history.has_changes() or DagRunNote in map(type, session.dirty):
        session.flush()
    ours = DagRunNote.dag_run_id == dag_run.id
    with _savepoint(session) as database:
        old = database.execute(select(DagRunNote.content).where(ours).with_for_update(nowait=True)).first()
        if old is None:  # One that is being added shows only by its foreign key's lock.
            database.execute(select(DagRun.id).where(DagRun.id == dag_run.id).with_for_update(nowait=True))
    # SQLite has no row locks, and refuses a write in a transaction that began with a read if it is busy.
    with _savepoint(session) as database:
        if old is None:
            database.execute(insert(DagRunNote).values(dag_run_id=dag_run.id, content=edit("")))
        else:
            unchanged = DagRunNote.content == old.content
            database.execute(update(DagRunNote).where(ours, unchanged).values(content=edit(old.content or "")))
    session.expire(dag_run, ["dag_run_note"])


def connection(conn_id: str) -> Any:
    """Outside a task, ``BaseHook.get_connection`` misses the connections in the metadata database."""
    return Connection.get_connection_from_secrets(conn_id, team_name=team_of(Connection, conn_id))


def team_of(model: Any, id_: str) -> str | None:
    """The team that owns a DAG or a connection."""
    return model.get_team_name(id_) if conf.getboolean("core", "multi_team", fallback=False) else None


@contextmanager
def _savepoint(session: Any) -> Iterator[Any]:
    """On Postgres any statement that fails outside one spoils the whole transaction."""
    database = session.connection()
    # Not the session's savepoint, which flushes, and whose release Airflow 3.2 takes for a forbidden commit.
    with database.begin_nested():
        yield database


def _recent_tasks() -> Any:
    # The only indexed time. A task that was skipped without running has none.
    beat = TI.last_heartbeat_at
    with create_session() as session:
        query = select(beat).where(beat.is_not(None)).order_by(beat.desc()).offset(RECENT_TASKS).limit(1)
        # Without this option Airflow 3.4 adds a condition that the index does not cover.
        oldest = session.scalar(query.execution_options(include_all_attempts=True))
    # MySQL would scan the whole table until it is many times the window.
    tasks = _tasks().with_hint(TI, "FORCE INDEX (ti_heartbeat)", "mysql")
    return tasks.where(beat > oldest if oldest else beat.is_not(None))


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
    return select(*identity, TI.hostname, TI.start_date, TI.end_date, _record())


def _rows(query: Any) -> list[TaskRow]:
    with create_session() as session:
        return _parse_rows(session.execute(query))


def _parse_rows(found: Any) -> list[TaskRow]:
    rows = []
    for *identity, host, start, end, value in found:
        task = TaskIdentity(*identity)
        started, ended = (date.timestamp() if date else None for date in (start, end))
        rows += [TaskRow(task, host, started, ended, *told) for told in _parse(value, task) or [(None, ())]]
    return rows


def _parse(value: object, task: TaskIdentity) -> Sequence[tuple[Record | None, tuple[LockName, ...]]]:
    """Anyone may edit an XCom, and an earlier try's may still be there."""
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
    times = (record.since, holder and holder.held_seconds, holder and holder.idle_seconds)
    tag_is_a_name = record.tag is None or bool(re.fullmatch("[!-~]{1,64}", record.tag))
    return tag_is_a_name and all(0 <= (seconds or 0) < _END_OF_TIME for seconds in times)


def _date(moment: float) -> datetime:
    return datetime.fromtimestamp(moment, UTC)
