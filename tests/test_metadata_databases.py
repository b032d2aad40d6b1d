"""The scheduler's listener and the page's queries, on each kind of metadata database.

The tables are Airflow's own and the rows are written here.
"""

import logging
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import records
import rivals
import sqlalchemy as sa
from airflow.listeners import hookimpl
from airflow.listeners.listener import get_listener_manager
from airflow.models.dagrun import DagRun, DagRunNote
from airflow.sdk import DAG, task
from airflow.serialization.serialized_objects import DagSerialization
from airflow.utils.sqlalchemy import prohibit_commit

from airflow_provider_mysqllock._airflow import metadata, teams
from airflow_provider_mysqllock._core.lock.names import parse_name
from airflow_provider_mysqllock._monitor.notes import note_skips
from airflow_provider_mysqllock._monitor.overview import connections, gather, history
from airflow_provider_mysqllock._monitor.web.access import Access
from airflow_provider_mysqllock.groups import MySqlLockTaskGroup
from devstack.wait import until

WITH_ROW_LOCKS = [pytest.param(kind, marks=pytest.mark.slow) for kind in ("mysql", "postgres")]
on_each = pytest.mark.parametrize("engine", ["sqlite", *WITH_ROW_LOCKS], indirect=True)
SKIP = {"since": 1_775_034_000, "holder": {"connection_id": 7}}

engine, db = records.engine, records.db


def line(run):
    page = f"/plugin/locks?dag_id=dag&run_id={run.key['run_id']}"
    return f"Skipped `work` at 2026-04-01 09:00:00 UTC: lock `n` was held by [MySQL connection 7]({page})."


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
    run = db.task("skipped", "skipped", note=note, **SKIP)
    for _ in range(2):
        end(db, run)
        assert db.state_and_note(run) == ("success", f"{note}\n\n{line(run)}" if note else line(run))


@on_each
@pytest.mark.parametrize("note", [None, "Old."])
def test_a_note_that_comes_with_marking_the_run_is_kept(db, note):
    run = db.task("skipped", "skipped", note=note, **SKIP)

    def write(session, dag_run):
        if note:
            dag_run.dag_run_note.content = "New."
        else:
            dag_run.note = ("New.", "someone")

    end(db, run, write)
    assert db.state_and_note(run) == ("success", f"New.\n\n{line(run)}")


@on_each
def test_the_note_covers_every_mapped_instance_and_leads_to_the_holder(db):
    holder = {"dag_id": "other", "task_id": "load", "run_id": "a (b)", "map_index": -1, "try_number": 2}
    seen = SKIP | {"holder": {"connection_id": 7, "task": holder}}
    for index, name in enumerate(["acme", "globex", "acme"]):
        run = db.task("skipped", "skipped", run_id="one", map_index=index, names=[name], **seen)
    end(db, run)
    link = "[`other.load`](/dags/other/runs/a%20%28b%29/tasks/load?try_number=2)"
    assert db.state_and_note(run)[1].split("\n\n") == [
        f"Skipped `work[0, 2]` at 2026-04-01 09:00:00 UTC: lock `acme` was held by {link}.",
        f"Skipped `work[1]` at 2026-04-01 09:00:00 UTC: lock `globex` was held by {link}.",
    ]


@on_each
def test_skips_that_do_not_fit_in_the_note_are_behind_a_link(db):
    for index in range(12):
        run = db.task("skipped", "skipped", run_id="one", map_index=index, names=[f"n{index}"], **SKIP)
    for _ in range(2):
        end(db, run)
        *lines, last = (note := db.state_and_note(run)[1]).split("\n\n")
        assert last == "[All 12 skipped tasks](/plugin/locks?dag_id=dag&run_id=one)"
        assert (len(lines), len(note) <= 1000) == (7, True)


