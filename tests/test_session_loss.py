"""The holder's session is killed, or the lock goes some other way, while the work runs."""

import _thread
import asyncio
import ctypes
import operator
import os
import signal
import socket
import threading
import time
from contextlib import ExitStack, suppress
from functools import partial

import pytest
from airflow.sdk.exceptions import AirflowSkipException
from holders import TICK, Successor, deaf, owner, slow_to_stop

from airflow_provider_mysqllock import _airflow
from airflow_provider_mysqllock._airflow.wrapping import LEAVING
from airflow_provider_mysqllock.errors import LockError, LockLostError
from airflow_provider_mysqllock.hooks import MySqlLockHook
from devstack.wait import until


def catches_every_exception(work):
    while True:
        with suppress(Exception):
            work.go_on()


def asynchronous(work):
    async def tick():
        while True:
            work.tick()
            await asyncio.sleep(0.005)

    async def main():
        await asyncio.gather(tick(), tick(), return_exceptions=True)

    asyncio.run(main())


def waits_for_a_child(work):
    work.shell(start_new_session=True, env={}).wait()


def waits_for_a_fork(work):
    """The holder comes from a forkserver, so its forks have the forkserver's command line."""
    if not os.fork():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        work.go_on()
        os._exit(0)
    os.wait()


def leaves_a_thread(work):
    threading.Thread(target=work.go_on, args=[1.5]).start()
    time.sleep(60)


def swallows_the_interrupt(work):
    with suppress(BaseException):
        work.go_on()


def in_a_long_statement(work):
    work.tick()
    work.hook.run("SELECT SLEEP(60)")


def in_a_paused_stream(work):
    from pymysql.cursors import SSCursor

    cursor = work.hook.get_conn().cursor(SSCursor)
    cursor.execute("SELECT REPEAT('x', 100000) FROM information_schema.COLLATIONS a, information_schema.COLLATIONS b")
    cursor.fetchone()
    slow_to_stop(work)


@pytest.mark.parametrize(
    "body",
    [
        slow_to_stop,
        catches_every_exception,
        asynchronous,
        waits_for_a_child,
        waits_for_a_fork,
        leaves_a_thread,
        swallows_the_interrupt,
        in_a_long_statement,
        in_a_paused_stream,
    ],
)
def test_the_work_stops_before_the_next_holder_starts(hold, server, lock_name, body):
    holder = hold(body, lease=300)  # No heartbeat is due for 10 s, so none can be what finds the loss.
    successor = Successor(server, lock_name)
    killed_at = time.time()
    holder.kill_session()

    assert holder.outcome().startswith(f"LockLostError: Lost lock '{lock_name}'")
    assert holder.last_tick() < successor.started_at() < killed_at + 5
    assert holder.exit_code() == 0


def test_losing_the_marker_alone_stops_the_work_before_any_client_gets_the_name(hold, server, lock_name):
    holder = hold(slow_to_stop)
    successor = Successor(server, lock_name, plain=True)
    server.sql(f"KILL {holder.marker_id}")

    assert "its marker's MySQL session was closed" in holder.outcome()
    assert holder.last_tick() < successor.started_at()


def blocked_in_c(work):
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    threading.Thread(target=work.go_on).start()  # Its timestamps show how long the process lives.
    ctypes.CDLL(None).sleep(60)


def swallows_every_interrupt(work, depth=5):  # Nested, so that none can land between two turns of a loop.
    with suppress(BaseException):
        if depth:
            swallows_every_interrupt(work, depth - 1)
        work.go_on()


@pytest.mark.parametrize("body", [deaf, swallows_every_interrupt, blocked_in_c])
def test_work_that_does_not_stop_is_killed_a_fifth_of_a_lease_later(hold, server, lock_name, body):
    holder = hold(body, lease=5)
    successor = Successor(server, lock_name)
    killed_at = time.time()
    holder.kill_session()

    assert holder.exit_code() == -signal.SIGKILL
    assert killed_at + 0.5 < holder.last_tick() < successor.started_at() < killed_at + 5
    assert f"Lost lock '{lock_name}': its MySQL session was closed. The work did not stop in time." in holder.log()


def has_a_deaf_child(work):
    work.shell(f"trap '' TERM; {TICK}").wait()


