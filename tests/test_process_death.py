"""The holder's process is killed, terminated or frozen."""

import multiprocessing
import os
import signal
import time
from contextlib import suppress

import pytest
from holders import TICK, Successor, deaf, hold_the_gil, is_waited_for, owner, slow_to_stop

from devstack import processes
from devstack.wait import until


def starts_every_kind_of_child(work):
    """An orphan in a session of its own with no environment, a plain child, and a fork without exec."""
    work.shell(f"({TICK}) &", start_new_session=True, env={}).wait()
    work.shell()
    multiprocessing.Process(target=work.go_on).start()
    work.say("ready")
    work.go_on()


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_after_sigkill_the_children_die_and_then_the_lock_is_free(hold, server, lock_name, kill):
    holder = hold(starts_every_kind_of_child, lease=300)
    holder.heard("ready")
    successor = Successor(server, lock_name, plain=True)
    killed_at = time.time()
    kill(holder.process.pid, signal.SIGKILL)

    assert holder.last_tick() < successor.started_at() < killed_at + 5


def slow_to_stop_with_an_orphan(work):
    work.shell(f"({TICK}) &", start_new_session=True).wait()
    work.say("ready")
    slow_to_stop(work)


def test_after_sigterm_the_work_stops_and_then_the_lock_is_released(hold, server, lock_name):
    holder = hold(slow_to_stop_with_an_orphan)
    holder.heard("ready")
    successor = Successor(server, lock_name, plain=True)
    os.kill(holder.process.pid, signal.SIGTERM)

    assert holder.outcome().startswith("LockError: Stopped by SIGTERM")
    assert holder.last_tick() < successor.started_at()


def test_work_that_ignores_sigterm_is_killed(hold, server, lock_name):
    holder = hold(deaf, lease=5)
    successor = Successor(server, lock_name, plain=True)
    os.kill(holder.process.pid, signal.SIGTERM)

    assert holder.exit_code() == -signal.SIGKILL
    assert holder.last_tick() < successor.started_at()


def inserts_slowly(work):
    work.hook.run(f"CREATE TABLE `{work.name}` (n INT)")
    work.tick()
    work.hook.run(f"INSERT INTO `{work.name}` SELECT 1 FROM DUAL WHERE NOT SLEEP(20)", autocommit=True)


def test_sigterm_cancels_a_running_statement(hold, server, lock_name):
    holder = hold(inserts_slowly)
    running = f"SELECT 1 FROM information_schema.PROCESSLIST WHERE ID = {holder.session_id} AND INFO LIKE 'INSERT%'"
    until(lambda: server.sql(running))
    os.kill(holder.process.pid, signal.SIGTERM)

    assert holder.outcome().startswith("LockError: Stopped by SIGTERM")
    assert owner(server, lock_name) is None
    assert server.sql(f"SELECT * FROM `{lock_name}`") == []


def _wait_for(connection, name, ran):
    with processes.make_hook(connection, force_stop=True) as hook, hook.lock(name, timeout=None):
        ran.touch()


def test_a_terminated_waiter_leaves_and_never_runs(hold, server, lock_name, tmp_path):
    holder = hold()
    waiter = processes.start(_wait_for, server.connection_json(), lock_name, tmp_path / "ran", log=tmp_path / "log")
    until(lambda: is_waited_for(server, lock_name))
    os.kill(waiter.pid, signal.SIGTERM)
    waiter.join(5)

    assert waiter.exitcode == 1
    assert not is_waited_for(server, lock_name)
    assert holder.finish() == "success"
    assert not (tmp_path / "ran").exists()
    assert "Stopped by SIGTERM" in (tmp_path / "log").read_text()


def _hold_the_gil(work, seconds):
    work.tick()
    work.say("frozen", time.time())
    hold_the_gil(seconds)


def holds_the_gil_briefly(work):
    _hold_the_gil(work, 2.8)
    work.go_on(1.5)


def holds_the_gil_for_good(work):
    work.shell()
    _hold_the_gil(work, 60)


def test_holding_the_gil_for_most_of_a_lease_does_nothing(hold):
    assert hold(holds_the_gil_briefly, lease=4).outcome() == "success"


def test_holding_the_gil_for_a_whole_lease_gets_the_process_killed_first(hold, server, lock_name):
    holder = hold(holds_the_gil_for_good, lease=3)
    successor = Successor(server, lock_name, plain=True)

    assert holder.exit_code() == -signal.SIGKILL
    assert float(holder.heard("frozen")) + 2 < holder.last_tick() < successor.started_at()
    assert "Raise `lease`" in holder.log()


def loses_its_sentinel(work):
    work.say("sentinel", work.hook._session().sentinel.pid)
    work.go_on()


def test_work_does_not_go_on_without_its_sentinel(hold):
    holder = hold(loses_its_sentinel)
    os.kill(int(holder.heard("sentinel")), signal.SIGKILL)

    assert "the sentinel process" in holder.outcome()


def _time_out(seconds):
    def ring(*_):
        raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds)


def times_out_between_acquire_and_release(work):
    with processes.make_hook(work.hook.connection.as_json(), force_stop=True) as hook:
        hook.acquire(f"{work.name}.inner")
        child = work.shell()
        try:
            with suppress(KeyboardInterrupt):
                try:
                    _time_out(0.01)
                    time.sleep(30)
                finally:
                    hook.release(f"{work.name}.inner")
        finally:
            work.say("child", child.poll())


def test_a_timeout_stops_the_children_before_release_frees_the_lock(hold):
    assert hold(times_out_between_acquire_and_release).heard("child") == str(-signal.SIGTERM)


def times_out_while_its_child_is_being_stopped(work):
    work.shell(f"trap '' TERM; {TICK}")
    try:
        work.go_on()
    finally:
        _time_out(0.2)


def test_a_timeout_during_the_stop_does_not_free_the_lock_early(hold, server, lock_name):
    holder = hold(times_out_while_its_child_is_being_stopped, lease=300)
    successor = Successor(server, lock_name)
    until((holder.folder / "ticks").exists)
    holder.kill_session()

    assert holder.last_tick() < successor.started_at()
