"""Work that runs in pools, children and threads stops before the lock is free, and nothing else is harmed."""

import multiprocessing
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest
from holders import Successor, Work, owner

from airflow_provider_mysqllock._core.process import tags
from airflow_provider_mysqllock.errors import LockLostError
from devstack import processes
from devstack.wait import until


def go_on(folder, seconds=60):
    Work(None, None, folder).go_on(seconds)


def default_sigterm():
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def start_the_forkserver():
    process = multiprocessing.get_context("forkserver").Process(target=int)
    process.start()
    process.join()


def uses_the_forkserver(work):
    process = multiprocessing.get_context("forkserver").Process(target=go_on, args=[work.folder])
    process.start()
    process.join()


def start_an_executor():
    sys.pool = ProcessPoolExecutor(2, initializer=default_sigterm)
    sys.pool.submit(int).result()


def start_a_thread_pool():
    sys.pool = ThreadPoolExecutor(1)
    sys.pool.submit(int).result()


def uses_the_executor(work):
    sys.pool.submit(go_on, work.folder).result()


def start_a_pool():
    sys.pool = multiprocessing.Pool(2, initializer=default_sigterm)


def uses_the_pool(work):
    """It replaces the workers that are killed, and gives the new ones the rest of its queue."""
    sys.pool.map(go_on, [work.folder] * 50, chunksize=1)


def stays(body, work):
    """Unlike a task's, this process does not exit once the lock is lost."""
    with suppress(LockLostError), another_hook(work, lease=5) as hook, hook.lock(f"{work.name}.inner"):
        body(work)
    work.say("caught")
    until((work.folder / "finish").exists, timeout=60)


def another_hook(work, **options):
    return processes.make_hook(work.hook.connection.as_json(), force_stop=True, **options)


@pytest.mark.parametrize(
    ("prepare", "body"),
    [
        (start_the_forkserver, uses_the_forkserver),
        (start_an_executor, uses_the_executor),
        (start_a_pool, uses_the_pool),
        (start_a_thread_pool, uses_the_executor),
    ],
)
def test_work_in_a_pool_from_before_the_lock_stops_before_the_next_holder_starts(
    hold, server, lock_name, prepare, body
):
    holder = hold(partial(stays, body), prepare=prepare)
    successor = Successor(server, f"{lock_name}.inner")
    server.sql(f"KILL {owner(server, f'{lock_name}.inner')}")
    started_at = successor.started_at()
    time.sleep(0.3)

    assert max(holder.ticks()) < started_at


def test_the_workers_of_an_older_pool_die_with_their_holder(hold, server, lock_name):
    holder = hold(uses_the_executor, prepare=start_an_executor)
    successor = Successor(server, lock_name, plain=True)
    holder.process.kill()

    assert holder.last_tick() < successor.started_at()


def start_an_executor_that_no_lock_borrows():
    tags.Tagger.retag = lambda *args: None
    start_an_executor()


@pytest.mark.parametrize("server", ["mysql"], indirect=True)
def test_without_borrowing_the_workers_of_an_older_pool_go_on(hold, server, lock_name):
    holder = hold(uses_the_executor, prepare=start_an_executor_that_no_lock_borrows)
    successor = Successor(server, lock_name)
    holder.process.kill()

    started_at = successor.started_at()
    assert until(lambda: max(holder.ticks()) > started_at)


def in_a_block(hook, name, body):
    with hook.lock(name):
        body()


def between_acquire_and_release(hook, name, body):
    hook.acquire(name)
    try:
        body()
    finally:
        hook.release(name)


def fails_while_its_child_runs(locked, same_hook, work):
    def body():
        work.shell()
        with work.hook.lock(f"{work.name}.innermost"):  # It borrows the older process too.
            pass
        until((work.folder / "fail").exists)
        raise KeyError

    older = multiprocessing.Process(target=time.sleep, args=[60], daemon=True)
    older.start()
    with another_hook(work) as other, pytest.raises(KeyError):
        locked(work.hook if same_hook else other, f"{work.name}.inner", body)
    assert older.is_alive()
    older.kill()
    until((work.folder / "finish").exists)


@pytest.mark.parametrize("same_hook", [False, True])
@pytest.mark.parametrize("locked", [in_a_block, between_acquire_and_release])
def test_after_an_ordinary_error_the_child_stops_before_the_release(hold, server, lock_name, locked, same_hook):
    holder = hold(partial(fails_while_its_child_runs, locked, same_hook))
    successor = Successor(server, f"{lock_name}.inner", plain=True)
    (holder.folder / "fail").touch()
    started_at = successor.started_at()

    assert holder.finish() == "success"
    assert holder.last_tick() < started_at


def locks_while_handling_an_error(work):
    try:
        raise KeyError
    except KeyError:
        with another_hook(work) as hook:
            hook.acquire(f"{work.name}.inner")
            child = work.shell()
            hook.release(f"{work.name}.inner")
    assert child.poll() is None
    child.kill()


def test_an_error_from_before_the_lock_stops_nothing(hold):
    assert hold(locks_while_handling_an_error).outcome() == "success"


