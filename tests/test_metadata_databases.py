"""The scheduler's listener and the page's queries, on each kind of metadata database.

The tables are Airflow's own and the rows are written here. To add Postgres, install a driver and set
`TEST_POSTGRES_URL` to the SQLAlchemy URL of an empty database.
"""

import logging
import os
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from airflow import settings
from airflow.listeners import hookimpl
from airflow.listeners.listener import get_listener_manager
from airflow.models import import_all_models
from airflow.models.base import Base
from airflow.models.dagrun import DagRun, DagRunNote
from airflow.utils.sqlalchemy import prohibit_commit
from sqlalchemy.orm import scoped_session, sessionmaker

from airflow_provider_mysqllock._airflow import metadata
from airflow_provider_mysqllock._airflow.record import XCOM_KEY
from airflow_provider_mysqllock._core.lock.names import parse_name
from airflow_provider_mysqllock._monitor.overview import connections, gather
from devstack.wait import until

POSTGRES_URL = os.environ.get("TEST_POSTGRES_URL")
WITH_ROW_LOCKS = [pytest.param("mysql", marks=pytest.mark.slow), *(["postgres"] if POSTGRES_URL else [])]
on_each = pytest.mark.parametrize("engine", ["sqlite", *WITH_ROW_LOCKS], indirect=True)
LINE = "Skipped `work`: `Busy.`"


@pytest.fixture(scope="module")
def engine(request, tmp_path_factory):
    kind = getattr(request, "param", "sqlite")
    if kind == "mysql":
        server, name = request.getfixturevalue("mysql"), f"metadata_{uuid.uuid4().hex[:8]}"
        server.sql(f"CREATE DATABASE {name} COLLATE utf8mb3_bin")
        url = f"mysql+pymysql://admin:{server.passwords['admin']}@{server.host}:{server.port}/{name}"
        engine = sa.create_engine(url, isolation_level="READ COMMITTED")
    else:
        engine = sa.create_engine(
            POSTGRES_URL if kind == "postgres" else f"sqlite:///{tmp_path_factory.mktemp('db')}/db"
        )
    import_all_models()
    Base.metadata.create_all(engine)
    yield engine
    engine.dispose()


@pytest.fixture
def db(engine, monkeypatch):
    sessions = sessionmaker(engine, autoflush=False, expire_on_commit=False)  # As Airflow makes them.
    monkeypatch.setattr(settings, "Session", scoped_session(sessions))
    monkeypatch.setattr(settings, "NonScopedSession", sessions)
    tables = Base.metadata.tables

    def add(table, **values):
        with engine.begin() as database:
            return database.execute(tables[table].insert().values(values)).inserted_primary_key[0]

    def task(state, told, *, dag_id="dag", note=None, columns={}, **record):  # noqa: B006
        """A run with one task that has left a record. Returns the run's id and the task's key."""
        now = datetime.now(UTC)
        run = {"dag_id": dag_id, "run_id": uuid.uuid4().hex}
        id_ = add("dag_run", **run, run_type="manual", state="running", run_after=now, log_template_id=template)
        times = {"start_date": now, "last_heartbeat_at": now, "end_date": None if state == "running" else now}
        key = {**run, "task_id": "work"}
        task_id = add("task_instance", **key, **times, **columns, state=state, try_number=1, pool="default_pool")
        base = {"state": told, "since": time.time(), "try_number": 1, "conn_id": "c", "names": ["n"], "reason": "Busy."}
        xcom = {"key": XCOM_KEY, "value": [base | record]}
        if "xcom_v2" in tables:
            add("xcom_v2", task_instance_id=task_id, **xcom)
        else:
            add("xcom", dag_run_id=id_, map_index=-1, **key, **xcom)
        if note:
            add("dag_run_note", dag_run_id=id_, content=note)
        return SimpleNamespace(id=id_, key=key | {"map_index": -1})

    def state_and_note(run):
        with sessions() as session:
            found = session.get(DagRun, run.id)
            return found.state, found.note

    template = add("log_template", filename="", elasticsearch_id="")
    yield SimpleNamespace(sessions=sessions, add=add, task=task, state_and_note=state_and_note)
    with engine.begin() as database:
        for table in ("xcom_v2", "xcom", "dag_run_note", "task_instance", "dag_run", "connection", "team"):
            if table in tables:
                database.execute(tables[table].delete())


