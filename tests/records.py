"""Airflow's own tables, with task instances and records that are written here instead of by a running Airflow."""

import time
import uuid
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from airflow import settings
from airflow.models import import_all_models
from airflow.models.base import Base
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from sqlalchemy.orm import scoped_session, sessionmaker

from airflow_provider_mysqllock._airflow.record import XCOM_KEY

_WRITTEN = "xcom_v2 xcom dag_run_note task_instance dag_run connection dag dag_bundle_team dag_bundle team"


@pytest.fixture(scope="module")
def engine(request, tmp_path_factory):
    kind = getattr(request, "param", "sqlite")
    if kind == "mysql":
        server, name = request.getfixturevalue("mysql"), f"metadata_{uuid.uuid4().hex[:8]}"
        server.sql(f"CREATE DATABASE {name} COLLATE utf8mb3_bin")
        url = f"mysql+pymysql://admin:{server.passwords['admin']}@{server.host}:{server.port}/{name}"
        engine = sa.create_engine(url, isolation_level="READ COMMITTED")
    elif kind == "postgres":
        fields = request.getfixturevalue("postgres")
        engine = sa.create_engine("postgresql+psycopg://{login}:{password}@{host}:{port}/{schema}".format(**fields))
    else:
        engine = sa.create_engine(f"sqlite:///{tmp_path_factory.mktemp('db')}/db", connect_args={"timeout": 60})
    import_all_models()
    Base.metadata.create_all(engine)
    yield engine
    engine.dispose()


@pytest.fixture
def db(engine, monkeypatch):
    database = Database(engine)
    monkeypatch.setattr(settings, "Session", scoped_session(database.sessions))
    monkeypatch.setattr(settings, "NonScopedSession", database.sessions)
    yield database
    with engine.begin() as connection:
        for table in _WRITTEN.split():
            if table in Base.metadata.tables:
                connection.execute(Base.metadata.tables[table].delete())


class Database:
    def __init__(self, engine):
        self._engine = engine
        self._runs = {}
        self._template = self.add("log_template", filename="", elasticsearch_id="")
        self.add("dag_bundle", name="bundle")
        self.sessions = sessionmaker(engine, autoflush=False, expire_on_commit=False)  # As Airflow makes them.
        self.now = int(time.time())
        self.conn_id = "c"

    def add(self, table, **values):
        with self._engine.begin() as connection:
            return connection.execute(Base.metadata.tables[table].insert().values(values)).inserted_primary_key[0]

    def dag(self, dag_id, *, bundle="bundle", paused=False):
        limits = {"max_active_tasks": 1, "max_consecutive_failed_dag_runs": 0, "has_task_concurrency_limits": False}
        self.add("dag", dag_id=dag_id, bundle_name=bundle, is_paused=paused, timetable_type="", **limits)

    def task(self, state, told, *, dag_id="dag", run_id=None, task_id="work", map_index=-1, **more):
        """A task instance in `state`, with a record in the state `told`. With none, the task has never started.

        `note`, `ended` and `columns` go to the run and the task, and other arguments to the record. Returns the run's
        id and the task's key.
        """
        run = {"dag_id": dag_id, "run_id": run_id or uuid.uuid4().hex}
        key = {**run, "task_id": task_id, "map_index": map_index}
        note, ended, columns = more.pop("note", None), more.pop("ended", time.time()), more.pop("columns", {})
        record = {"state": told, "since": time.time(), "try_number": 1, "conn_id": self.conn_id, "names": ["n"]}
        record |= more.pop("record", {}) | more
        if (dag_id, run["run_id"]) not in self._runs:
            fields = {"run_type": "manual", "state": "running", "run_after": _date(ended)}
            self._runs[dag_id, run["run_id"]] = self.add("dag_run", **run, **fields, log_template_id=self._template)
        id_ = self._runs[dag_id, run["run_id"]]
        if told:
            started = _date(min(record.get("asked") or record["since"], ended))
            columns = {"start_date": started, "last_heartbeat_at": _date(ended), "hostname": "worker-1", **columns}
        columns = {"end_date": None if state == "running" else _date(ended), **columns}
        columns[TaskInstance.map_index.expression.name] = map_index  # 3.4 renamed it.
        instance = self.add(
            "task_instance", **run, task_id=task_id, **columns, state=state, try_number=1, pool="default_pool"
        )
        if told and "xcom_v2" in Base.metadata.tables:
            self.add("xcom_v2", task_instance_id=instance, key=XCOM_KEY, value=[record])
        elif told:
            self.add("xcom", dag_run_id=id_, **key, key=XCOM_KEY, value=[record])
        if note:
            self.add("dag_run_note", dag_run_id=id_, content=note)
        return SimpleNamespace(id=id_, key=key)

    def past(self, told, ago, until_ago=None, *, waited=0, **more):
        """A task that has ended. Its times are seconds before `now`."""
        since, until = self.now - ago, until_ago and self.now - until_ago
        state = "failed" if more.get("lost") else told if told in ("skipped", "failed") else "success"
        return self.task(state, told, since=since, asked=since - waited, until=until, ended=until or since, **more)

    def state_and_note(self, run):
        with self.sessions() as session:
            found = session.get(DagRun, run.id)
            return found.state, found.note


def _date(moment):
    return datetime.fromtimestamp(moment, UTC)
