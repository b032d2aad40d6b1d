"""What serial numbers keep on the server. Other releases read it, so a change here needs a migration."""

import hashlib
import zlib

import pytest

from airflow_provider_mysqllock._core.lock.names import digest
from airflow_provider_mysqllock.hooks import MySqlLockHook
from airflow_provider_mysqllock.serials import SerialNumberError, SerialNumbers


@pytest.fixture
def hook(server, conn_id):
    server.sql("CREATE TABLE pinned (No VARCHAR(40) UNIQUE, ref INT, INDEX (ref))")
    with MySqlLockHook(conn_id) as hook:
        yield hook
    server.sql("DROP TABLE IF EXISTS pinned, pinned_counters")


def pinned(**options):
    return SerialNumbers(table="pinned", column="NO", pattern="é{{b}}-{n:04d}/x", **options)


def test_the_counter_table_has_these_columns_and_this_key(server, hook):
    pinned(counter_table="pinned_counters").insert(hook, {})
    where = "WHERE table_schema='app' AND table_name='pinned_counters'"
    assert server.sql(
        "SELECT column_name, data_type, character_maximum_length, is_nullable "
        f"FROM information_schema.columns {where} ORDER BY ordinal_position"
    ) == [
        ("table_name", "varbinary", 400, "NO"),
        ("column_name", "varbinary", 200, "NO"),
        ("series", "varbinary", 1100, "NO"),
        ("last_number", "bigint", None, "NO"),
    ]
    assert server.sql(
        f"SELECT index_name, column_name FROM information_schema.statistics {where} ORDER BY seq_in_index"
    ) == [("PRIMARY", "table_name"), ("PRIMARY", "column_name"), ("PRIMARY", "series")]
    assert server.sql(f"SELECT engine FROM information_schema.tables {where}") == [("InnoDB",)]


@pytest.mark.parametrize(("collation", "series"), [("general_ci", "é{{B}}-{n}/X"), ("bin", "é{{b}}-{n}/x")])
def test_a_counter_row_has_this_key(server, hook, collation, series):
    server.sql(f"ALTER TABLE pinned CONVERT TO CHARACTER SET utf8mb4 COLLATE utf8mb4_{collation}")
    pinned(counter_table="pinned_counters").insert_many(hook, [{}, {}])
    assert server.sql("SELECT * FROM pinned_counters") == [(b"pinned", b"no", series.encode(), 2)]


def test_a_counter_in_another_schema_names_the_schema_of_the_table(server, hook, make_conn):
    server.sql("CREATE DATABASE pinned_elsewhere")
    with MySqlLockHook(make_conn(server, user="admin")) as admin:
        pinned(counter_table="pinned_elsewhere.counters").insert(admin, {})
    assert server.sql("SELECT table_name FROM pinned_elsewhere.counters") == [(b"app.pinned",)]


def test_the_named_locks_have_these_names(server, hook):
    holders = (
        "SELECT IS_USED_LOCK('mysqllock:serial:9323d5c549577abf01ff89cb'),"
        "IS_USED_LOCK('mysqllock:serial:67a3986ae20470dee5f1e733')"
    )
    (session_id,) = hook.get_first("SELECT CONNECTION_ID()")
    with pinned().transaction(hook, {"ref": 1}, once_per=["ref"]):
        assert server.sql(holders) == [(session_id, session_id)]
    assert server.sql(holders) == [(None, None)]


def test_the_finer_locks_have_these_names(server, hook):
    """The series' name hashes the collation's own weights, which are the same for all writers of one server."""
    server.sql("ALTER TABLE pinned CONVERT TO CHARACTER SET utf8mb4 COLLATE utf8mb4_general_ci")
    weights = "E{{B}}-{N}/X".encode("utf-16-be").hex().upper()
    series = digest("app", "pinned", "no", f"fingerprint {hashlib.sha256(weights.encode()).hexdigest()}")
    table = f"mysqllock:{digest('app', 'pinned', 'no', 'once_per')}"
    names = [f"mysqllock:serial:{series}", f"{table}:lent", f"{table}:value{zlib.crc32(b'31') % 1024}"]
    with pinned().transaction(hook, {"ref": 1}, once_per=["ref"]):
        assert [server.sql("SELECT IS_FREE_LOCK(%s)", [name]) for name in names] == [[(0,)]] * 3
    with server.connect() as rival:
        rival.cursor().execute("SELECT GET_LOCK(%s,0)", [f"{table}:gate"])
        with pytest.raises(SerialNumberError, match=":gate"):
            pinned(timeout=0).insert(hook, {"ref": 2}, once_per=["ref"])


def test_a_counter_row_of_a_scope_has_this_key(server, hook):
    server.sql("DROP TABLE pinned")
    server.sql("CREATE TABLE pinned (no CHAR(40), c BINARY(2), b CHAR(9), a INT, UNIQUE (c, b, a, no))")
    row = {"a": "07", "b": "Acme ", "c": b"\xff"}
    pinned(counter_table="pinned_counters", scope=["c", "a", "b"]).insert(hook, row)
    assert server.sql("SELECT series FROM pinned_counters") == [("7\tAcme\tff00\té{{B}}-{n}/X".encode(),)]