def end(db, run, meanwhile=lambda session, dag_run: None):
    """As the scheduler ends a run."""
    with db.sessions() as session, prohibit_commit(session) as guard:
        dag_run = session.scalar(sa.select(DagRun).where(DagRun.id == run.id).with_for_update(key_share=True))
        dag_run.set_state("success")
        meanwhile(session, dag_run)
        dag_run.notify_dagrun_state_changed(msg="success")
        guard.commit()


@on_each
@pytest.mark.parametrize("note", [None, "Mine."])
def test_a_run_that_ends_gains_its_skips_once(db, note):
    run = db.task("skipped", "skipped", note=note)
    for _ in range(2):
        end(db, run)
        assert db.state_and_note(run) == ("success", f"{note}\n\n{LINE}" if note else LINE)


@on_each
@pytest.mark.parametrize("note", [None, "Old."])
def test_a_note_that_comes_with_marking_the_run_is_kept(db, note):
    run = db.task("skipped", "skipped", note=note)

    def write(session, dag_run):
        if note:
            dag_run.dag_run_note.content = "New."
        else:
            dag_run.note = ("New.", "someone")

    end(db, run, write)
    assert db.state_and_note(run) == ("success", f"New.\n\n{LINE}")


@on_each
def test_a_query_that_fails_harms_neither_the_scheduler_nor_other_listeners(db, monkeypatch, caplog):
    heard = []

    class Other:
        @hookimpl(trylast=True)
        def on_dag_run_success(self, dag_run):
            heard.append(dag_run.id)

    run, other = db.task("skipped", "skipped"), Other()
    monkeypatch.setattr(metadata, "_record", lambda: sa.literal_column("no_such_column"))
    get_listener_manager().add_listener(other)
    try:
        with caplog.at_level(logging.WARNING):
            end(db, run)
    finally:
        get_listener_manager().pm.unregister(other)
    assert db.state_and_note(run) == ("success", None)
    assert heard == [run.id]
    assert "no_such_column" in caplog.text


@on_each
def test_an_error_in_the_schedulers_own_changes_reaches_the_scheduler(db):
    """It retries after a deadlock, but not after the error that a session gives once a flush has failed."""
    run = db.task("skipped", "skipped")
    with pytest.raises(sa.exc.IntegrityError):
        end(db, run, lambda session, dag_run: setattr(dag_run, "run_after", None))


@pytest.mark.parametrize("engine", WITH_ROW_LOCKS, indirect=True)
@pytest.mark.parametrize("note", [None, "Old."])
def test_the_scheduler_does_not_wait_for_someone_who_edits_the_note(db, note):
    run = db.task("skipped", "skipped", note=note)
    edit = sa.update(DagRunNote).where(DagRunNote.dag_run_id == run.id) if note else sa.insert(DagRunNote)

    def notify():
        with db.sessions() as session:
            dag_run = session.get(DagRun, run.id)
            get_listener_manager().hook.on_dag_run_success(dag_run=dag_run, msg="")
            return session.scalar(sa.select(1))

    with ThreadPoolExecutor() as pool, db.sessions() as person:
        person.execute(edit.values(content="New.", **({} if note else {"dag_run_id": run.id})))
        assert pool.submit(notify).result(timeout=20) == 1
        person.commit()
    assert db.state_and_note(run)[1] == "New."


@pytest.fixture
def held(db, mysql, make_conn, lock_name):
    """A lock that a running task holds."""
    conn_id, tag = make_conn(mysql, user="nogrants"), f"mysqllock:{lock_name}"
    with mysql.connect() as session:
        session.query(f"DO GET_LOCK('{lock_name}',0),GET_LOCK('{tag}',0)")
        on = {"conn_id": conn_id, "names": [lock_name]}
        holder = db.task("running", "holding", dag_id="holder", tag=tag, sessions=[session.thread_id()], **on)
        yield SimpleNamespace(conn_id=conn_id, on=on, id=session.thread_id(), key=holder.key)


