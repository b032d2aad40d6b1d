"""`fake_locks`, and a contract that holds both inside it and on a server."""

import os
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from holders import is_waited_for, owner
from rivals import held
from waiters import Waiter

from airflow_provider_mysqllock.errors import LockBusyError, LockError, LockLostError
from airflow_provider_mysqllock.hooks import MySqlLockHook, get_current_lock
from airflow_provider_mysqllock.testing import fake_locks
from devstack.wait import until


class Fake:
    conn_id = "no_such_connection"

    @contextmanager
    def arrange(self, **names):
        with fake_locks(**names) as self.locks:
            yield

    def lose(self, name):
        self.locks.lose(name)


class Real:
    def __init__(self, server, conn_id):
        self.server, self.conn_id = server, conn_id

    @contextmanager
    def arrange(self, busy=(), null=()):
        def kill_the_wait(name):
            self.server.sql(f"KILL QUERY {until(lambda: is_waited_for(self.server, name))[0]}")

        with held(self.server, *busy, *null), ThreadPoolExecutor(1) as pool:
            pool.map(kill_the_wait, null)
            yield

    def lose(self, name):
        self.server.sql(f"KILL {owner(self.server, name)}")


@pytest.fixture(params=["fake", "mariadb"])
def world(request, make_conn):
    if request.param == "fake":
        return Fake()
    server = request.getfixturevalue("mariadb")  # It gives a real NULL.
    return Real(server, make_conn(server))


def test_a_free_lock_is_held_nests_and_is_given_back(world, lock_name):
    with world.arrange(), MySqlLockHook(world.conn_id) as hook, MySqlLockHook(world.conn_id) as other:
        with hook.lock([lock_name, f"{lock_name}.2"]) as first, hook.lock(lock_name) as inner:
            assert get_current_lock() is inner
            assert not other.acquire(f" {lock_name.upper()} ")
            assert len(other.holders(lock_name)) == 1
        with other.lock(lock_name) as second:
            assert second.fencing_token > first.fencing_token
        assert hook.holder(lock_name) is None


def test_a_busy_lock_names_its_holder_and_leaves_the_rest_of_a_list_free(world, lock_name):
    with world.arrange(busy=[lock_name]), MySqlLockHook(world.conn_id) as hook:
        with pytest.raises(LockBusyError, match="is held by MySQL connection") as raised:
            hook.lock([f"{lock_name}.2", lock_name], timeout=0.1).__enter__()
        assert (raised.value.lock_name, raised.value.holder) == (lock_name, hook.holder(lock_name))
        assert hook.holder(f"{lock_name}.2") is None


def test_null_is_an_error_and_never_busy(world, lock_name):
    with world.arrange(null=[lock_name]), MySqlLockHook(world.conn_id) as hook, pytest.raises(LockError, match="NULL"):
        hook.acquire(lock_name, 30)


def test_a_loss_interrupts_the_work_and_frees_the_lock(world, lock_name):
    def work():
        with hook.lock(lock_name):
            world.lose(lock_name)
            time.sleep(30)
            pytest.fail("The work went on.")

    with world.arrange(), MySqlLockHook(world.conn_id) as hook:
        with pytest.raises(LockLostError, match="its MySQL session was closed"):
            work()
        assert hook.acquire(lock_name, 30)


def test_sharers_are_counted_and_a_writer_waits_for_them(world, lock_name):
    with world.arrange(), MySqlLockHook(world.conn_id) as hook:
        sharers = [Waiter(world.conn_id, lock_name, max_holders=2).held() for _ in range(2)]
        assert not hook.acquire(lock_name, max_holders=2)
        writer = Waiter(world.conn_id, lock_name)
        for sharer in sharers:
            assert not writer.holds.is_set()
            assert sharer.finish() is None
        assert writer.held().finish() is None


def test_the_fake_says_what_was_held_and_refuses_sql_and_endless_waits():
    with fake_locks(busy="taken", lost=["shaky"]) as locks, MySqlLockHook("anything") as hook:
        with hook.lock("a") as lock:
            for call in (lambda: lock.hook.run("SELECT 1"), lock.hook.get_conn, lock.hook.get_sqlalchemy_engine):
                with pytest.raises(LockError, match="no server to run SQL on"):
                    call()
        with pytest.raises(LockError, match="would wait for ever"):
            hook.acquire("taken", None)
        with pytest.raises(LockLostError), hook.lock("shaky"):
            pass
    assert locks.held == ["a", "shaky"]


@pytest.mark.slow
def test_dag_test_runs_tasks_and_groups_with_no_mysql(tmp_path):
    (tmp_path / "dags").mkdir()
    (tmp_path / "dags" / "mine.py").write_text(
        textwrap.dedent("""
        from airflow.sdk import DAG, task
        from airflow_provider_mysqllock.groups import MySqlLockTaskGroup
        from airflow_provider_mysqllock.hooks import get_current_lock

        def names():
            return get_current_lock().names

        with DAG("mine") as dag:
            for name in ("free", "busy", "null", "lost"):
                task.mysql_lock(names, task_id=name, lock_name=name, lock_timeout=600, deferrable=True)()
            for name in ("free.group", "busy"):
                with MySqlLockTaskGroup(name.replace(".", "_") + "_", lock_name=name):
                    task(names, task_id="first")() >> task(names, task_id="second")()
        """)
    )
    test = """
        from mine import dag
        from airflow_provider_mysqllock.testing import fake_locks

        with fake_locks(busy=["busy"], null=["null"], lost=["lost"]) as locks:
            run = dag.test()
        states = {ti.task_id: ti.state for ti in run.get_task_instances() if ".lock_" not in ti.task_id}
        assert states == {
            "free": "success", "busy": "skipped", "null": "failed", "lost": "failed",
            "free_group_.first": "success", "free_group_.second": "success",
            "busy_.first": "skipped", "busy_.second": "skipped",
        }, states
        assert set(locks.held) == {"free", "lost", "free.group"}, locks.held
    """
    env = os.environ | {"AIRFLOW_HOME": str(tmp_path)}
    for command in (["-m", "airflow", "db", "migrate"], ["-c", textwrap.dedent(test)]):
        result = subprocess.run(
            [sys.executable, *command], env=env, cwd=tmp_path / "dags", capture_output=True, text=True
        )
        assert not result.returncode, result.stdout[-3000:] + result.stderr[-3000:]
