"""Several handles share the session's one transaction, and none may spoil another's work in silence."""

import gc
from contextlib import suppress

import pymysql
import pytest
import sqlalchemy

from airflow_provider_mysqllock.errors import LockError
from airflow_provider_mysqllock.hooks import MySqlLockHook
from devstack.wait import until

pytestmark = pytest.mark.filterwarnings("ignore:pandas only supports")


@pytest.fixture
def table(server, table):
    server.sql(f"INSERT INTO {table} VALUES (1)")
    return table


@pytest.fixture
def committed(server, table):
    return lambda: [n for (n,) in server.sql(f"SELECT n FROM {table} ORDER BY n")]


@pytest.fixture
def is_locked(server, table):
    def is_locked():
        try:
            server.sql(f"SELECT n FROM {table} FOR UPDATE NOWAIT")
        except pymysql.OperationalError:
            return True
        return False

    return is_locked


def count(hook, table):
    return hook.get_first(f"SELECT COUNT(*) FROM {table}")[0]


def read_in_every_way(hook, table):
    sql = f"SELECT n FROM {table}"
    hook.get_first(sql)
    hook.run(sql, autocommit=True)
    hook.get_df(sql)
    hook.get_conn().close()
    with hook.get_sqlalchemy_engine().begin() as connection:
        connection.execute(sqlalchemy.text(sql))
    for end in ("commit", "rollback"):
        with hook.get_conn() as connection:
            connection.cursor().execute(sql)
            getattr(connection, end)()


@pytest.mark.parametrize("clause", ["FOR UPDATE", "lock in\nshare mode"])
def test_rows_stay_locked_across_other_calls(hook, table, committed, is_locked, clause):
    connection = hook.get_conn()
    connection.cursor().execute(f"SELECT n FROM {table} {clause}")
    read_in_every_way(hook, table)
    with pytest.raises(LockError, match="has row locks"):
        hook.run(f"INSERT INTO {table} VALUES (3)")
    with pytest.raises(LockError, match="has row locks"), hook.transaction():
        pass
    assert is_locked()

    connection.cursor().execute(f"UPDATE {table} SET n = 2")
    connection.commit()
    assert committed() == [2]
    assert not is_locked()


def test_rows_that_sqlalchemy_locked_stay_locked(hook, table, is_locked):
    with hook.get_sqlalchemy_engine().begin() as connection:
        connection.execute(sqlalchemy.text(f"SELECT n FROM {table} FOR UPDATE"))
        read_in_every_way(hook, table)
        assert is_locked()
    assert not is_locked()


@pytest.mark.parametrize("how", ["function", "serializable"])
def test_rows_that_a_plain_select_locked_stay_locked(hook, server, table, is_locked, how):
    server.sql(
        f"CREATE FUNCTION f{table}() RETURNS INT DETERMINISTIC "
        f"BEGIN DECLARE x INT; SELECT n INTO x FROM {table} FOR UPDATE; RETURN x; END"
    )
    if how == "serializable":
        hook.run("SET SESSION TRANSACTION ISOLATION LEVEL SERIALIZABLE")
    cursor = hook.get_conn().cursor()
    cursor.execute(f"SELECT f{table}()" if how == "function" else f"SELECT n FROM {table}")
    with pytest.raises(LockError, match="Another connection"):
        hook.run(f"INSERT INTO {table} VALUES (3)")
    assert is_locked()


def test_a_snapshot_outlasts_other_reads(hook, server, table):
    cursor = hook.get_conn().cursor()
    cursor.execute(f"SELECT n FROM {table}")
    server.sql(f"INSERT INTO {table} VALUES (2)")
    read_in_every_way(hook, table)
    assert cursor.execute(f"SELECT n FROM {table}") == 1


@pytest.mark.parametrize("autocommit", [False, True])
@pytest.mark.parametrize("write", ["INSERT INTO {0} VALUES (2)", "SELECT f{0}()"])
def test_a_plain_reader_neither_blocks_nor_loses_the_hooks_writes(hook, server, table, committed, write, autocommit):
    server.sql(
        f"CREATE FUNCTION f{table}() RETURNS INT DETERMINISTIC BEGIN INSERT INTO {table} VALUES (2); RETURN 1; END"
    )
    cursor = hook.get_conn().cursor()
    cursor.execute(f"SELECT n FROM {table}")
    hook.run(write.format(table), autocommit=autocommit)
    assert committed() == [1, 2]


def test_rows_can_be_written_while_chunks_are_read(hook, table, committed):
    for chunk in hook.get_df_by_chunks(f"SELECT n + 1 FROM {table} UNION SELECT 3", chunksize=1):
        hook.insert_rows(table, [(int(chunk.iloc[0, 0]),)])
    assert committed() == [1, 2, 3]


@pytest.mark.parametrize("also", ["SELECT 1", "SELECT n FROM {} WHERE n = 1 FOR UPDATE", "INSERT INTO {} VALUES (9)"])
def test_a_dropped_connection_leaves_no_stale_snapshot(hook, server, table, is_locked, lock_name, also):
    def read_and_drop():
        cursor = hook.get_conn().cursor()
        cursor.execute(f"SELECT n FROM {table}")
        cursor.execute(also.format(table))

    read_and_drop()
    server.sql(f"INSERT INTO {table} VALUES (-1)")
    assert hook.get_records(f"SELECT n FROM {table} ORDER BY n") == ((-1,), (1,))
    assert not is_locked()
    read_and_drop()
    server.sql(f"INSERT INTO {table} VALUES (-2)")
    assert list(hook.get_df(f"SELECT n FROM {table} ORDER BY n").n) == [-2, -1, 1]
    read_and_drop()
    assert hook.acquire(lock_name)


