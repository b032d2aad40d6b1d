"""Taking and releasing locks through the hook."""

import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pendulum
import pytest
from holders import is_waited_for, owner

from airflow_provider_mysqllock._core.lock.names import parse_name
from airflow_provider_mysqllock.errors import LockBusyError, LockError
from airflow_provider_mysqllock.hooks import MySqlLockHook, get_current_lock
from devstack.wait import until


@pytest.fixture
def stranger(server):
    """Runs SQL on another client's session, and gives the first value."""
    with server.connect(user="app", password=server.passwords["app"]) as connection:

        def ask(sql, *args):
            with connection.cursor() as cursor:
                cursor.execute(sql, args)
                return cursor.fetchone()[0]

        yield ask


def test_a_plain_client_and_the_hook_exclude_each_other(hook, stranger, lock_name):
    with hook.lock(lock_name):
        assert stranger("SELECT GET_LOCK(%s, 0)", lock_name) == 0
    assert stranger("SELECT GET_LOCK(%s, 0)", lock_name) == 1
    assert hook.acquire(lock_name) is False
    with pytest.raises(LockBusyError, match=r"held by MySQL connection \d+.*app") as raised:
        hook.lock(lock_name).__enter__()
    assert raised.value.lock_name == lock_name


def test_holder_says_who_has_the_lock(hook, stranger, lock_name):
    assert hook.holder(lock_name) is None
    stranger("SELECT GET_LOCK(%s, 0)", lock_name)
    holder = hook.holder(lock_name)
    assert (holder.connection_id, holder.user) == (stranger("SELECT CONNECTION_ID()"), "app")


def test_a_killed_wait_is_an_error_and_never_busy(hook, server, stranger, lock_name):
    stranger("SELECT GET_LOCK(%s, 0)", lock_name)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(hook.acquire, [lock_name, "a", "b", "c"], 30)
        server.sql(f"KILL QUERY {until(lambda: is_waited_for(server, lock_name))[0]}")
        with pytest.raises(LockError, match="gave NULL" if server.flavor == "mariadb" else "1317") as raised:
            waiting.result()
    assert type(raised.value) is LockError
    assert not any(owner(server, name) for name in "abc")


@pytest.mark.parametrize("timeout", [0.3, "0.3", " 0.3 ", timedelta(seconds=0.3), pendulum.duration(milliseconds=300)])
def test_a_fraction_of_a_second_is_waited_in_full(hook, stranger, lock_name, timeout):
    stranger("SELECT GET_LOCK(%s, 0)", lock_name)
    hook.holder(lock_name)
    started = time.monotonic()
    assert hook.acquire(lock_name, timeout) is False
    assert 0.3 <= time.monotonic() - started < 1  # MySQL by itself would wait 0 s or 1 s.


@pytest.mark.parametrize("timeout", [None, -1, "-1", timedelta(seconds=-1), float("inf"), 10**12])
def test_a_wait_without_limit_ends_with_the_lock(hook, server, stranger, lock_name, timeout):
    stranger("SELECT GET_LOCK(%s, 0)", lock_name)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(hook.acquire, lock_name, timeout)
        until(lambda: is_waited_for(server, lock_name))
        stranger("SELECT RELEASE_LOCK(%s)", lock_name)
        assert waiting.result() is True


@pytest.mark.parametrize("timeout", ["soon", "", True, float("nan"), [3]])
def test_a_bad_timeout_is_refused(timeout):
    with pytest.raises(ValueError, match="timeout must be a number of seconds"):
        MySqlLockHook().lock("name", timeout)


def test_limits_on_statements_do_not_change_the_answer(server, conn_id, stranger, lock_name):
    limit = "max_statement_time=0.1" if server.flavor == "mariadb" else "max_execution_time=100"
    with MySqlLockHook(conn_id, init_command=f"SET sql_select_limit=0, {limit}") as hook:
        with hook.lock(lock_name):
            assert stranger("SELECT GET_LOCK(%s, 0)", lock_name) == 0
        stranger("SELECT GET_LOCK(%s, 0)", lock_name)
        assert hook.acquire(lock_name, 0.4) is False


