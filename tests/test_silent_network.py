"""The network falls silent, stalls or drops idle connections; the server times sessions out."""

import signal
import time

import pytest
from holders import Successor, deaf, owner, steady

from airflow_provider_mysqllock.errors import LockError
from airflow_provider_mysqllock.hooks import MySqlLockHook
from devstack.network import FaultyNetwork
from devstack.wait import until

LEASE = 3


def runs_short_statements(work):
    while True:
        work.tick()
        work.hook.get_first("SELECT SLEEP(0.05)")


@pytest.mark.parametrize("body", [steady, runs_short_statements, deaf])
def test_a_partitioned_holder_stops_before_the_server_frees_the_lock(hold, network, server, lock_name, body):
    holder = hold(body, port=network.port, lease=LEASE)
    successor = Successor(server, lock_name, plain=True)
    silent_at = time.time()
    network.partition()

    assert holder.last_tick() < successor.started_at() < silent_at + LEASE + 1
    if body is deaf:
        assert holder.exit_code() == -signal.SIGKILL
    else:
        assert "stopped answering" in holder.outcome()


def test_a_stall_shorter_than_half_a_lease_does_nothing(hold, network, server, lock_name):
    holder = hold(port=network.port, lease=4)
    successor = Successor(server, lock_name)
    network.partition()
    time.sleep(1.8)
    network.heal()
    time.sleep(2.2)  # Past the deadlines that were set before the stall.

    assert holder.finish() == "success"
    assert holder.last_tick() < successor.started_at()


def test_long_work_and_a_long_wait_outlast_a_low_wait_timeout_and_an_impatient_proxy(
    hold, server, make_conn, lock_name
):
    server.sql("SET GLOBAL wait_timeout = 1")
    try:
        with FaultyNetwork(server, idle_timeout=1) as network:
            holder = hold(port=network.port, lease=2)
            with MySqlLockHook(make_conn(server, port=network.port), lease=2) as waiter:
                assert waiter.acquire(lock_name, timeout=6) is False
                assert owner(server, lock_name) == holder.session_id
                assert holder.finish() == "success"
                with waiter.lock(lock_name, timeout=5):
                    assert max(holder.ticks()) < time.time()
    finally:
        server.sql("SET GLOBAL wait_timeout = DEFAULT")


def test_heartbeats_come_every_ten_seconds_however_long_the_lease():
    from airflow_provider_mysqllock._core.lock.lease import heartbeat_interval

    assert heartbeat_interval(300) == heartbeat_interval(86_400) == 10


def test_a_partitioned_waiter_fails_and_leaves_nothing_stuck(network, server, make_conn, lock_name):
    with server.connect() as other, MySqlLockHook(make_conn(server, port=network.port), lease=2) as hook:
        other.cursor().execute("SELECT GET_LOCK(%s, 0)", [lock_name])
        assert hook.holder(lock_name)
        network.partition()
        with pytest.raises(LockError):
            hook.acquire(lock_name, timeout=None)
    until(lambda: owner(server, lock_name) is None, timeout=5)
