"""The released code beside today's, as during an upgrade."""

import itertools
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
from rivals import held

from devstack import ROOT, released
from devstack.airflow import AirflowStack
from devstack.wait import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def tree(version):
    return released.tree() if version == "old" else ROOT


def hooks_file(version):
    return str(tree(version) / "airflow_provider_mysqllock" / "hooks.py")


@pytest.fixture(scope="module")
def workers():
    command = [sys.executable, ROOT / "tests" / "upgrade_worker.py"]
    with ExitStack() as stack:
        yield {
            version: stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, env={**os.environ, "PYTHONPATH": str(tree(version))})
            )
            for version in ("old", "new")
        }


class Job:
    """One hold of the lock by a worker."""

    def __init__(self, folder):
        self.folder = folder

    def heard(self, key):
        until((self.folder / key).exists, timeout=120, what=f"the worker's {key}")
        return (self.folder / key).read_text()

    def ticks(self):
        path = self.folder / "ticks"
        return list(map(float, path.read_text().split())) if path.exists() else []

    def finish(self):
        (self.folder / "finish").touch()


@pytest.fixture
def start(workers, server, lock_name, tmp_path):
    """Have "old", "new" or "new reader" ask for the lock."""
    jobs, numbers = [], itertools.count()

    def start(who, timeout):
        version, _, role = who.partition(" ")
        options = {"timeout": timeout, **({"max_holders": None} if role == "reader" else {})}
        jobs.append(job := Job(tmp_path / str(next(numbers))))
        job.folder.mkdir()
        line = json.dumps([str(job.folder), server.connection_json(), lock_name, options])
        workers[version].stdin.write(f"{line}\n".encode())
        workers[version].stdin.flush()
        assert job.heard("code") == hooks_file(version)
        return job

    yield start
    for job in jobs:
        job.finish()


@pytest.mark.parametrize("end", ["release", "kill"])
@pytest.mark.parametrize(
    ("first", "second"), [("old", "new"), ("new", "old"), ("old", "new reader"), ("new reader", "old")]
)
def test_workers_of_both_releases_exclude_each_other(start, server, first, second, end):
    holder = start(first, timeout=0)
    until(holder.ticks, timeout=60, what="the holder's work")
    assert start(second, timeout=0).heard("outcome") == "LockBusyError"
    waiter = start(second, timeout=120)
    time.sleep(0.3)  # It is usually waiting by now. If it comes later, it must still stay out.
    if end == "kill":
        server.sql(f"KILL {holder.heard('session')}")
    else:
        holder.finish()
    assert holder.heard("outcome") == ("LockLostError" if end == "kill" else "success")
    waiter.finish()
    assert waiter.heard("outcome") == "success"
    assert max(holder.ticks()) < min(waiter.ticks())


class UpgradedStack(AirflowStack):
    """Starts on the released code. Each part that is stopped and started again runs today's."""

    def stop(self, name):
        self._processes[name].terminate()
        self._processes.pop(name).wait(timeout=120)

    def start_upgraded(self, name):
        self.env["PYTHONPATH"] = str(tree("new"))
        self._start(name)


def stored_methods(run):
    query = f"SELECT next_method FROM {run.stack.database}.task_instance WHERE run_id = %s"
    return {method for (method,) in run.stack.server.sql(query, [run.run_id])}


def defer(stack, name):
    run = stack.trigger("upgrade_waiters", {"lock": name})
    run.until(lambda: set(run.states().values()) == {"deferred"}, 240)
    return run


def stored_names(stack, deferred_run, version):
    """The names that this version leaves in Airflow's database and on the server, where the other will find them."""
    group_run = stack.trigger("upgrade_group")
    assert group_run.wait(240) == "success", group_run.describe()
    code, members_lock = group_run.xcom("group.member")
    assert code == hooks_file(version)
    return {
        "method": stored_methods(deferred_run),
        "record": [record["state"] for record in deferred_run.xcom("decorator", "_mysqllock")],
        "members' lock": members_lock,
    }


@pytest.fixture(scope="module")
def upgrade(mysql):
    """Defer two runs on the released code, upgrade, and let them go on. Gives the runs, and each version's names."""
    options = {"connections": {"mysql_default": mysql.connection_json()}, "env": {"PYTHONPATH": str(tree("old"))}}
    with UpgradedStack(mysql, [ROOT / "tests" / "dags"], schedulers=1, **options) as stack:
        stack.load("upgrade_cases.py")
        with held(mysql, "upgrade.woken", "upgrade.waiting", "upgrade.later") as holder:
            runs = {case: defer(stack, f"upgrade.{case}") for case in ("woken", "waiting")}
            names = {"old": stored_names(stack, runs["waiting"], "old")}
            stack.stop("scheduler-1")
            holder.execute("DO RELEASE_LOCK('upgrade.woken')")
            runs["woken"].until(lambda: "scheduled" in runs["woken"].states().values(), 240)
            stack.stop("triggerer")
            stack.start_upgraded("scheduler-1")
            stack.start_upgraded("triggerer")
            names["new"] = stored_names(stack, defer(stack, "upgrade.later"), "new")
            assert set(runs["waiting"].states().values()) == {"deferred"}
        yield runs, names


@pytest.mark.airflow
@pytest.mark.parametrize("case", ["woken", "waiting"])
def test_a_task_deferred_by_the_old_code_resumes_on_the_new(upgrade, case):
    """In one run the old triggerer has woken a task already. In the other the new triggerer has to."""
    run, name = upgrade[0][case], f"upgrade.{case}"
    run.wait(240)
    assert run.states() == {"decorator": "success", "locked": "success"}, run.describe()
    assert run.xcom("decorator") == [hooks_file("new"), name]
    assert run.xcom("locked") == [hooks_file("new"), name, f"{name}.second"]
    assert {task["try_number"] for task in run.tasks()} == {1}


@pytest.mark.airflow
@pytest.mark.parametrize("version", ["old", "new"])
def test_the_stored_names_stay_as_they_were_released(upgrade, version):
    assert upgrade[1][version] == {
        "method": {"resume_lock_wait"},
        "record": ["deferred"],
        "members' lock": "mysqllock:9c9e94928259c9d5cff190f1:members",
    }
