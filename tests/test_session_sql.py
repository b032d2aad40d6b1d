"""The user's SQL runs on the session that holds the lock."""

import threading
from contextlib import suppress

import pymysql
import pytest
import sqlalchemy
from holders import owner

from airflow_provider_mysqllock.errors import LockError
from airflow_provider_mysqllock.hooks import MySqlLockHook
from devstack import servers

ID = "SELECT CONNECTION_ID()"


@pytest.fixture
def committed(server, table):
    return lambda: [n for (n,) in server.sql(f"SELECT n FROM {table} ORDER BY n")]


@pytest.mark.filterwarnings("ignore:pandas only supports")
def test_every_inherited_method_uses_the_session_and_leaves_it_open(hook, server, table, committed, lock_name):
    with hook.lock(lock_name):
        session = owner(server, lock_name)
        hook.run(f"INSERT INTO {table} VALUES (-CONNECTION_ID())", autocommit=True)
        hook.insert_rows(table, [(1,), (2,)], commit_every=1)
        hook.insert_rows(table, [(3,), (4,)], executemany=True)
        with hook.get_conn() as connection, connection.cursor() as cursor:
            cursor.execute(ID)
            connection.rollback()
            ids = [cursor.fetchone()[0]]
        with hook.get_sqlalchemy_engine().connect() as connection:
            ids.append(connection.scalar(sqlalchemy.text(ID)))
        ids += [hook.get_first(ID)[0], hook.get_records(ID)[0][0], hook.get_df(ID).iloc[0, 0]]
        ids += [chunk.iloc[0, 0] for chunk in hook.get_df_by_chunks(ID, chunksize=1)]

        assert ids == [session] * 6
        assert hook.test_connection()[0]
        assert [column["name"] for column in hook.inspector.get_columns(table)] == ["n"]
        assert owner(server, lock_name) == session
    assert committed() == [-session, 1, 2, 3, 4]


def test_bulk_load_uses_the_session(conn_id, server, table, committed, lock_name, tmp_path):
    (tmp_path / "rows").write_text("1\n2\n")
    server.sql("SET GLOBAL local_infile = ON")
    with MySqlLockHook(conn_id, local_infile=True) as hook, hook.lock(lock_name):
        hook.bulk_load(table, str(tmp_path / "rows"))
    assert committed() == [1, 2]


@pytest.mark.parametrize("method", ["bulk_load", "bulk_load_custom", "bulk_dump"])
def test_a_bulk_call_does_not_commit_another_connections_half(conn_id, server, table, committed, tmp_path, method):
    (tmp_path / "rows").write_text("2\n")
    server.sql("SET GLOBAL local_infile = ON")
    with MySqlLockHook(conn_id, local_infile=True) as hook, hook.get_conn() as connection:
        connection.cursor().execute(f"INSERT INTO {table} VALUES (1)")
        with pytest.raises(LockError, match="has uncommitted writes"):
            getattr(hook, method)(table, str(tmp_path / "rows"))
    assert committed() == []


def test_a_transaction_commits_or_rolls_back_whole_and_keeps_the_lock(hook, server, table, committed, lock_name):
    def write(first, *, fail):
        with hook.transaction() as cursor:
            cursor.execute(f"INSERT INTO {table} VALUES (%s)", [first])
            hook.run(f"INSERT INTO {table} VALUES ({first + 1})", autocommit=True)
            hook.insert_rows(table, [(first + 2,)])
            with hook.get_sqlalchemy_engine().begin() as connection:
                connection.execute(sqlalchemy.text(f"INSERT INTO {table} VALUES ({first + 3})"))
            assert committed() == []
            if fail:
                raise KeyError

    with hook.lock(lock_name):
        with pytest.raises(KeyError):
            write(10, fail=True)
        write(20, fail=False)
        assert owner(server, lock_name)
    assert committed() == [20, 21, 22, 23]


def test_an_inner_transaction_is_a_savepoint(hook, table, committed):
    with hook.transaction() as cursor:
        cursor.execute(f"INSERT INTO {table} VALUES (1)")
        with pytest.raises(pymysql.IntegrityError), hook.transaction():
            hook.insert_rows(table, [(2,), (1,)])
        with hook.transaction():
            hook.insert_rows(table, [(3,)])
    assert committed() == [1, 3]


def test_an_inner_block_that_fails_after_ddl_leaves_nothing_for_the_outer_commit(hook, table, committed):
    def write():
        with hook.transaction(), suppress(pymysql.IntegrityError), hook.transaction():
            hook.run(f"TRUNCATE {table}")  # This commits, and so drops the savepoint.
            hook.insert_rows(table, [(1,), (1,)])

    with pytest.raises(LockError, match="Nothing was committed"):
        write()
    assert committed() == []


def test_a_connection_that_is_closed_half_way_leaves_nothing_for_anothers_commit(hook, table, committed):
    connection = hook.get_conn()
    connection.cursor().execute(f"INSERT INTO {table} VALUES (1)")
    with suppress(KeyError), hook.get_conn() as other:
        other.cursor().execute(f"INSERT INTO {table} VALUES (2)")
        raise KeyError
    with pytest.raises(LockError, match="rolled back by a rollback elsewhere"):
        connection.commit()
    assert committed() == []