@on_each
def test_the_overview_has_holders_waiters_and_skips(db, held):
    db.task("deferred", "deferred", dag_id="waiter", **held.on)
    db.task("success", "holding", dag_id="earlier", sessions=[7], **held.on)
    skipper = db.task("skipped", "skipped", dag_id="skipper", holder={"connection_id": 7}, **held.on)
    db.task("skipped", "holding", dag_id="skipped_itself", **held.on)
    for overview in (gather([held.conn_id]), gather([held.conn_id], task=skipper.key)):
        ((lock,), (skip,)) = overview.locks, overview.skips
        assert [party.task.dag_id for party in lock.parties] == ["holder", "waiter"]
        assert (skip.skipped.task.dag_id, skip.holder.task.dag_id) == ("skipper", "earlier")


@pytest.mark.needs_airflow34
def test_a_skip_still_leads_to_a_holder_that_was_retried(db):
    db.task("failed", "holding", dag_id="holder", sessions=[7], columns={"working_set": None})
    db.task("skipped", "skipped", holder={"connection_id": 7})
    (skip,) = gather([]).skips
    assert skip.holder.url.endswith("/tasks/work?try_number=1")


@pytest.mark.parametrize(
    ("state", "edit"),
    [
        ("running", {"tag": "x" * 200}),
        ("skipped", {"since": 253402300799}),
        ("skipped", {"holder": {"connection_id": 1, "held_seconds": 10**400}}),
    ],
    ids=["tag", "late", "long"],
)
def test_one_tasks_edited_record_does_not_blank_the_page_for_everyone(db, held, state, edit):
    db.task(state, "skipped", **held.on, **edit)
    (lock,) = gather([held.conn_id]).locks
    assert lock.holder.connection_id == held.id


def test_a_tasks_link_does_not_show_a_lock_of_the_same_name_on_another_connection(db, held, mariadb, make_conn):
    other = make_conn(mariadb)
    with mariadb.connect() as session:
        session.query(f"DO GET_LOCK('{held.on['names'][0]}',0),GET_LOCK('mysqllock:other',0)")
        on = held.on | {"conn_id": other, "tag": "mysqllock:other", "sessions": [session.thread_id()]}
        db.task("running", "holding", dag_id="secret", **on)
        assert len(gather([held.conn_id, other]).locks) == 2
        assert [lock.conn_id for lock in gather([held.conn_id, other], task=held.key).locks] == [held.conn_id]


def test_a_teams_connection_is_read(db, mysql, monkeypatch):
    monkeypatch.setenv("AIRFLOW__CORE__MULTI_TEAM", "True")
    db.add("team", name="billing")
    account = {"host": mysql.host, "port": mysql.port, "login": "app", "password": mysql.passwords["app"]}
    db.add("connection", conn_id="theirs", conn_type="mysql", team_name="billing", **account)
    assert gather(["theirs"]).servers[0].error is None


def test_an_error_with_no_text_is_not_taken_for_a_server_with_no_locks(db, monkeypatch):
    def refuse(conn_id):
        raise PermissionError

    monkeypatch.setattr(metadata, "connection", refuse)
    (server,) = gather(["refused"], name=parse_name("n")).servers
    assert server.error == "PermissionError"


def test_a_refused_password_is_not_shown(db, mysql, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_WRONG", f"mysql://app:not-the-password@{mysql.host}:{mysql.port}")
    (server,) = gather(["wrong"]).servers
    assert "Access denied" in server.error
    assert "not-the-password" not in server.error


def test_a_secrets_backend_that_hangs_keeps_few_threads_and_is_read_again_later(db, held, monkeypatch):
    asked, answer, look_up = [], threading.Event(), metadata.connection

    def slowly(conn_id):
        asked.append(conn_id)
        answer.wait()
        return look_up(conn_id)

    monkeypatch.setattr(metadata, "connection", slowly)
    try:
        with monkeypatch.context() as impatient:
            impatient.setattr("airflow_provider_mysqllock._monitor.overview._DEADLINE", 0.01)
            assert all("did not answer" in gather([held.conn_id]).servers[0].error for _ in range(40))
        assert 0 < len(asked) <= 2 * connections.READERS
    finally:
        answer.set()
    until(lambda: gather([held.conn_id]).locks)


@pytest.mark.slow
def test_a_secrets_backend_that_hangs_does_not_keep_a_command_from_exiting():
    script = """
import threading
from airflow_provider_mysqllock._monitor import overview
overview.metadata.connection = lambda conn_id: threading.Event().wait()
print(overview._ask_all([], {"hung": []}))
"""
    assert "did not answer" in subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60)
