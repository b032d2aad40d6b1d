"""Whatever charset or settings the user's SQL runs under, text stays text and the lease stays in force."""

import time
from contextlib import suppress
from pathlib import PurePosixPath

import pymysql
import pytest
from holders import owner
from pymysql.charset import charset_by_name

from airflow_provider_mysqllock._core.mysql.endpoint import safe_charset
from airflow_provider_mysqllock.errors import LockError
from airflow_provider_mysqllock.hooks import MySqlLockHook
from airflow_provider_mysqllock.serials import SerialNumbers
from devstack.wait import until

TEXTS = ["¥100", "¥');SELECT ('", "\u203e\uff3c\u301c", "表'", "€\\'", "é", "😀"]


@pytest.fixture
def texts(server, table):
    server.sql(f"ALTER TABLE {table} ADD t VARCHAR(40), ADD b BLOB")
    return table


def test_text_is_stored_as_typed_or_refused_under_every_charset(server, make_conn, texts):
    for charset, *_ in server.sql("SHOW CHARACTER SET"):
        if not charset_by_name(charset):
            continue
        with MySqlLockHook(make_conn(server, charset=charset), log_sql=False) as hook:
            stored = []
            for n, text in enumerate(TEXTS):
                with suppress(UnicodeEncodeError, pymysql.DataError):
                    hook.insert_rows(texts, [(n, text)], ["n", "t"], executemany=bool(n % 2))
                    stored.append((text,))
            assert server.sql(f"SELECT t FROM {texts} ORDER BY n") == stored, charset
            assert len(stored) == len(TEXTS) or safe_charset(charset) != "utf8mb4", charset
            hook.run(f"INSERT INTO {texts} (n, b) VALUES (-1, %s)", parameters=[b"\xbf'\x95\\"])
            assert server.sql(f"SELECT b FROM {texts} WHERE n = -1") == [(b"\xbf'\x95\\",)], charset
        server.sql(f"DELETE FROM {texts}")


def test_python_and_the_server_agree_on_each_one_byte_charset_that_is_used(server):
    used = [name for name, *_, width in server.sql("SHOW CHARACTER SET") if width == 1 and safe_charset(name) == name]
    assert "latin1" in used
    for charset in used:
        encoding = charset_by_name(charset).encoding
        text = bytes(range(256)).decode(encoding, "ignore")
        assert server.sql(f"SELECT CONVERT(_{charset} X'{text.encode(encoding).hex()}' USING utf8mb4)") == [(text,)]


@pytest.mark.parametrize("charset", ["sjis", "ujis"])
def test_a_serials_row_keeps_its_yen_sign(server, make_conn, texts, charset):
    server.sql(f"ALTER TABLE {texts} ADD number VARCHAR(20) UNIQUE")
    with MySqlLockHook(make_conn(server, charset=charset)) as hook:
        SerialNumbers(table=texts, column="number", pattern="A-{n}").insert(hook, {"n": 1, "t": "¥100"})
    assert server.sql(f"SELECT t FROM {texts}") == [("¥100",)]


@pytest.mark.parametrize("how", ["statement", "init_command", "method"])
def test_text_stays_text_after_the_work_changes_the_charset(conn_id, server, texts, how):
    with MySqlLockHook(conn_id, init_command="SET NAMES sjis" if how == "init_command" else None) as hook:
        if how == "statement":
            hook.run("SET NAMES gbk")
        elif how == "method":
            hook.get_conn().set_character_set("sjis")
        hook.insert_rows(texts, enumerate(TEXTS), ["n", "t"])
        assert [text for (text,) in hook.get_records(f"SELECT t FROM {texts} ORDER BY n")] == TEXTS
    assert [text for (text,) in server.sql(f"SELECT t FROM {texts} ORDER BY n")] == TEXTS