@on_each
def test_a_skipped_member_gets_a_link_that_leads_to_its_groups_lock(db):
    db.task("skipped", "skipped", run_id="one", **SKIP)
    member, _ = (db.task("skipped", None, run_id="one", task_id=task_id) for task_id in ("g.member", "plain"))
    with DAG("dag") as written:
        with MySqlLockTaskGroup("g", lock_name="n"):
            task(lambda: None, task_id="member")()
        task(lambda: None, task_id="plain")()
    written.validate()
    dag = DagSerialization.from_dict(DagSerialization.to_dict(written))
    for _ in range(2):
        with db.sessions() as session, prohibit_commit(session) as guard:
            dag_run = session.get(DagRun, member.id)
            dag_run.dag = dag
            note_skips(dag_run)
            guard.commit()
    with db.sessions() as session:
        stored = dict(session.execute(sa.select(metadata.TI.task_id, metadata.xcom_value("_link_MySqlLockLink"))).all())
    assert stored == {"g.member": "/plugin/locks?dag_id=dag&run_id=one&task_id=g.member", "plain": None, "work": None}
    assert gather([], task=member.key).focus == ["n"]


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
    run = db.task("skipped", "skipped", note=note, **SKIP)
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


def test_teams_connections_outside_the_database_are_read_each_for_its_own_tasks(db, mysql, mariadb, monkeypatch):
    monkeypatch.setenv("AIRFLOW__CORE__MULTI_TEAM", "True")
    db.add("team", name="billing")
    monkeypatch.setenv("AIRFLOW_CONN__BILLING___THEIRS", mysql.connection_json())
    assert [(server.team, server.error) for server in gather(["theirs"]).servers] == [("billing", None)]

    db.add("team", name="sales")
    monkeypatch.setenv("AIRFLOW_CONN__SALES___THEIRS", mariadb.connection_json())
    monkeypatch.setenv("AIRFLOW_CONN_COMMON", mysql.connection_json())
    for team in ("billing", "sales"):
        db.add("dag_bundle", name=team)
        db.add("dag_bundle_team", dag_bundle_name=team, team_name=team)
        db.dag(f"{team}_dag", bundle=team)
        for conn_id in ("theirs", "common"):
            db.task("deferred", "deferred", dag_id=f"{team}_dag", conn_id=conn_id)
    locks = gather(["theirs", "common"]).locks
    assert {(lock.conn_id, lock.team): [one.task.dag_id for one in lock.waiters] for lock in locks} == {
        ("theirs", "billing"): ["billing_dag"],
        ("theirs", "sales"): ["sales_dag"],
        ("common", None): ["billing_dag", "sales_dag"],
    }


@pytest.mark.parametrize("focus", [None, {"dag_id": "billing_dag"}])
def test_a_teams_skip_does_not_show_that_name_on_another_teams_server(db, mysql, mariadb, monkeypatch, focus):
    monkeypatch.setenv("AIRFLOW__CORE__MULTI_TEAM", "True")
    for team, server in {"billing": mysql, "sales": mariadb}.items():
        monkeypatch.setenv(f"AIRFLOW_CONN__{team.upper()}___THEIRS", server.connection_json())
        db.add("team", name=team)
        db.add("dag_bundle", name=team)
        db.add("dag_bundle_team", dag_bundle_name=team, team_name=team)
        db.dag(f"{team}_dag", bundle=team)
    db.task("skipped", "skipped", dag_id="billing_dag", conn_id="theirs", names=["ledger"])
    db.task("deferred", "deferred", dag_id="sales_dag", conn_id="theirs", names=["ledger"])
    access = Access(None)
    access.may_read_dag, access.may_read_connection = "billing_dag".__eq__, lambda conn_id, team: team == "billing"

    with rivals.held(mysql, "ledger"), rivals.held(mariadb, "ledger"):
        assert [lock.team for lock in access.restrict(gather(["theirs"], task=focus)).locks] == ["billing"]


def lanes(*args, may_read_dag=lambda dag_id: True, **kwargs):
    found = history.read(may_read_dag, *args, **kwargs)
    return {(one.name, lane.dag_id): lane for one in found.timelines for lane in one.lanes}


