"""Each protection is taken out in turn, and the scenario that it guards against must then go wrong."""

import os
import signal
import time
from contextlib import suppress

import pytest
import test_healthy_work
import test_process_death
from holders import Successor, deaf, owner, slow_to_stop

from airflow_provider_mysqllock._core.lock import claims, lease, session
from airflow_provider_mysqllock._core.mysql import connection
from airflow_provider_mysqllock._core.process import forks, interrupts
from devstack.wait import until


@pytest.fixture
def server(mysql):
    return mysql


def without_the_marker():
    claims.Exclusive.confirm = lambda claim, session: session.admit(claim, "1")


def test_without_the_marker_the_next_holder_overlaps(hold, server, lock_name):
    holder = hold(slow_to_stop, prepare=without_the_marker)
    successor = Successor(server, lock_name)
    holder.kill_session()

    assert holder.last_tick() > successor.started_at()


def without_repeats():
    del interrupts.Interrupt.__del__


def swallows_once(work):
    with suppress(BaseException):
        work.say("ready")
        work.go_on()
    work.go_on()


def test_without_repeats_work_that_swallows_the_interrupt_goes_on(hold):
    holder = hold(swallows_once, prepare=without_repeats, lease=5, force_stop=False)
    holder.heard("ready")
    holder.kill_session()
    killed_at = time.time()

    assert until(lambda: max(holder.ticks()) > killed_at + 1)


def without_the_interrupt():
    interrupts._deliver = lambda frame: True


def test_without_the_interrupt_the_work_goes_on(hold):
    holder = hold(prepare=without_the_interrupt)
    holder.kill_session()
    killed_at = time.time()

    assert until(lambda: max(holder.ticks()) > killed_at + 1)


def test_without_the_sentinel_children_outlive_the_lock(hold, server, lock_name):
    holder = hold(forks_a_worker, force_stop=False)
    successor = Successor(server, lock_name)
    os.kill(holder.process.pid, signal.SIGKILL)

    started_at = successor.started_at()
    assert until(lambda: max(holder.ticks()) > started_at)


def forks_a_worker(work):
    if not os.fork():
        work.go_on()
        os._exit(0)
    time.sleep(60)


def test_without_the_sentinel_deaf_work_outlives_a_partition(hold, network, server, lock_name):
    holder = hold(deaf, port=network.port, lease=2, force_stop=False)
    successor = Successor(server, lock_name)
    network.partition()

    started_at = successor.started_at()
    assert until(lambda: max(holder.ticks()) > started_at)


def without_heartbeats():
    lease.Lease._beat = lambda *args, **kwargs: None


def test_without_heartbeats_a_healthy_holder_loses_the_lock(hold):
    assert hold(prepare=without_heartbeats, lease=1, force_stop=False).outcome().startswith("LockLostError")


def without_the_fork_handler():
    forks.on_fork = lambda owner, disown: None


def test_without_the_fork_handler_a_child_keeps_the_lock(hold, server, lock_name):
    holder = hold(test_healthy_work.forks_a_child_that_lives_on, prepare=without_the_fork_handler, force_stop=False)
    os.kill(holder.process.pid, signal.SIGKILL)
    time.sleep(1)

    assert owner(server, lock_name) == holder.session_id


def without_the_sigterm_handler():
    chain = interrupts._chain
    interrupts._chain = lambda signum, handler: signum == signal.SIGTERM or chain(signum, handler)


def test_without_the_sigterm_handler_the_work_goes_on(hold):
    holder = hold(prepare=without_the_sigterm_handler)
    os.kill(holder.process.pid, signal.SIGTERM)
    sent_at = time.time()

    assert until(lambda: max(holder.ticks()) > sent_at + 1)


def without_cancelling():
    session.Session._kill_main = lambda *args: None


def test_without_cancelling_a_statement_outlives_its_task(hold, server, lock_name):
    holder = hold(test_process_death.inserts_slowly, prepare=without_cancelling)
    running = f"SELECT 1 FROM information_schema.PROCESSLIST WHERE ID = {holder.session_id} AND INFO LIKE 'INSERT%'"
    until(lambda: server.sql(running))
    os.kill(holder.process.pid, signal.SIGTERM)
    holder.outcome()

    assert server.sql(running)


def test_without_the_tls_check_a_password_would_travel_in_the_clear(monkeypatch, make_conn):
    from airflow_provider_mysqllock.hooks import MySqlLockHook
    from devstack import servers

    monkeypatch.setattr(
        connection.Connection, "_tls_required", property(lambda self: False, lambda self, _: None), raising=False
    )
    with servers.mysql(tls=False) as plain, MySqlLockHook(make_conn(plain, ssl_mode="REQUIRED")) as hook:
        assert hook.get_first("SHOW STATUS LIKE 'Ssl_cipher'")[1] == ""