@pytest.mark.parametrize("inner", [str, str.upper])
def test_a_nested_lock_is_held_until_the_outer_one_ends(hook, conn_id, server, lock_name, inner):
    with hook.lock(lock_name) as outer:
        with hook.lock([inner(lock_name), f"{lock_name}.2"]) as nested:
            assert get_current_lock() is nested
        assert get_current_lock() is outer
        assert outer.names == [lock_name]
        assert owner(server, f"{lock_name}.2") is None
        with MySqlLockHook(conn_id) as other:
            assert other.acquire(inner(lock_name)) is False
    assert hook.holder(lock_name) is None
    with pytest.raises(LockError, match="No MySQL lock is held"):
        get_current_lock()


def test_a_list_is_taken_whole_or_not_at_all(hook, server, stranger, lock_name):
    names = [f"{lock_name}.{n}" for n in range(5)]
    for busy in names:
        stranger("SELECT GET_LOCK(%s, 0)", busy)
        assert hook.acquire(names) is False
        assert [name for name in names if hook.holder(name)] == [busy]
        stranger("SELECT RELEASE_LOCK(%s)", busy)
    with hook.lock([*names, names[0]]):
        assert all(owner(server, name) for name in names)
    assert not any(map(hook.holder, names))


def test_lists_in_any_order_and_case_neither_deadlock_nor_overlap(conn_id, lock_name):
    inside = dict.fromkeys("abcd", 0)

    def contend(seed):
        rng = random.Random(seed)
        with MySqlLockHook(conn_id) as hook:
            for _ in range(25):
                keys = rng.sample("abcd", 3)
                with hook.lock([lock_name + rng.choice([key, key.upper()]) for key in keys], timeout=30):
                    before = {key: inside[key] for key in keys}
                    time.sleep(0.001)
                    inside.update({key: count + 1 for key, count in before.items()})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(contend, range(4)))
    assert sum(inside.values()) == 4 * 25 * 3


def test_a_held_marker_is_busy_too(hook, server, stranger, lock_name):
    stranger("SELECT GET_LOCK(%s, 0)", parse_name(lock_name).companion("work"))
    assert hook.acquire(lock_name, 0.05) is False
    assert owner(server, lock_name) is None


def test_an_interrupt_while_waiting_leaves_nothing_held(hook, server, stranger, lock_name):
    def interrupt():
        until(lambda: is_waited_for(server, lock_name))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    stranger("SELECT GET_LOCK(%s, 0)", lock_name)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        hook.acquire([lock_name, "a", "b", "c"], timeout=30)
    signal.signal(signal.SIGINT, previous)
    stranger("SELECT RELEASE_LOCK(%s)", lock_name)

    assert not any(owner(server, name) for name in (lock_name, "a", "b", "c"))
    assert hook.acquire(lock_name)


def test_the_works_exception_passes_through_and_the_lock_is_released(hook, server, lock_name):
    with pytest.raises(ZeroDivisionError), hook.lock(lock_name):
        divmod(1, 0)
    assert owner(server, lock_name) is None


def test_releasing_what_was_never_taken_is_an_error(hook, lock_name):
    with pytest.raises(LockError, match="does not hold"):
        hook.release(lock_name)


def test_closing_the_hook_releases_everything(conn_id, server, lock_name):
    with MySqlLockHook(conn_id) as hook:
        assert hook.acquire(lock_name)
        assert hook.acquire(lock_name)
    assert owner(server, lock_name) is None
    hook.close()
    with hook, hook.lock(lock_name):
        assert owner(server, lock_name)


def test_entering_or_closing_the_hook_inside_its_lock_does_not_release_it(conn_id, server, lock_name):
    with MySqlLockHook(conn_id) as hook, hook.lock(lock_name):
        with get_current_lock().hook as same:
            same.run("SELECT 1")
        with pytest.raises(LockError, match="cannot be closed inside its own lock"):
            hook.close()
        assert owner(server, lock_name)