def test_a_child_that_ignores_sigterm_is_killed_and_the_holder_fails_in_order(hold, server, lock_name):
    holder = hold(has_a_deaf_child, lease=10)
    successor = Successor(server, lock_name)
    killed_at = time.time()
    holder.kill_session()

    assert holder.outcome().startswith("LockLostError")
    assert killed_at + 1 < holder.last_tick() < successor.started_at()


def deaf_with_a_deaf_child(work):
    work.shell(f"trap '' TERM; {TICK}")
    deaf(work)


def test_with_both_sessions_cut_children_die_at_once_and_the_process_within_five_seconds(hold, network):
    holder = hold(deaf_with_a_deaf_child, port=network.port, lease=300)
    until((holder.folder / "ticks").exists)
    cut_at = time.time()
    network.cut()

    assert holder.exit_code() == -signal.SIGKILL
    assert holder.last_tick() < cut_at + 5
    assert max(map(float, (holder.folder / "child-ticks").read_text().split())) < cut_at + 1


def writes_after_the_loss(work):
    try:
        work.go_on()
    finally:
        work.hook.run("SELECT 1")
        work.say("reconnected")


def test_a_cut_holder_never_reconnects(hold, network):
    holder = hold(writes_after_the_loss, port=network.port)
    network.cut()

    assert holder.outcome().startswith("LockLostError")
    assert not (holder.folder / "reconnected").exists()


def test_a_server_that_turns_read_only_is_a_loss(hold, server, lock_name):
    holder = hold(slow_to_stop, lease=10)
    successor = Successor(server, lock_name, plain=True)
    server.sql("SET GLOBAL read_only = ON")
    try:
        assert "the server turned read-only" in holder.outcome()
    finally:
        server.sql("SET GLOBAL read_only = OFF")
    assert holder.last_tick() < successor.started_at()


def releases_by_hand(work):
    work.go_on(0.01)
    until((work.folder / "release").exists)
    work.hook.run("SELECT RELEASE_LOCK(%s)", parameters=[work.name])
    work.go_on()


def test_a_lock_that_the_work_releases_by_hand_is_lost(hold, server, lock_name):
    holder = hold(releases_by_hand, lease=5)
    successor = Successor(server, lock_name)
    (holder.folder / "release").touch()

    assert "no longer holds" in holder.outcome()
    assert holder.last_tick() < successor.started_at()


@pytest.mark.parametrize(("thief", "state"), [(False, "was free"), (True, "was held by another session")])
def test_a_lock_that_is_gone_at_its_release_fails_the_work(hook, server, lock_name, thief, state):
    with server.connect() as other:
        assert hook.acquire(lock_name)
        hook.run("SELECT RELEASE_LOCK(%s)", parameters=[lock_name])
        if thief:
            other.cursor().execute("SELECT GET_LOCK(%s, 0)", [lock_name])
        with pytest.raises(LockLostError, match=state) as raised:
            hook.release(lock_name)
    assert raised.value.lock_name == lock_name


def test_a_failed_release_does_not_hide_the_works_own_exception(hook, lock_name):
    def work():
        with hook.lock(lock_name):
            hook.run("SELECT RELEASE_ALL_LOCKS()")
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine") as raised:
        work()
    assert "Lost lock" in raised.value.__notes__[0]


@pytest.mark.parametrize("form", ["lock", "acquire"])
@pytest.mark.parametrize("kind", [AirflowSkipException, *LEAVING])
def test_an_exception_that_fails_no_task_cannot_hide_a_loss(conn_id, lock_name, kind, form):
    def work():
        with MySqlLockHook(conn_id) as hook, ExitStack() as stack:
            assert stack.enter_context(hook.lock(lock_name)) if form == "lock" else hook.acquire(lock_name)
            hook.run("SELECT RELEASE_ALL_LOCKS()")
            raise kind.__new__(kind)

    with pytest.raises((LockLostError, kind)) as raised:
        work()
    assert raised.type is LockLostError


