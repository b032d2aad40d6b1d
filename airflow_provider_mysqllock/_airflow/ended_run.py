"""Read and annotate a run as it ends, inside the scheduler's transaction. A session of our own would commit that."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from airflow.models.dagrun import DagRun, DagRunNote
from sqlalchemy import and_, insert, inspect, select, update
from sqlalchemy.orm import object_session

from airflow_provider_mysqllock._airflow.metadata import TI, XCOM, TaskRow, parse_rows, tasks, xcom_value
from airflow_provider_mysqllock._airflow.version import AIRFLOW_VERSION


def skips(dag_run: Any) -> list[TaskRow]:
    """The run's tasks that skipped over a lock."""
    if (session := object_session(dag_run)) is None:
        return []
    with _savepoint(session):
        rows = parse_rows(
            session.execute(tasks().where(_in(dag_run), TI.state == "skipped", TI.last_heartbeat_at.is_not(None)))
        )
    return [row for row in rows if row.record and row.record.state == "skipped"]


def store_link(dag_run: Any, link: Any, task_ids: Collection[str]) -> None:
    """Store a link for those of the tasks that never started. Airflow stores it only when a task ends."""
    session: Any = object_session(dag_run)
    query = select(TI.id, TI.dag_id, TI.run_id, TI.task_id, TI.map_index).where(
        _in(dag_run), TI.last_heartbeat_at.is_(None), TI.task_id.in_(task_ids), xcom_value(link.xcom_key).is_(None)
    )
    with _savepoint(session):
        found = session.execute(query).all()
    with _savepoint(session) as database:
        for task in found:
            if AIRFLOW_VERSION >= (3, 4):
                owner = {"task_instance_id": task.id}
            else:
                owner = {key: value for key, value in task._asdict().items() if key != "id"}
                owner["dag_run_id"] = dag_run.id
            database.execute(insert(XCOM).values(**owner, key=link.xcom_key, value=link.get_link(None, ti_key=task)))


def edit_note(dag_run: Any, edit: Callable[[str], str]) -> None:
    """Change the run's note. If someone else is editing it, this raises and does not wait."""
    session: Any = object_session(dag_run)
    # A request that marks a run may bring a note. The scheduler's changes are left for it to flush, and to retry.
    if inspect(dag_run).attrs.dag_run_note.history.has_changes() or DagRunNote in map(type, session.dirty):
        session.flush()
    ours = DagRunNote.dag_run_id == dag_run.id
    with _savepoint(session) as database:
        old = database.execute(select(DagRunNote.content).where(ours).with_for_update(nowait=True)).first()
        if old is None:  # A note that is being added shows only by the lock that its foreign key takes.
            database.execute(select(DagRun.id).where(DagRun.id == dag_run.id).with_for_update(nowait=True))
    # SQLite has no row locks, and refuses a write in a transaction that began with a read if it is busy.
    with _savepoint(session) as database:
        if old is None:
            database.execute(insert(DagRunNote).values(dag_run_id=dag_run.id, content=edit("")))
        else:
            unchanged = DagRunNote.content == old.content
            database.execute(update(DagRunNote).where(ours, unchanged).values(content=edit(old.content or "")))
    session.expire(dag_run, ["dag_run_note"])


def _in(dag_run: Any) -> Any:
    return and_(TI.dag_id == dag_run.dag_id, TI.run_id == dag_run.run_id)


@contextmanager
def _savepoint(session: Any) -> Iterator[Any]:
    """On Postgres, a statement that fails outside a savepoint spoils the whole transaction."""
    database = session.connection()
    # The session's own savepoint would flush, and Airflow 3.2 takes its release for a forbidden commit.
    with database.begin_nested():
        yield database
