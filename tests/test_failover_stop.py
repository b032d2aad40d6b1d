"""A holder whose server falls silent or turns read-only stops before work can start on another server."""

import ctypes
import os
import signal
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
from holders import TICK, deaf, hold_the_gil, steady

from airflow_provider_mysqllock._core.lock import lease
from airflow_provider_mysqllock._core.process import work as work_module
from airflow_provider_mysqllock.errors import LockLostError
from devstack.wait import until

DELAY = 4
SO_ATTACH_FILTER = 26


@pytest.fixture
def hold(hold):
    """With the default lease."""
    return partial(hold, lease=300, failover_delay=DELAY)


@contextmanager
def read_only(server):
    server.sql("SET GLOBAL read_only = ON")
    try:
        yield time.time()
    finally:
        server.sql("SET GLOBAL read_only = OFF")


def hard_to_stop(work):
    """A child that ignores SIGTERM, a thread pool, and a `finally` that never ends."""
    work.shell(f"trap '' TERM; {TICK}")
    ThreadPoolExecutor().submit(work.go_on)
    work.say("ready")
    try:
        work.go_on()
    finally:
        work.go_on()


def in_a_long_statement(work):
    work.tick()
    try:
        work.hook.run("SELECT SLEEP(8)")
    finally:
        work.tick()


def long_calls(work):
    while True:
        work.tick()
        hold_the_gil(0.7)


@pytest.mark.slow
@pytest.mark.parametrize("body", [steady, in_a_long_statement, hard_to_stop, long_calls])
def test_work_on_a_silent_server_stops_within_the_delay(hold, network, body):
    holder = hold(body, port=network.port)
    network.partition()
    silent_at = time.time()

    assert holder.last_tick() < silent_at + DELAY + (0.7 if body is long_calls else 0)
    if body in (steady, in_a_long_statement):
        assert "stopped answering" in holder.outcome()
    else:
        assert holder.exit_code() == -signal.SIGKILL or "stopped answering" in holder.outcome()


@pytest.mark.slow
@pytest.mark.parametrize("server", ["mysql"], indirect=True)
def test_without_a_delay_work_on_a_silent_server_goes_on(hold, network):
    holder = hold(port=network.port, failover_delay=0)
    network.partition()
    silent_at = time.time()

    assert until(lambda: max(holder.ticks()) > silent_at + DELAY)


@pytest.mark.slow
def test_a_stall_of_half_the_delay_does_nothing(hold, network):
    holder = hold(port=network.port)
    network.partition()
    stalled_at = time.time()
    time.sleep(DELAY / 2 - 0.1)
    network.heal()
    until(lambda: max(holder.ticks()) > stalled_at + DELAY, timeout=10)

    assert holder.finish() == "success"


def one_call_when_told(seconds, work):
    work.shell()
    until((work.folder / "freeze").exists)
    work.say("frozen")
    hold_the_gil(seconds)
    work.go_on(1)


def freeze(holder):
    (holder.folder / "freeze").touch()
    holder.heard("frozen")


@pytest.mark.slow
def test_a_holder_that_is_busy_or_frozen_for_longer_than_the_delay_is_left_alone(hold, network):
    busy = hold(partial(one_call_when_told, DELAY + 2), port=network.port)
    frozen = hold(suffix=".frozen")
    os.kill(frozen.process.pid, signal.SIGSTOP)
    # The hardest case: the call begins while a heartbeat waits for its answer, which comes during the call.
    network.partition()
    time.sleep(DELAY / 5)
    freeze(busy)
    network.heal()

    assert busy.outcome() == "success"
    os.kill(frozen.process.pid, signal.SIGCONT)
    time.sleep(DELAY / 5)
    assert frozen.finish() == "success"


def without_telling_the_sentinel():
    work_module.Work.expect_answer = lambda *args: None


@pytest.mark.slow
@pytest.mark.parametrize("server", ["mysql"], indirect=True)
@pytest.mark.parametrize("protected", [True, False])
def test_a_long_call_that_begins_during_the_silence_is_killed_within_the_delay(hold, network, protected):
    prepare = None if protected else without_telling_the_sentinel
    holder = hold(partial(one_call_when_told, 40), port=network.port, prepare=prepare)
    network.partition()
    silent_at = time.time()
    time.sleep(DELAY / 4)
    freeze(holder)

    if protected:
        assert holder.last_tick() < silent_at + DELAY
        assert "stopped answering" in holder.log()
    else:
        assert until(lambda: max(holder.ticks()) > silent_at + DELAY)


def loses_every_packet_during_one_call(work):
    """A filter on the holder's own sockets drops all that comes, as if the server's machine were gone."""
    work.shell()
    session = work.hook._session()
    drop_all = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))
    with session.main.mutex, session.marker.mutex:  # So that no heartbeat is on its way.
        for conn in (session.main, session.marker):
            conn.socket.setsockopt(
                socket.SOL_SOCKET, SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(drop_all))
            )
        work.say("silent", time.time())
        hold_the_gil(40)


@pytest.mark.slow
@pytest.mark.parametrize("server", ["mysql"], indirect=True)
def test_a_machine_that_vanishes_during_one_long_call_is_found_by_the_kernel(hold):
    delay = 12  # The kernel's probes are a second apart, so the bound holds from about 10 s on.
    holder = hold(loses_every_packet_during_one_call, failover_delay=delay)
    silent_at = float(holder.heard("silent"))

    assert holder.exit_code() == -signal.SIGKILL
    assert silent_at + delay / 2 < holder.last_tick() < silent_at + delay


@pytest.mark.parametrize("fault", ["both connections cut", "read-only", "read-only after a killed connection"])
def test_all_work_is_dead_well_within_the_delay(hold, network, server, fault):
    holder = hold(hard_to_stop, port=network.port)
    holder.heard("ready")
    if fault == "both connections cut":
        network.cut()
        began = time.time()
        last_tick = holder.last_tick()
    else:
        if "killed" in fault:
            holder.kill_session()
        with read_only(server) as began:
            last_tick = holder.last_tick()

    assert holder.exit_code() == -signal.SIGKILL
    assert last_tick < began + DELAY / 2


@pytest.mark.slow
@pytest.mark.parametrize("killed", ["session_id", "marker_id"])
def test_silence_after_a_killed_connection_shortens_the_grace(hold, network, server, killed):
    holder = hold(deaf, port=network.port)
    server.sql(f"KILL {getattr(holder, killed)}")
    time.sleep(0.2)
    network.partition()
    silent_at = time.time()

    assert holder.exit_code() == -signal.SIGKILL
    assert holder.last_tick() < silent_at + DELAY


def test_read_only_is_found_within_about_a_second_whatever_the_settings(hold, server):
    holder = hold(failover_delay=0)
    with read_only(server) as began:
        assert "the server turned read-only" in holder.outcome()
    assert holder.last_tick() < began + 2


def test_work_that_ends_before_the_next_check_does_not_end_green(hook, server, lock_name, monkeypatch):
    monkeypatch.setattr(lease.Lease, "_beat", lambda *args, **kwargs: None)
    assert hook.acquire(lock_name)
    with read_only(server), pytest.raises(LockLostError, match="turned read-only"):
        hook.release(lock_name)