def test_acquire_is_as_protected_as_lock(hook, server, lock_name):
    def work():
        assert hook.acquire(lock_name)
        try:
            server.sql(f"KILL {owner(server, lock_name)}")
            time.sleep(30)
            pytest.fail("The work went on.")
        finally:
            hook.release(lock_name)

    with pytest.raises(LockLostError):
        work()
    with pytest.raises(LockError, match="does not reconnect"):
        hook.run("SELECT 1")
    assert hook.acquire(lock_name, timeout=5)


def test_catching_errors_around_an_inner_lock_does_not_keep_the_outer_work_going(hook, server, lock_name):
    def work():
        with hook.lock(lock_name):
            with suppress(Exception), hook.lock(f"{lock_name}.inner"):
                server.sql(f"KILL {owner(server, lock_name)}")
                time.sleep(30)
            pytest.fail("The work went on.")

    with pytest.raises(LockLostError):
        work()


@pytest.mark.parametrize("statement", [False, True])
def test_work_in_another_thread_is_interrupted_too(conn_id, server, lock_name, statement):
    errors, ticks = [], []

    def work():
        try:
            with MySqlLockHook(conn_id, lease=300) as hook, hook.lock(lock_name):
                while len(ticks) < 5000:
                    ticks.append(time.time())
                    hook.run("SELECT SLEEP(60)") if statement else time.sleep(0.005)
        except LockLostError as error:
            errors.append(error)

    thread = threading.Thread(target=work)
    thread.start()
    until(lambda: ticks)
    successor = Successor(server, lock_name)
    # Killing the marker leaves the statement running, so that it has to be cancelled.
    from airflow_provider_mysqllock._core.lock.names import parse_name

    server.sql(f"KILL {owner(server, parse_name(lock_name).companion('work') if statement else lock_name)}")
    thread.join(10)

    assert errors
    assert ticks[-1] < successor.started_at()


def deaf_for_a_while(work):
    child = work.shell()
    try:
        work.go_on()
    except BaseException:
        work.go_on(4)
        work.say("child", child.poll())
        child.kill()
        child.wait()


def test_without_force_stop_nothing_is_killed_and_the_marker_outlasts_the_lease(hold, server, lock_name):
    holder = hold(deaf_for_a_while, lease=3, force_stop=False)
    until((holder.folder / "ticks").exists)
    successor = Successor(server, lock_name)
    holder.kill_session()

    assert holder.heard("child") == "None"
    assert holder.outcome().startswith("LockLostError")
    assert holder.last_tick() < successor.started_at()


def test_a_hook_outside_a_worker_does_not_force(hook):
    assert hook.force_stop is False


def test_a_hook_made_while_the_dag_file_is_read_forces_once_its_task_runs(hook, lock_name, monkeypatch):
    monkeypatch.setattr(_airflow, "in_task_process", lambda: True)
    with hook.lock(lock_name):
        assert hook._session().sentinel


def test_losing_two_hooks_at_once_does_not_cut_the_clean_up_short(hook, conn_id, server, lock_name):
    cleaned = []

    def work():
        with hook.lock(lock_name), MySqlLockHook(conn_id) as inner, inner.lock(f"{lock_name}.inner"):
            outer_session = owner(server, lock_name)
            try:
                server.sql(f"KILL {owner(server, f'{lock_name}.inner')}")
                time.sleep(30)
            finally:
                server.sql(f"KILL {outer_session}")
                time.sleep(0.3)
                cleaned.append(True)

    with pytest.raises(LockLostError):
        work()
    assert cleaned


def test_an_interrupt_that_meets_the_end_of_a_tls_connection_harms_no_other(conn_id):
    """A killed session brings both at once. The chained calls below let no signal handler run between the two."""

    def interrupt(*_):
        raise KeyboardInterrupt

    def read_as_the_interrupt_comes():
        conn.socket.shutdown(socket.SHUT_RD)
        list(map(operator.call, [partial(_thread.interrupt_main, signal.SIGUSR1), partial(conn._sock._sslobj.read, 4)]))

    before = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with MySqlLockHook(conn_id) as healthy, MySqlLockHook(conn_id) as killed:
            other, conn = healthy._session().main, killed._session().main
            with pytest.raises(KeyboardInterrupt):
                conn.call(read_as_the_interrupt_comes)

            assert other.select("SLEEP(0.05)") == (0,)
    finally:
        signal.signal(signal.SIGUSR1, before)
