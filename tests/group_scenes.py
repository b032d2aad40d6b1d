"""Runs of the DAGs in dags/group_cases.py around one lock, and a way to play many such cases side by side."""

import json
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime

import psutil
import pytest
from holders import is_waited_for

from devstack.runs import checked
from devstack.wait import until

HOLD, GATE = "g.lock_hold", "g.lock_gate"
PATIENCE = 280
SCENARIOS = {}


class Case:
    """One lock name, the runs that use it, and the diary that their steps keep."""

    def __init__(self, airflow, server, conn_id="mysql"):
        self.airflow, self.server = airflow, server
        self.lock = f"group.{uuid.uuid4().hex[:12]}"
        self.conf = {"lock": self.lock, "conn": conn_id}
        self.runs = []

    def start(self, dag_id, **conf):
        self.runs.append(self.airflow.trigger(dag_id, {**self.conf, **conf}))
        return self.runs[-1]

    def diary(self, run=None, **fields):
        path = self.airflow.scratch / self.lock
        lines = map(json.loads, path.read_text().split("\n")[:-1]) if path.exists() else ()
        wanted = {**fields, "run": run.run_id} if run else fields
        return [line for line in lines if wanted.items() <= line.items()]

    def reach(self, run, step, event="start", times=1):
        what = f"{event} of {step}"
        return run.until(lambda: self.diary(run, step=step, event=event)[times - 1 :], PATIENCE, what)[0]

    def go(self, *steps):
        for step in steps:
            (self.airflow.scratch / f"{self.lock}.{step}").touch()

    def holder(self):
        return self.server.sql("SELECT IS_USED_LOCK(%s)", [self.lock])[0][0]

    def one_hold(self, run):
        """The session that had the lock at every line which the run wrote."""
        [holder] = {line["holder"] for line in self.diary(run)}
        assert holder is not None
        return holder

    @contextmanager
    def foreign_holder(self, timeout=0):
        with self.server.connect() as connection, connection.cursor() as cursor:
            cursor.execute("SELECT GET_LOCK(%s, %s)", [self.lock, timeout])
            assert cursor.fetchone() == (1,)
            yield

    @contextmanager
    def rival(self):
        """A plain GET_LOCK client that asks from now on. At the end of the block, the list has when it got the lock."""
        granted = []

        def ask():
            with self.foreign_holder(timeout=PATIENCE):
                granted.append(time.time())

        with ThreadPoolExecutor(1) as pool:
            asking = pool.submit(ask)
            until(lambda: is_waited_for(self.server, self.lock), PATIENCE)
            yield granted
            asking.result()

    def forget(self):
        """Empty the diary."""
        (self.airflow.scratch / self.lock).unlink()

    def clear(self, run, *task_ids):
        body = {"dag_run_id": run.run_id, "task_ids": task_ids, "only_failed": False, "dry_run": False}
        checked(self.airflow.api.post(f"/api/v2/dags/{run.dag_id}/clearTaskInstances", json=body))

    def ends(self, run, state, **members):
        assert run.wait(PATIENCE) == state, run.describe()
        states = run.states()
        assert {name: states.get(f"g.{name}", states.get(name)) for name in members} == members, run.describe()


def wait_task(run, task_id, *states):
    return run.wait_task(task_id, *states, timeout=PATIENCE)


def moment(run, task_id, field):
    return datetime.fromisoformat(run.task(task_id)[field]).timestamp()


@contextmanager
def holder_between_heartbeats(run):
    """The hold task keeps its lock, and hears nothing of being marked or cleared."""
    supervisor = psutil.Process(run.task(HOLD)["pid"]).parent()
    supervisor.suspend()
    try:
        yield
    finally:
        supervisor.resume()


def side_by_side(scenario):
    """Make a test of a function that takes a `Case`. The selected ones run several at a time."""
    SCENARIOS[scenario.__name__] = scenario

    @pytest.mark.timeout(900)
    def test(outcomes):
        outcomes[scenario.__name__].result()

    return test


def playing(*dag_files):
    """Make a module's `outcomes` fixture, which plays its selected scenarios and gives their futures by name."""

    @pytest.fixture(scope="module")
    def outcomes(request, airflow, mysql):
        airflow.load(*dag_files)
        selected = [item.name for item in request.session.items if item.module is request.module]
        # A case keeps up to four of the sixteen slots.
        with ThreadPoolExecutor(4) as pool:
            yield {name: pool.submit(_play, name, Case(airflow, mysql)) for name in selected if name in SCENARIOS}
            pool.shutdown(cancel_futures=True)

    return outcomes


def _play(name, case):
    try:
        SCENARIOS[name](case)
    finally:
        for run in case.runs:  # Or a failed case would keep slots from the others.
            if run.state in ("queued", "running"):
                run.mark_run("failed")