@on_each
def test_the_history_counts_each_tasks_skips_since_its_work_last_ran(db):
    db.past("skipped", 500, dag_id="job")
    db.past("holding", 400, 390, dag_id="job", waited=30)
    db.past("holding", 350, 50, dag_id="other", lost=True)
    for ago in (300, 200, 100):
        for index in range(2):
            db.past("skipped", ago, dag_id="job", run_id=f"run{ago}", map_index=index, names=["N"[:index] or "n"])
    db.past("member", 340, 60, dag_id="member")
    db.past("holding", 90_000, 89_000, dag_id="long_ago")
    job, other = lanes(24).values()
    assert (job.skipped_in_a_row, job.last_ran) == (3, db.now - 390)
    assert [event.kind for event in job.events] == ["skipped", "held", *["skipped"] * 6]
    assert job.events[1].asked == db.now - 430
    assert [(event.kind, event.until) for event in other.events] == [("lost", db.now - 50)]
    assert list(lanes(1, db.now - 89_500)) == [("n", "long_ago")]


@on_each
@pytest.mark.parametrize(("limit", "edge_ago"), [("RECENT_TASKS", 300), ("MAX_HISTORY", 200)])
def test_the_history_says_how_far_back_it_has_read_and_goes_on_from_there(db, monkeypatch, limit, edge_ago):
    monkeypatch.setattr(metadata, limit, 2)
    for ago in (400, 300, 200, 100):
        db.past("holding", ago + 10, ago, dag_id=f"dag{ago}")
    edge = history.read(bool, 1).complete_since
    assert (edge, list(lanes(1))) == (pytest.approx(db.now - edge_ago, abs=1e-3), [("n", "dag100"), ("n", "dag200")])
    assert list(lanes(1, edge + 1)) == [("n", f"dag{edge_ago}"), ("n", f"dag{edge_ago + 100}")]


def test_the_history_hides_what_the_user_may_not_read(db):
    db.past("holding", 20, 10, dag_id="secret", names=["n", "secret.name"])
    db.past("skipped", 15)
    found = history.read(lambda dag_id: dag_id != "secret", 1)
    assert "secret" not in repr(found)
    assert (found.total, [lane.dag_id for lane in found.timelines[0].lanes]) == (1, ["dag", None])


@pytest.mark.parametrize(
    ("stored", "event"),
    [
        ({"sessions": [4, 5], "tag": "mysqllock:run:1:4", "holder": None, "reason": ""}, ("held", -9, -9, 0)),
        ({"max_holders": None, "asked": -20, "until": -5, "lost": True}, ("lost", -20, -9, -5)),
        ({"state": "failed", "asked": -20, "reason": "Busy."}, ("failed", -20, -9, -9)),
    ],
    ids=["0.1", "0.2", "0.2-failed"],
)
def test_a_stored_record_of_each_release_opens(db, stored, event):
    times = {key: db.now + stored[key] for key in ("asked", "until") if key in stored}
    db.task("success", "holding", since=db.now - 9, record=stored | times, ended=db.now)
    ((found,),) = (lane.events for lane in lanes(1).values())
    assert (found.kind, *(round(at - db.now) for at in (found.asked, found.since, found.until))) == event


def test_an_error_with_no_text_is_not_taken_for_a_server_with_no_locks(db, monkeypatch):
    def refuse(conn_id, team):
        raise PermissionError

    monkeypatch.setattr(teams, "connection", refuse)
    (server,) = gather(["refused"], name=parse_name("n")).servers
    assert server.error == "PermissionError"


def test_a_refused_password_is_not_shown(db, mysql, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_WRONG", f"mysql://app:not-the-password@{mysql.host}:{mysql.port}")
    (server,) = gather(["wrong"]).servers
    assert "Access denied" in server.error
    assert "not-the-password" not in server.error


def test_a_secrets_backend_that_hangs_keeps_few_threads_and_is_read_again_later(db, held, monkeypatch):
    asked, answer, look_up = [], threading.Event(), teams.connection

    def slowly(conn_id, team):
        asked.append(conn_id)
        answer.wait()
        return look_up(conn_id, team)

    monkeypatch.setattr(teams, "connection", slowly)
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
overview.connections.teams.connection = lambda conn_id, team: threading.Event().wait()
print(overview._ask_all(["hung"], [], [], None))
"""
    assert "did not answer" in subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60)
