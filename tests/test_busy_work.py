"""Work that keeps the GIL is not killed for it, and is still stopped when its lock is lost."""

import signal
import time

import pytest
from holders import TICK, Successor, hold_the_gil

from airflow_provider_mysqllock._core.mysql.connection import Connection
from airflow_provider_mysqllock._core.process import interrupts
from airflow_provider_mysqllock._core.process import work as work_module


def calls_of(seconds, count, work):
    for _ in range(count):
        work.tick()
        hold_the_gil(seconds)


def calls_of_a_third_of_the_lease(work):
    calls_of(1, 6, work)


def more_such_calls(work):
    def read_after_a_pause(*args, read=Connection._read_packet):
        """On a loaded machine the work is slow to take the GIL, and the heartbeat would get through by luck."""
        time.sleep(0.01)
        return read(*args)

    Connection._read_packet = read_after_a_pause
    work.tick()  # Only once, since each write to a file lets the heartbeat take a few steps.
    for _ in range(12):
        hold_the_gil(1)


def two_calls_of_most_of_the_lease(work):
    work.tick()
    hold_the_gil(2.6)
    hold_the_gil(2.6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "lease", "force_stop"),
    [
        (calls_of_a_third_of_the_lease, 3, True),
        (two_calls_of_most_of_the_lease, 4, True),
        (more_such_calls, 3, False),
    ],
)
def test_long_calls_one_after_another_do_nothing(hold, body, lease, force_stop):
    assert hold(body, lease=lease, force_stop=force_stop).outcome() == "success"


def without_the_wait_for_heartbeats():
    work_module.Work.wait_for_heartbeat = lambda self: False


@pytest.mark.slow
@pytest.mark.parametrize("server", ["mysql"], indirect=True)
def test_without_the_wait_for_heartbeats_such_calls_are_killed(hold):
    holder = hold(calls_of_a_third_of_the_lease, lease=3, prepare=without_the_wait_for_heartbeats)

    assert holder.exit_code() == -signal.SIGKILL


def without_asking_for_the_gil():
    interrupts.ask_for_the_gil = lambda: None


@pytest.mark.slow
@pytest.mark.parametrize("server", ["mysql"], indirect=True)
def test_without_a_sentinel_or_asking_for_the_gil_such_calls_lose_the_lock(hold):
    holder = hold(more_such_calls, lease=3, force_stop=False, prepare=without_asking_for_the_gil)

    assert holder.outcome().startswith("LockLostError")


def endless_calls(work):
    calls_of(1, 60, work)


def test_long_calls_end_at_the_first_gap_after_a_loss(hold, server, lock_name):
    holder = hold(endless_calls, lease=300)
    successor = Successor(server, lock_name)
    holder.kill_session()
    killed_at = time.time()

    assert holder.outcome().startswith("LockLostError")
    assert holder.last_tick() < min(successor.started_at(), killed_at + 2.5)


def one_long_call_and_a_deaf_child(work):
    work.shell(f"trap '' TERM; {TICK}")
    work.say("frozen")
    hold_the_gil(40)


def test_with_both_connections_cut_during_one_long_call_the_sentinel_stops_the_work(hold, network):
    holder = hold(one_long_call_and_a_deaf_child, port=network.port, lease=300)
    holder.heard("frozen")
    network.cut()
    cut_at = time.time()

    assert holder.exit_code() == -signal.SIGKILL
    assert time.time() < cut_at + 5
    assert holder.last_tick() < cut_at + 1
    assert "lost its connection to the server" in holder.log()


def test_with_one_connection_killed_during_one_long_call_the_work_has_a_fifth_of_a_lease(hold, server, lock_name):
    holder = hold(one_long_call_and_a_deaf_child, lease=10)
    holder.heard("frozen")
    successor = Successor(server, lock_name)
    killed_at = time.time()
    holder.kill_session()

    assert holder.exit_code() == -signal.SIGKILL
    assert killed_at + 1 < holder.last_tick() < successor.started_at() < killed_at + 6
