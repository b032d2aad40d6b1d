"""An interrupt that is swallowed comes again, and lands neither in a clean-up nor in the release."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from holders import owner

from airflow_provider_mysqllock._core.process import interrupts
from airflow_provider_mysqllock.errors import LockLostError
from airflow_provider_mysqllock.hooks import MySqlLockHook


def idle(seconds=20):
    """In short steps, since another thread's interrupt waits for a blocking call."""
    for _ in range(int(seconds * 100)):
        time.sleep(0.01)


@pytest.fixture
def lose(server, lock_name):
    """Kill the holder's session, and work until interrupted."""
    with server.connect() as admin:

        def lose(hook):
            admin.query(f"KILL {hook._session().main_id}")
            idle()

        yield lose


@pytest.fixture(params=["main thread", "other thread"])
def run(request):
    with ThreadPoolExecutor(1) as pool:
        yield (lambda work: work()) if request.param == "main thread" else (lambda work: pool.submit(work).result())


def in_a_bare_except(hook, lose):
    with suppress(BaseException):
        lose(hook)


def in_a_finalizer(hook, lose):
    class Finalized:
        def __del__(self):
            lose(hook)

    Finalized()


def lose_and_clean_up_in_sql(hook, lose):
    try:
        lose(hook)
    finally:
        hook.run("DO 1")


def with_the_error_of_its_clean_up(hook, lose):
    with suppress(Exception):
        lose_and_clean_up_in_sql(hook, lose)


def with_the_error_of_an_inner_lock(hook, lose):
    with suppress(Exception), hook.lock(f"inner.{hook._session().main_id}"):
        lose_and_clean_up_in_sql(hook, lose)


@pytest.mark.parametrize(
    "swallow", [in_a_bare_except, in_a_finalizer, with_the_error_of_its_clean_up, with_the_error_of_an_inner_lock]
)
def test_a_swallowed_interrupt_comes_again(conn_id, lock_name, monkeypatch, lose, run, swallow):
    monkeypatch.setattr(sys, "unraisablehook", sys.__unraisablehook__)  # pytest's keeps the exception.
    went_on = []

    def work():
        with MySqlLockHook(conn_id, lease=5) as hook, hook.lock(lock_name):
            swallow(hook, lose)
            idle()
            went_on.append(True)

    with pytest.raises(LockLostError):
        run(work)
    assert not went_on


def test_work_that_swallows_every_interrupt_gets_three(conn_id, lock_name, lose):
    finished = []

    def step(number):  # Nested, so that no interrupt can land between two steps.
        with suppress(BaseException):
            step(number - 1) if number > 1 else lose(hook)
            idle(20 if number <= 3 else 1)
            finished.append(number)

    with pytest.raises(LockLostError), MySqlLockHook(conn_id, lease=5) as hook, hook.lock(lock_name):
        step(4)
    assert finished == [4]


def test_work_that_swallows_the_interrupt_has_time_to_release(hook, server, lock_name, lose, run):
    def work():
        hook.acquire(lock_name)
        try:
            with_the_error_of_its_clean_up(hook, lose)
        finally:
            idle(0.02)
            hook.release(lock_name)

    with pytest.raises(LockLostError):
        run(work)
    assert not hook._locker.counts
    assert owner(server, lock_name) is None


def test_a_generator_that_the_swallowed_interrupt_kept_open_cleans_up(conn_id, lock_name, lose, run):
    cleaned = []

    def rows():
        try:
            yield
        finally:
            idle(0.6)  # Longer than the wait for the next interrupt.
            cleaned.append(True)

    def read(hook):
        unread = rows()
        next(unread)
        lose(hook)

    def work():
        with MySqlLockHook(conn_id, lease=5) as hook, hook.lock(lock_name):
            in_a_bare_except(hook, read)

    with pytest.raises(LockLostError):
        run(work)
    assert cleaned


def test_a_thread_that_enters_the_release_just_after_the_look_at_its_stack_is_spared(
    hook, server, lock_name, monkeypatch
):
    looked = threading.Event()
    is_shielded = interrupts._is_shielded

    def look_slowly(frame):
        answer = is_shielded(frame)
        looked.set()
        time.sleep(0.2)
        return answer

    def work():
        with hook.lock(lock_name):
            server.sql(f"KILL {hook._session().main_id}")
            looked.wait(20)

    monkeypatch.setattr(interrupts, "_is_shielded", look_slowly)
    with ThreadPoolExecutor(1) as pool:
        assert isinstance(pool.submit(work).exception(), LockLostError)


def test_an_interrupt_in_another_thread_is_no_successful_exit(hook, lock_name, lose):
    codes = []

    def work():
        with hook.lock(lock_name):
            try:
                lose(hook)
            except SystemExit as interrupt:
                codes.append(interrupt.code)
                raise

    with ThreadPoolExecutor(1) as pool:
        assert isinstance(pool.submit(work).exception(), LockLostError)
    assert codes == ["The work under a MySQL lock was told to stop."]