def test_the_work_may_choose_its_collation_and_a_longer_write_timeout(hook):
    hook.run(["SET NAMES utf8mb4 COLLATE utf8mb4_bin", "SET net_write_timeout = 7000"])
    assert hook.get_first("SELECT @@collation_connection, @@net_write_timeout") == ("utf8mb4_bin", 7000)


def test_text_in_a_list_or_an_object_stays_text_without_backslash_escapes(hook):
    text = "a\\' OR 1 -- "
    hook.run("SET sql_mode = 'NO_BACKSLASH_ESCAPES'")
    row = hook.get_first("SELECT CONCAT%s, %s", parameters=[[text, "b"], PurePosixPath(text)])
    assert row == (text + "b", text)


RAISE = "SET SESSION wait_timeout = 28800"


@pytest.mark.parametrize(
    ("definition", "use"),
    [
        (None, RAISE),
        (None, f"{RAISE}; SELECT 1"),
        (f"PROCEDURE r{{0}}() BEGIN {RAISE}; SELECT 1; END", "CALL r{0}()"),
        (f"PROCEDURE r{{0}}() BEGIN {RAISE}; SIGNAL SQLSTATE '45000'; END", "CALL r{0}()"),
        (f"FUNCTION r{{0}}() RETURNS INT DETERMINISTIC BEGIN {RAISE}; RETURN 1; END", "SELECT r{0}()"),
        (f"TRIGGER r{{0}} BEFORE INSERT ON {{0}} FOR EACH ROW {RAISE}", "INSERT INTO {0} VALUES (1)"),
    ],
    ids=["statement", "two statements", "procedure", "failing procedure", "function", "trigger"],
)
def test_a_change_of_wait_timeout_is_undone(conn_id, server, table, definition, use):
    if definition:
        server.sql(f"CREATE {definition.format(table)}")
    with MySqlLockHook(conn_id, lease=77) as hook:
        with suppress(pymysql.OperationalError):
            hook.run(use.format(table))
        if server.flavor == "mariadb" and use.startswith("SELECT"):  # It tells of this one only at a heartbeat.
            hook._session().main.heartbeat(10)
        assert hook.get_first("SELECT @@wait_timeout") == (77,)


def test_a_silent_network_frees_the_lock_after_a_lease_whatever_the_work_set(server, network, make_conn, lock_name):
    def work():
        with MySqlLockHook(make_conn(server, port=network.port), lease=3) as hook, hook.lock(lock_name):
            hook.run(RAISE)
            if server.flavor == "mariadb":
                hook.run("SET SESSION idle_transaction_timeout = 28800")
            with hook.transaction():
                network.partition()
                time.sleep(30)

    with pytest.raises(LockError, match="stopped answering"):
        work()
    until(lambda: owner(server, lock_name) is None, timeout=10)


def test_a_heartbeat_leaves_what_the_last_statement_reported(hook, table):
    cursor, heartbeat = hook.get_conn().cursor(), hook._session().main.heartbeat
    cursor.execute(f"INSERT IGNORE INTO {table} VALUES (1), (2), (2)")
    heartbeat(10)
    cursor.execute("SELECT ROW_COUNT(), @@warning_count")
    assert cursor.fetchone() == (2, 1)
    cursor.execute(f"SELECT SQL_CALC_FOUND_ROWS n FROM {table} LIMIT 1")
    heartbeat(10)
    cursor.execute("SELECT FOUND_ROWS()")
    assert cursor.fetchone() == (2,)
    with pytest.raises(pymysql.IntegrityError):
        cursor.execute(f"INSERT INTO {table} VALUES (1)")
    heartbeat(10)
    assert cursor.execute("SHOW ERRORS") == 1


def test_a_heartbeat_does_not_use_up_the_next_transactions_mode(hook, table):
    cursor = hook.get_conn().cursor()
    cursor.execute("SET TRANSACTION READ ONLY")
    hook._session().main.heartbeat(10)
    with pytest.raises(pymysql.OperationalError, match="READ ONLY"):
        cursor.execute(f"INSERT INTO {table} VALUES (1)")
