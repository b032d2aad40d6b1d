"""The fencing token, and the wait on a server that has only just taken over."""

import logging
import os
import subprocess
import time

import pytest
from waiters import Waiter

from airflow_provider_mysqllock.errors import LockError
from airflow_provider_mysqllock.hooks import MySqlLockHook, get_current_lock
from devstack import servers

DELAY = "AIRFLOW__MYSQLLOCK__FAILOVER_DELAY"


def childs_token():
    return subprocess.check_output(["/bin/sh", "-c", "echo $MYSQL_LOCK_FENCING_TOKEN"], text=True).strip()


def test_the_token_rises_with_every_hold_whatever_the_sessions_time_zone(server, make_conn, lock_name):
    tokens, conn_id = [], make_conn(server, user="nogrants")
    for zone in ("+13:00", "-11:00"):
        with MySqlLockHook(conn_id, init_command=f"SET time_zone='{zone}'") as hook:
            for names, max_holders in [(lock_name, 1), (lock_name, None), ([lock_name, f"{lock_name}.2"], 3)] * 10:
                with hook.lock(names, max_holders=max_holders):
                    tokens.append(get_current_lock().fencing_token)

    assert tokens == sorted(set(tokens))
    assert all(type(token) is int and 0 < token < 2**63 for token in tokens)
    assert tokens[-1] / 1e6 == pytest.approx(time.time(), abs=60)


def test_a_waiter_gets_its_token_at_the_grant(hook, conn_id, lock_name):
    with hook.lock(f"{lock_name}.2"):
        waiter = Waiter(conn_id, [lock_name, f"{lock_name}.2"])
        with hook.lock(lock_name, 0.3) as later:
            pass
    assert waiter.held().lock.fencing_token > later.fencing_token
    assert waiter.finish() is None


def test_children_get_the_innermost_locks_token(hook, lock_name):
    with hook.lock(lock_name) as outer:
        with hook.lock(lock_name) as again:
            assert again.fencing_token == outer.fencing_token
        with hook.lock(f"{lock_name}.2") as inner:
            assert childs_token() == str(inner.fencing_token)
        assert childs_token() == str(outer.fencing_token)
    assert "MYSQL_LOCK_FENCING_TOKEN" not in os.environ


def test_a_lock_that_is_not_held_has_no_token():
    with pytest.raises(LockError, match="only once it is held"):
        MySqlLockHook().lock("name").fencing_token  # noqa: B018


@pytest.mark.parametrize("value", ["soon", "-1", "0.5"])
def test_a_wrong_failover_delay_is_refused(mysql, make_conn, monkeypatch, value):
    monkeypatch.setenv(DELAY, value)
    with pytest.raises(ValueError, match=r"\[mysqllock\] failover_delay must be"):
        MySqlLockHook(make_conn(mysql)).acquire("name")


@pytest.mark.slow
def test_no_work_starts_on_a_young_server_and_that_wait_is_not_busy(server, make_conn, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "airflow_provider_mysqllock")
    with getattr(servers, server.flavor)() as young:
        conn_id = make_conn(young, user="nogrants")
        with MySqlLockHook(conn_id) as hook, hook.lock("name") as before:
            old_token = before.fencing_token
        young.stop(crash=True)
        stopped_at = time.monotonic()
        young.start()
        delay = round(time.monotonic() - stopped_at) + 5  # The server's start counts, however long it takes.
        monkeypatch.setenv(DELAY, f" {delay} ")
        with MySqlLockHook(conn_id) as hook, hook.lock("name", timeout=0) as after:
            assert time.monotonic() - stopped_at >= delay
        assert after.fencing_token > old_token
        assert "failover_delay sets this time; 0 turns it off" in caplog.text

        if server.flavor == "mysql":
            monkeypatch.setenv(DELAY, "4")
            young.sql("SET GLOBAL read_only = ON")
            promoted_at = time.monotonic()
            young.sql("SET GLOBAL read_only = OFF")
            with MySqlLockHook(conn_id) as hook, hook.lock("name"):
                assert time.monotonic() - promoted_at >= 4
            assert "The MySQL server became writable" in caplog.text