def fails_while_its_pool_is_busy(work):
    with another_hook(work) as hook:
        with suppress(KeyError), hook.lock(f"{work.name}.inner"):
            item = sys.pool.submit(go_on, work.folder)
            until((work.folder / "ticks").exists)
            raise KeyError
        assert hook.get_first("SELECT 1") == (1,)
        work.say("failed")
        item.result()
        assert sys.pool.submit(int).result() == 0
        with hook.lock(f"{work.name}.inner", timeout=20):
            sys.pool.shutdown()  # Its workers would keep this process from exiting.


@pytest.mark.parametrize("prepare", [start_an_executor, start_a_thread_pool])
def test_after_an_ordinary_error_an_older_pool_finishes_under_the_lock(hold, server, lock_name, prepare):
    holder = hold(fails_while_its_pool_is_busy, prepare=prepare)
    holder.heard("failed")
    successor = Successor(server, f"{lock_name}.inner", plain=True)

    assert holder.finish() == "success"
    assert holder.last_tick() < successor.started_at()


def one_of_two_threads_fails(work):
    locked, started = threading.Event(), threading.Event()

    def fail():
        with suppress(KeyError), another_hook(work) as hook, hook.lock(f"{work.name}.1"):
            locked.set()
            started.wait()
            children.append(work.shell())
            raise KeyError

    children, thread = [], threading.Thread(target=fail)
    thread.start()
    locked.wait()
    children.append(work.shell())
    started.set()
    thread.join()
    work.say("children", [child.poll() for child in children])
    children[0].kill()


def test_an_ordinary_error_in_one_thread_spares_the_children_of_the_others(hold):
    assert hold(one_of_two_threads_fails).heard("children") == str([None, -signal.SIGTERM])


def start_a_monitor(work):
    """As tqdm's does, the thread wakes now and then for as long as the process lives."""

    def monitor(event):
        while not event.wait(0.5):
            work.tick()

    threading.Thread(target=monitor, args=[threading.Event()], daemon=True).start()


def start_a_resting_pool(work):
    start_a_thread_pool()


def takes_another_lock_after_a_loss(start_thread, work):
    work.tick()
    with suppress(LockLostError), another_hook(work, lease=5) as hook, hook.lock(f"{work.name}.first"):
        start_thread(work)
        work.say("first", hook._session().main_id)
        time.sleep(30)
    with another_hook(work) as hook, hook.lock(f"{work.name}.second"):
        time.sleep(1.5)  # Past the first lock's grace.
        if start_thread is start_a_resting_pool:
            assert sys.pool.submit(int).result() == 0


@pytest.mark.parametrize("start_thread", [start_a_monitor, start_a_resting_pool])
def test_a_resting_thread_from_a_lost_lock_does_not_harm_the_next(hold, server, lock_name, start_thread):
    holder = hold(partial(takes_another_lock_after_a_loss, start_thread))
    first = holder.heard("first")
    successor = Successor(server, f"{lock_name}.first")
    server.sql(f"KILL {first}")

    assert holder.exit_code() == 0, holder.log()
    assert holder.outcome() == "success"
    assert holder.last_tick() < successor.started_at()


def waits_in_a_thread_that_would_clean_up(work):
    def wait():
        try:
            work.tick()
            threading.Event().wait(0.7)
        finally:
            work.tick()

    threading.Thread(target=wait).start()
    time.sleep(30)


def test_a_waiting_thread_with_a_clean_up_keeps_the_lock(hold, server, lock_name):
    holder = hold(waits_in_a_thread_that_would_clean_up)
    successor = Successor(server, lock_name)
    holder.kill_session()

    assert holder.last_tick() < successor.started_at()


def both_start_a_process_after_a_loss(pool_stays, work):
    """A stray thread does so as part of the old work, and the main thread after it has left the block."""
    left, children = threading.Event(), {}

    def stray():
        work.tick()
        left.wait()
        children["stray"] = subprocess.Popen(["sleep", "30"])

    pool = ThreadPoolExecutor(1)
    with suppress(LockLostError), another_hook(work) as hook, hook.lock(f"{work.name}.first"):
        pool.submit(stray)
        work.say("first", hook._session().main_id)
        time.sleep(30)
    children["main"] = subprocess.Popen(["sleep", "30"])
    if not pool_stays:
        pool.shutdown(wait=False)
    left.set()
    until((work.folder / "finish").exists)
    work.say("children", [children[who].poll() for who in ("stray", "main")])
    children["main"].kill()


@pytest.mark.parametrize("pool_stays", [True, False])
def test_a_process_that_a_stray_starts_is_killed_and_one_from_after_the_block_is_spared(
    hold, server, lock_name, pool_stays
):
    holder = hold(partial(both_start_a_process_after_a_loss, pool_stays))
    first = holder.heard("first")
    successor = Successor(server, f"{lock_name}.first")
    server.sql(f"KILL {first}")
    successor.started_at()
    (holder.folder / "finish").touch()

    # The children of a thread that has ended pass to the main thread, so then neither can be spared.
    assert holder.heard("children") == str([-signal.SIGKILL, None if pool_stays else -signal.SIGKILL])
