"""`deferrable=True` on an Airflow of four worker slots, whose second server allows the stock 151 sessions."""

import subprocess
import sys
import textwrap
import time
from collections import Counter

import pytest
from rivals import held, overlaps

from devstack import ROOT, servers
from devstack.airflow import AirflowStack
from devstack.runs import checked

pytestmark = [pytest.mark.slow, pytest.mark.airflow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def stock():
    with servers.mysql(options=["--max-connections=151"]) as server:
        yield server


@pytest.fixture(scope="module")
def small(mysql, stock):
    connections = {"mysql_default": stock.connection_json()}
    config = {"operators.default_deferrable": True}  # Only `deferred_gated` relies on it.
    folders = [ROOT / "tests" / "dags"]
    with AirflowStack(mysql, folders, connections=connections, config=config, schedulers=1, parallelism=4) as stack:
        stack.load("locked_cases.py")
        yield stack


def starts(stack, lock_name):
    return Counter((stack.scratch / f"{lock_name}.starts").read_text().split())


def sessions(server):
    return [id_ for (id_,) in server.sql("SELECT ID FROM information_schema.PROCESSLIST WHERE USER = 'app'")]


def test_twenty_waiters_leave_four_slots_free_and_then_run_one_at_a_time(small, stock, lock_name):
    with held(stock, lock_name):
        runs = [small.trigger("deferred_waiter", {"lock": lock_name}) for _ in range(20)]
        for run in runs:
            run.wait_task("wait", "deferred", timeout=300)
        assert small.trigger("unrelated", {"lock": "unrelated"}).wait() == "success"
        assert starts(small, lock_name)["wait"] == 20
    assert [run.wait_task("wait", timeout=600) for run in runs] == ["success"] * 20
    assert not overlaps(run.xcom("wait") for run in runs)
    assert starts(small, lock_name)["wait"] <= 2.5 * 20


def test_every_front_waits_through_a_restart_of_the_triggerer(small, stock, lock_name):
    fronts = ("operator", "decorator", "locked")
    with held(stock, lock_name):
        run = small.trigger("deferred_fronts", {"lock": lock_name})
        run.until(lambda: set(run.states().values()) == {"deferred"} and len(sessions(stock)) == 1)
        small.restart_triggerer()
    run.wait(240)
    assert run.states() == dict.fromkeys(fronts, "success")
    assert not overlaps(map(run.xcom, fronts))


def test_a_wait_ends_by_on_busy_but_a_later_try_never_skips(small, stock, lock_name):
    with held(stock, lock_name):
        run = small.trigger("deferred_outcomes", {"lock": lock_name})
        run.wait(240)  # After a clear, no task of the run skips any more, so the others must have ended.
        assert run.states()["cleared"] == "skipped"
        run.clear("cleared")
        run.wait_task("cleared", "deferred")
    run.wait(240)
    assert run.states() == {
        "free": "success",
        "no_wait": "skipped",
        "skips": "skipped",
        "fails": "failed",
        "retried": "failed",
        "cleared": "success",
        "times_out": "failed",
    }
    assert starts(small, lock_name) == Counter(free=1, no_wait=1, skips=2, fails=2, retried=2, cleared=3, times_out=2)
    assert "TaskDeferralTimeout" in run.log("times_out")
    assert "since this task is a retry or was cleared" in run.log("cleared")


def test_a_waiter_that_is_woken_in_vain_keeps_its_first_deadline(small, stock, lock_name):
    def set_slots(slots):
        checked(small.api.patch("/api/v2/pools/gate", json={"pool": "gate", "slots": slots, "include_deferred": False}))

    small.create_pool("gate", 1)
    with held(stock, lock_name):
        run = small.trigger("deferred_gated", {"lock": lock_name})
        run.wait_task("wait", "deferred")
        past_the_deadline = time.time() + 15
        set_slots(0)
    run.wait_task("wait", "scheduled")
    with held(stock, lock_name):
        run.until(lambda: time.time() > past_the_deadline)
        set_slots(1)
        assert run.wait_task("wait") == "skipped"
    assert starts(small, lock_name)["wait"] == 2


def test_an_error_in_the_triggerer_fails_even_a_soft_fail_sensor(small, stock, lock_name):
    with held(stock, lock_name):
        run = small.trigger("deferred_sensor", {"lock": lock_name})
        run.wait_task("wait", "deferred")
        (session,) = run.until(lambda: len(found := sessions(stock)) == 1 and "Watching" in run.log("wait") and found)
        stock.sql(f"KILL {session}")
        assert run.wait_task("wait") == "failed"
    assert "failed in the triggerer" in run.log("wait")


@pytest.mark.release
def test_500_triggers_over_50_names_share_one_session_and_a_release_wakes_one(small, stock, lock_name):
    def count(condition):
        query = f"SELECT COUNT(*) FROM {small.database}.task_instance WHERE dag_id = 'deferred_crowd' AND {condition}"
        return small.server.sql(query)[0][0]

    # Starting 500 tasks would take minutes, so they stay in a closed pool and are deferred in the database.
    defer_all = f"""
        from airflow.models import TaskInstance, Trigger
        from airflow.utils.session import create_session
        from airflow_provider_mysqllock.triggers import MySqlLockTrigger

        with create_session() as session:
            for ti in session.query(TaskInstance).filter_by(dag_id="deferred_crowd").all():
                row = Trigger.from_object(MySqlLockTrigger([f"{lock_name}.{{ti.map_index % 50}}"], "mysql_default"))
                session.add(row)
                session.flush()
                ti.state, ti.trigger_id, ti.next_method, ti.next_kwargs = "deferred", row.id, "execute", {{}}
    """
    small.create_pool("closed", 0)
    run = small.trigger("deferred_crowd")
    run.until(lambda: count("state = 'scheduled'") == 500, 240)
    with held(stock, *(f"{lock_name}.{index}" for index in range(50))):
        subprocess.run([sys.executable, "-c", textwrap.dedent(defer_all)], env=small.env, check=True)
        logs = small.home / "logs" / "dag_id=deferred_crowd"
        run.until(lambda: sum("Watching" in log.read_text() for log in logs.rglob("*.log")) == 500, 300)
        assert (count("state = 'deferred'"), len(sessions(stock))) == (500, 1)
    woken = run.until(lambda: (now := count("state = 'scheduled'")) >= 50 and now)
    assert woken < 500
    assert count("state = 'scheduled' AND next_kwargs LIKE '%timed_out%'") >= 50
    assert (count("next_method = '__fail__' OR next_kwargs LIKE '%error%'"), len(sessions(stock))) == (0, 1)
    run.mark_run("failed")