def test_a_call_that_fails_half_way_leaves_nothing_for_the_next_commit(hook, table, committed):
    with pytest.raises(pymysql.IntegrityError):
        hook.run([f"INSERT INTO {table} VALUES (1)"] * 2)
    hook.run(f"INSERT INTO {table} VALUES (2)")
    assert committed() == [2]


def test_an_error_in_a_later_statement_of_one_string_is_raised(hook, table, committed):
    with pytest.raises(pymysql.IntegrityError):
        hook.run(f"INSERT INTO {table} VALUES (1); INSERT INTO {table} VALUES (1)")
    hook.run(f"INSERT INTO {table} VALUES (2); INSERT INTO {table} VALUES (3)")
    assert committed() == [2, 3]


@pytest.mark.filterwarnings("ignore:pandas only supports")
def test_a_read_does_not_undo_another_connections_writes(hook, table, committed):
    connection = hook.get_conn()
    connection.cursor().execute(f"INSERT INTO {table} VALUES (1)")
    hook.get_df("SELECT 1")
    connection.commit()
    assert committed() == [1]


def test_nothing_uncommitted_can_commit_after_the_release(hook, table, committed, lock_name):
    with hook.lock(lock_name):
        connection = hook.get_conn()
        connection.cursor().execute(f"INSERT INTO {table} VALUES (1)")
    hook.run("SELECT 1")
    with pytest.raises(LockError, match="rolled back by the release"):
        connection.commit()
    assert committed() == []


def test_a_transaction_that_outlives_its_lock_fails(hook, table, committed, lock_name):
    def work():
        hook.acquire(lock_name)
        with hook.transaction() as cursor:
            cursor.execute(f"INSERT INTO {table} VALUES (1)")
            hook.release(lock_name)
            cursor.execute(f"INSERT INTO {table} VALUES (2)")

    with pytest.raises(LockError, match="rolled back by the release"):
        work()
    hook.run("SELECT 1")
    assert committed() == []


def test_a_lock_is_not_taken_under_an_older_snapshot(hook, table, lock_name):
    with hook.transaction(), pytest.raises(LockError, match="inside an open transaction"):
        hook.acquire(lock_name)
    connection = hook.get_conn()
    connection.cursor().execute(f"SELECT * FROM {table}")
    with pytest.raises(LockError, match="inside an open transaction"):
        hook.acquire(lock_name)
    connection.close()
    assert hook.acquire(lock_name)


def test_ping_never_reconnects(hook, server):
    connection = hook.get_conn()
    server.sql(f"KILL {hook.get_first(ID)[0]}")
    with pytest.raises((pymysql.OperationalError, LockError)):
        connection.ping(reconnect=True)


@pytest.mark.parametrize("autocommit", [False, True])
def test_a_read_does_not_commit_another_connections_half(hook, table, committed, autocommit):
    connection = hook.get_conn()
    connection.cursor().execute(f"INSERT INTO {table} VALUES (1)")
    hook.run("/* a read */ SELECT 1", autocommit=autocommit)
    with pytest.raises(LockError, match="has uncommitted writes"):
        hook.run(f"INSERT INTO {table} VALUES (2)", autocommit=autocommit)
    connection.rollback()
    assert committed() == []


def test_a_write_that_reports_no_rows_is_not_undone_by_another_connections_close(hook, table, committed):
    hook.run(f"CREATE PROCEDURE p{table}() BEGIN INSERT INTO {table} VALUES (1); DELETE FROM {table} WHERE n = 0; END")
    connection = hook.get_conn()
    connection.cursor().execute(f"CALL p{table}()")
    hook.get_conn().close()
    connection.commit()
    assert committed() == [1]


def test_another_threads_commit_is_not_lost_in_a_transaction_that_rolls_back(hook, table, committed):
    def write():
        with hook.get_conn() as connection:
            connection.cursor().execute(f"INSERT INTO {table} VALUES (2)")
            connection.commit()

    thread = threading.Thread(target=write)
    with suppress(KeyError), hook.transaction() as cursor:
        cursor.execute(f"INSERT INTO {table} VALUES (1)")
        thread.start()
        thread.join(0.2)
        raise KeyError
    thread.join()
    assert committed() == [2]


def test_a_transaction_that_the_server_rolled_back_does_not_commit_its_second_half(make_conn):
    def write():
        with hook.transaction() as cursor:
            cursor.execute("SET innodb_lock_wait_timeout = 0")
            cursor.execute("INSERT INTO t VALUES (1)")
            with suppress(pymysql.OperationalError):
                cursor.execute("INSERT INTO t VALUES (2)")
            cursor.execute("INSERT INTO t VALUES (3)")

    with servers.mysql(options=["--innodb-rollback-on-timeout"]) as server, server.connect() as other:
        server.sql("CREATE TABLE t (n INT PRIMARY KEY)")
        other.begin()
        other.cursor().execute("INSERT INTO t VALUES (2)")
        with MySqlLockHook(make_conn(server)) as hook, pytest.raises(LockError, match="rolled back by the server"):
            write()
        assert server.sql("SELECT * FROM t") == []


@pytest.mark.filterwarnings("ignore:Previous unbuffered")
def test_a_stream_that_is_cut_short_does_not_look_finished(hook):
    cursor = hook.get_conn().cursor(pymysql.cursors.SSCursor)
    cursor.execute("SELECT 1 UNION SELECT 2")
    cursor.fetchone()
    hook.run("SELECT 3")
    with pytest.raises(LockError, match="rows were dropped"):
        cursor.fetchone()