def test_a_dropped_connections_writes_are_committed_or_missed_aloud(hook, table, committed):
    hook.get_conn().cursor().execute(f"INSERT INTO {table} VALUES (2)")
    hook.get_conn().cursor().execute(f"INSERT INTO {table} VALUES (3)")
    hook.get_conn().commit()
    hook.get_conn().cursor().execute(f"INSERT INTO {table} VALUES (4)")
    hook.run(f"INSERT INTO {table} VALUES (5)")
    with pytest.raises(LockError, match="was dropped"):
        hook.get_conn().commit()
    assert committed() == [1, 2, 3, 5]


@pytest.mark.parametrize("end", ["COMMIT", "ROLLBACK"])
def test_a_write_is_refused_once_another_connection_has_freed_its_rows(hook, table, committed, end):
    connection = hook.get_conn()
    connection.cursor().execute(f"SELECT n FROM {table} FOR UPDATE")
    getattr(hook.get_conn(), end.lower())()
    with pytest.raises(LockError, match=f"freed by a {end.lower()} elsewhere"):
        connection.cursor().execute(f"UPDATE {table} SET n = 2")

    connection.cursor().execute(f"SELECT n FROM {table} FOR UPDATE")
    connection.cursor().execute(f"UPDATE {table} SET n = 3")
    connection.commit()
    assert committed() == [3]


def test_a_rollback_sent_as_sql_is_noticed_by_another_writer(hook, table):
    connection = hook.get_conn()
    connection.cursor().execute(f"INSERT INTO {table} VALUES (2)")
    hook.get_conn().cursor().execute("ROLLBACK")
    with pytest.raises(LockError, match="rolled back by a rollback elsewhere"):
        connection.commit()


def test_a_dropped_hook_frees_its_row_locks(conn_id, table, committed, is_locked):
    MySqlLockHook(conn_id).get_conn().cursor().execute(f"UPDATE {table} SET n = 2")
    gc.collect()
    until(lambda: not is_locked(), timeout=10)
    assert committed() == [1]


@pytest.mark.parametrize("server", ["mariadb"], indirect=True)
@pytest.mark.parametrize("cursor_class", [pymysql.cursors.Cursor, pymysql.cursors.SSCursor])
def test_a_snapshot_conflict_in_an_inner_block_fails_the_outer(hook, server, table, committed, cursor_class):
    def write():
        with hook.transaction():
            hook.run(f"INSERT INTO {table} VALUES (10)")
            count(hook, table)
            server.sql(f"INSERT INTO {table} VALUES (2)")
            with pytest.raises(pymysql.OperationalError, match="1020"), hook.transaction():
                lock_all_rows()
            hook.run(f"INSERT INTO {table} VALUES (11)")

    def lock_all_rows():
        with hook.get_conn().cursor(cursor_class) as cursor:
            cursor.execute(f"SELECT n FROM {table} FOR UPDATE")
            cursor.fetchall()

    hook.run("SET innodb_snapshot_isolation = ON")
    with pytest.raises(LockError, match=r"rolled back by the server \(Record has changed"):
        write()
    assert committed() == [1, 2]


def test_a_procedure_that_rolls_back_and_fails_fails_the_block(hook, table, committed):
    def write():
        with hook.transaction() as cursor:
            cursor.execute(f"INSERT INTO {table} VALUES (2)")
            with suppress(pymysql.Error):
                cursor.execute(f"CALL p{table}()")
            cursor.execute(f"INSERT INTO {table} VALUES (3)")

    hook.run(f"CREATE PROCEDURE p{table}() BEGIN ROLLBACK; SIGNAL SQLSTATE '45000'; END")
    with pytest.raises(LockError, match="rolled back by the server"):
        write()
    assert committed() == [1]


@pytest.mark.parametrize(
    "statements",
    [["INSERT INTO {} VALUES (1)"], ["nonsense"], ["CREATE TABLE {} (n INT)"], ["ANALYZE TABLE {}", "nonsense"]],
)
def test_an_error_that_undoes_nothing_does_not_fail_the_commit(hook, table, committed, statements):
    with hook.transaction() as cursor:
        cursor.execute(f"INSERT INTO {table} VALUES (2)")
        for sql in statements:
            with suppress(pymysql.Error):
                cursor.execute(sql.format(table))
        cursor.execute(f"INSERT INTO {table} VALUES (3)")
    assert committed() == [1, 2, 3]


@pytest.mark.parametrize("server", ["mariadb"], indirect=True)
def test_transactions_work_in_oracle_mode(conn_id, table, committed, lock_name):
    with MySqlLockHook(conn_id, init_command="SET sql_mode=ORACLE") as hook, hook.lock(lock_name, timeout=1):
        with hook.transaction():
            hook.insert_rows(table, [(2,)])
            with pytest.raises(pymysql.IntegrityError), hook.transaction():
                hook.insert_rows(table, [(3,), (1,)])
        with hook.get_conn() as connection:
            connection.begin()
            connection.cursor().execute(f"INSERT INTO {table} VALUES (4)")
    assert committed() == [1, 2]
