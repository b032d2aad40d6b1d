"""The hook as a Python object: its copies and its engine."""

import copy
import gc
import pickle
import sys

import pytest
import sqlalchemy
from holders import owner

from airflow_provider_mysqllock.errors import LockError
from airflow_provider_mysqllock.hooks import MySqlLockHook
from airflow_provider_mysqllock.testing import fake_locks

ID = "SELECT CONNECTION_ID()"
COPIES = [copy.copy, copy.deepcopy, lambda hook: pickle.loads(pickle.dumps(hook))]


@pytest.mark.parametrize("duplicate", COPIES)
def test_a_copy_keeps_the_settings_and_has_a_session_of_its_own(conn_id, lock_name, duplicate):
    with MySqlLockHook(conn_id, lease=7) as hook, duplicate(hook) as unused:
        ours = hook.get_first(ID)
        with duplicate(hook) as used:
            assert len({ours, unused.get_first(ID), used.get_first(ID)}) == 3
            assert (unused.lease, used.lease) == (7, 7)
        with unused.lock(lock_name):
            assert not hook.acquire(lock_name)


@pytest.mark.parametrize("duplicate", COPIES)
def test_a_hook_that_holds_a_lock_is_not_copied(hook, lock_name, duplicate):
    with hook.lock(lock_name), pytest.raises(LockError, match="cannot be copied or pickled"):
        duplicate(hook)


def test_the_engine_takes_pool_options_and_names_its_database(hook, server):
    engine = hook.get_sqlalchemy_engine({"pool_size": 2, "max_overflow": 1, "pool_timeout": 5, "pool_pre_ping": True})

    assert (engine.url.database, engine.url.port, engine.url.password) == ("app", server.port, None)
    with engine.connect() as connection:
        assert connection.execute(sqlalchemy.text(ID)).one() == hook.get_first(ID)


def test_a_dropped_hook_that_holds_a_lock_keeps_that_and_no_row(conn_id, server, table, lock_name):
    hook = MySqlLockHook(conn_id)
    hook.acquire(lock_name)
    hook.get_conn().cursor().execute(f"INSERT INTO {table} VALUES (1)")
    locker = hook._locker
    del hook
    gc.collect()

    assert server.sql(f"SELECT * FROM {table} FOR UPDATE NOWAIT") == []
    assert owner(server, lock_name)
    locker.close()


def test_closing_a_hook_forgets_no_lock_that_another_thread_takes_meanwhile():
    taken = []

    def take_another(frame, event, arg):
        """It runs whenever a function of the hook returns, as another thread could."""
        if frame.f_globals["__name__"] != MySqlLockHook.__module__:
            return None
        if event == "return":
            taken.append(MySqlLockHook().lock(f"name{len(taken)}").__enter__())
        return take_another

    with fake_locks():
        hook, tracer = MySqlLockHook().__enter__(), sys.gettrace()
        sys.settrace(take_another)
        try:
            hook.__exit__(None, None, None)
        finally:
            sys.settrace(tracer)
        for lock in taken:
            lock.__exit__(None, None, None)
        assert taken
        assert [lock.names for lock in taken if hook.holder(lock.names[0])] == []
