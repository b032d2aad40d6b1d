"""Serial numbers from one writer: what is issued, and what is refused."""

import random
import uuid
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal

import pandas as pd
import pendulum
import pymysql
import pytest
import serials_support
from serials_support import APRIL, Ledger, april, holds_a_serial_lock

from airflow_provider_mysqllock._core.mysql.connection import Connection
from airflow_provider_mysqllock.errors import LockLostError
from airflow_provider_mysqllock.hooks import MySqlLockHook
from airflow_provider_mysqllock.serials import SerialNumberError

source, ledger = serials_support.source, serials_support.ledger


@pytest.fixture
def counted(server):
    return Ledger(server, "counter")


def test_each_month_starts_again_in_any_order(ledger, hook):
    serials = ledger.serials()
    issued = [serials.insert(hook, {}, date=date(2026, month, 1)) for month in (5, 4, 5, 3, 4, 5)]
    assert [number[6:] for number in issued] == ["05-0001", "04-0001", "05-0002", "03-0001", "04-0002", "05-0003"]
    assert ledger.column() == issued


def test_insert_many_numbers_each_series_consecutively(ledger, hook):
    serials = ledger.serials("{kind}-{n}")
    rows = [{"kind": "A", "ref": "1"}, {"kind": "B"}, {" Kind": "A", "REF": "3"}]
    assert serials.insert_many(hook, iter(rows)) == ["A-1", "B-1", "A-2"]
    assert serials.insert_many(hook, [{"kind": "A"}] * 3) == ["A-3", "A-4", "A-5"]
    assert serials.insert_many(hook, []) == []
    assert ledger.column() == ["A-1", "B-1", "A-2", "A-3", "A-4", "A-5"]
    assert ledger.column("ref")[:3] == ["1", None, "3"]


@pytest.mark.parametrize("note", ["short", "x" * 60_000], ids=["one statement", "several"])
def test_a_duplicate_in_the_callers_key_comes_straight_back_and_uses_no_number(ledger, hook, note):
    serials = ledger.serials(timeout=None)
    serials.insert(hook, {"code": 9}, date=APRIL)
    rows = [{"code": code, "note": note} for code in range(10)]
    with pytest.raises(pymysql.IntegrityError, match="Duplicate entry '9'"):
        serials.insert_many(hook, rows, date=APRIL)
    assert serials.insert_many(hook, rows[:9], date=APRIL) == april(*range(2, 11))
    assert ledger.column() == april(*range(1, 11))


def test_any_other_error_of_the_row_uses_no_number(ledger, hook):
    serials = ledger.serials()
    for n in (1, 2):
        with pytest.raises(pymysql.Error, match="Unknown column"):
            serials.insert(hook, {"colour": "red"}, date=APRIL)
        assert [serials.insert(hook, {}, date=APRIL)] == april(n)


def test_a_header_commits_with_its_lines_or_not_at_all(server, ledger, hook):
    lines = f"{ledger.table}_lines"
    server.sql(f"CREATE TABLE {lines} (header INT, FOREIGN KEY (header) REFERENCES {ledger.table} (id))")

    def write(error=None):
        with ledger.serials().transaction(hook, {}, date=APRIL) as (number, cursor):
            cursor.execute(f"INSERT INTO {lines} VALUES (%s)", [cursor.lastrowid])
            hook.run(f"UPDATE {ledger.table} SET note='done'")
            assert ledger.column() == []
            if error:
                raise error
        return number

    with pytest.raises(KeyError):
        write(KeyError())
    assert [write()] == april(1)
    assert server.sql(f"SELECT no, note FROM {lines} LEFT JOIN {ledger.table} ON id=header") == [(*april(1), "done")]


def test_a_call_inside_an_open_transaction_is_refused_and_leaves_it_alone(ledger, hook):
    serials = ledger.serials()
    with hook.transaction() as cursor:
        cursor.execute(f"INSERT INTO {ledger.table} (no) VALUES ('mine')")
        with pytest.raises(SerialNumberError, match=r"with serials\.transaction\("):
            serials.insert(hook, {}, date=APRIL)
    with hook.get_conn() as connection:
        connection.cursor().execute(f"SELECT * FROM {ledger.table}")
        with pytest.raises(SerialNumberError, match="one is open"):
            serials.insert_many(hook, [{}], date=APRIL)
    assert ledger.column() == ["mine"]


def test_it_works_under_a_lock_and_stops_when_that_is_lost(server, ledger, hook, lock_name):
    serials = ledger.serials()

    def work():
        with hook.lock(lock_name):
            serials.insert(hook, {}, date=APRIL)
            serials.insert(hook, {}, date=APRIL)
            with serials.transaction(hook, {}, date=APRIL):
                server.sql(f"KILL {server.sql('SELECT IS_USED_LOCK(%s)', [lock_name])[0][0]}")

    with pytest.raises(LockLostError):
        work()
    with pytest.raises(Exception, match="can no longer be used"):
        serials.insert(hook, {}, date=APRIL)
    assert ledger.column() == april(1, 2)


@pytest.mark.parametrize("count", [1, 3])
def test_numbers_widen_past_their_padding(ledger, hook, count):
    ledger.add(*april(9994))
    serials = ledger.serials()
    issued = [number for _ in range(8) for number in serials.insert_many(hook, [{}] * count, date=APRIL)]
    assert issued == april(*range(9995, 9995 + 8 * count)) == ledger.column()[1:]


@pytest.mark.parametrize("pattern", ["B-{n}", "B-{n:03d}", "{n:02d}/X"])
def test_a_new_session_finds_the_largest_of_a_long_series(server, conn_id, pattern):
    ledger, rng, last = Ledger(server, "default"), random.Random(7), 0
    ledger.add(*(f"{n:02d}/{year}" for n in range(1, 1000) for year in "WY"))
    for largest in sorted({998, 999 + 2, 9999, *rng.sample(range(2, 13_000, 3), 6)}):
        if largest > last:
            ledger.add(*(pattern.format(n=n) for n in range(last + 1, largest + 1)))
        last = max(last, largest) + 1
        with MySqlLockHook(conn_id) as hook:
            assert ledger.serials(pattern).insert(hook, {}) == pattern.format(n=last)


def test_a_new_session_finds_a_wide_number_behind_a_gap(ledger, hook):
    ledger.add(*april(*range(1, 3000), 23_456))
    assert [ledger.serials().insert(hook, {}, date=APRIL)] == april(23_457)


def test_the_entries_read_for_a_number_do_not_grow_with_the_series(server, conn_id):
    def entries_read(size):
        ledger = Ledger(server, "default")
        ledger.add(*april(*range(1, size)))
        with MySqlLockHook(conn_id) as hook:
            assert [ledger.serials().insert(hook, {}, date=APRIL)] == april(size)
            status = dict(hook.get_records("SHOW SESSION STATUS LIKE 'Handler_read%'"))
        return int(status["Handler_read_next"]) + int(status["Handler_read_prev"])

    assert entries_read(34_567) < 1.1 * entries_read(12_345)


def test_similar_series_never_mix(ledger, hook):
    kinds = ["INV", "INV-EU", "INV-2", "A_B", "AXB", "A%", "A!", "A\\", "O'x", "請求", "{n}"]
    serials = ledger.serials("{kind}-{n:02d}")
    for count, kind in enumerate(kinds, 1):
        ledger.add(f"{kind}-{count:02d}")
    for more in (1, 2):
        for count, kind in enumerate(kinds, 1):
            assert serials.insert(hook, {"kind": kind}) == f"{kind}-{count + more:02d}"
    assert len(ledger.column()) == 3 * len(kinds)


@pytest.mark.parametrize(("collation", "expected"), [("general_ci", [1, 2, 3, 4, 5]), ("bin", [1, 1, 2, 2, 3])])
def test_letter_case_separates_series_only_if_the_column_says_so(server, source, hook, collation, expected):
    serials = Ledger(server, source, options=f"COLLATE utf8mb4_{collation}").serials("{kind}-{n}")
    issued = serials.insert_many(hook, [{"kind": "INV"}, {"kind": "inv"}])
    issued += [serials.insert(hook, {"kind": kind}) for kind in ("INV ", "inv", "INV")]
    assert [int(number[4:]) for number in issued] == expected


@pytest.mark.parametrize("spellings", [("Zürich", "ZÜRICH", "Zurich"), ("Maß", "MASS", "maß")])
def test_spellings_that_the_column_takes_for_equal_are_one_series(server, source, hook, spellings):
    ledger = Ledger(server, source, options="COLLATE utf8mb4_unicode_ci")
    serials, rows = ledger.serials("{kind}-{n}"), [{"kind": kind} for kind in spellings]
    assert serials.insert_many(hook, rows) == [f"{kind}-{n}" for n, kind in enumerate(spellings, 1)]
    for n, row in enumerate(rows * 2, 4):
        server.sql(f"DELETE FROM {ledger.table} ORDER BY id LIMIT {9 if ledger.counters else 1}")
        assert serials.insert(hook, row) == f"{row['kind']}-{n}"


@pytest.mark.parametrize("pattern", ["B-{n:04d}", "B-{n}", "{n:02d}/X"])
def test_a_session_goes_on_after_the_numbers_of_other_writers(ledger, hook, pattern):
    serials, last = ledger.serials(pattern), 0
    for others in (0, 0, 5, 3, 1200, 1, 2500):
        ledger.add(*(pattern.format(n=last + n) for n in range(1, others + 1)), pattern.format(n=last) + "-old")
        last += others + 1
        assert serials.insert(hook, {}) == pattern.format(n=last)


@pytest.mark.parametrize("options", [{}, {"once_per": "ref"}, {"assign": True}], ids=str)
def test_later_numbers_take_one_round_trip(server, ledger, hook, monkeypatch, options):
    server.sql(f"INSERT INTO {ledger.table} (code) VALUES (1), (2), (3)")
    serials, requests, send = ledger.serials(), [], Connection._execute_command

    def issue(n):
        if "assign" in options:
            return serials.assign(hook, {"code": n}, date=APRIL)
        return serials.insert(hook, {"ref": n}, date=APRIL, **options)

    issue(1)
    monkeypatch.setattr(Connection, "_execute_command", lambda *args: requests.append(args) or send(*args))
    assert [issue(2), issue(3)] == april(2, 3)
    assert serials.insert_many(hook, [{}, {}], date=APRIL) == april(4, 5)
    assert len(requests) == 3
    assert not holds_a_serial_lock(hook)


def test_a_block_runs_under_the_sessions_own_limits(ledger, hook):
    hook.run("SET lock_wait_timeout=3600, innodb_lock_wait_timeout=3601")
    with ledger.serials("{n}").transaction(hook, {}):
        assert hook.get_first("SELECT @@lock_wait_timeout, @@innodb_lock_wait_timeout") == (3600, 3601)


@pytest.mark.parametrize("charset", ["sjis", "ujis"])
@pytest.mark.parametrize("text", ["¥100", "¥');DO 1;-- "])
def test_a_yen_sign_is_stored_as_typed_or_refused(server, ledger, make_conn, charset, text):
    with MySqlLockHook(make_conn(server, charset=charset)) as hook:
        serials, stored = ledger.serials("{n}"), []
        for note in (text, "円", text):
            with suppress(ValueError):
                serials.insert(hook, {"note": note})
                stored.append(note)
    assert "円" in stored
    assert (ledger.column("note"), ledger.column()) == (stored, [str(n + 1) for n in range(len(stored))])


def test_the_missing_values_of_pandas_are_stored_as_null(server, ledger, hook):
    ledger.serials("{n}").insert(hook, {"ref": pd.NA, "kind": pd.NaT, "code": float("nan")})
    assert server.sql(f"SELECT ref, kind, code FROM {ledger.table}") == [(None, None, None)]


@pytest.mark.parametrize("crowd", [0, 300])
def test_odd_rows_do_not_derail_a_series(ledger, hook, crowd):
    odd = ["", "X", "0009-old", "9e3", "-7", " 12", "99\n", "9" * 25, "٩٩", "0x99", "3"]
    odd += [f"{digit}{n}x" for n in range(crowd) for digit in "19"]
    ledger.add(None, "", *april(41), *(f"B-202604-{text}" for text in odd))
    assert [ledger.serials().insert(hook, {}, date=APRIL) for _ in range(2)] == april(42, 43)


def test_a_series_goes_on_when_its_padding_changes(ledger, hook):
    issued = [ledger.serials(f"B-{{n:0{padding}d}}").insert(hook, {}) for padding in (2, 2, 4, 4, 1)]
    assert issued == ["B-01", "B-02", "B-0003", "B-0004", "B-5"] == ledger.column()


@pytest.mark.parametrize("suffix", ["", "/X"])
@pytest.mark.parametrize(("ours", "theirs"), [(4, 5), (5, 4), (1, 9), (9, 1)])
def test_a_session_sees_numbers_that_are_issued_with_another_padding(ledger, hook, conn_id, ours, theirs, suffix):
    serials, changed = (ledger.serials(f"B-{{n:0{padding}d}}{suffix}") for padding in (ours, theirs))
    with MySqlLockHook(conn_id) as other:
        for count in (300, 1, 234):
            serials.insert_many(hook, [{}] * count)
            changed.insert_many(other, [{}] * count)
            serials.insert(hook, {})
    assert [int(number[2:].removesuffix(suffix)) for number in ledger.column()] == list(range(1, 1074))


@pytest.mark.parametrize("charset", ["latin1", "utf8mb3", "utf16"])
def test_another_padding_is_seen_in_a_column_of_any_charset(server, hook, conn_id, charset):
    ledger = Ledger(server, "default", f"no VARCHAR(40) CHARACTER SET {charset} UNIQUE")
    serials, changed = (ledger.serials(f"Zü-{{n:0{padding}d}}-é") for padding in (2, 4))
    with MySqlLockHook(conn_id) as other:
        issued = [one.insert(by, {}) for one, by in [(serials, hook)] * 2 + [(changed, other), (serials, hook)]]
    assert issued == ["Zü-01-é", "Zü-02-é", "Zü-0003-é", "Zü-04-é"]


@pytest.mark.parametrize(
    ("extra", "setting"),
    [
        ({"cursor": "ssdictcursor"}, "sql_select_limit=0"),
        ({"charset": "latin1"}, "sql_mode='ANSI,NO_BACKSLASH_ESCAPES,NO_UNSIGNED_SUBTRACTION'"),
        ({"cursor": "dictcursor"}, "sql_mode='',sql_safe_updates=1"),
    ],
)
@pytest.mark.parametrize("start", ["é", "e"])
def test_text_stays_text_whatever_the_session_is_like(server, ledger, make_conn, extra, setting, start):
    text = start + "\\'); --%s`\""
    with MySqlLockHook(make_conn(server, **extra)) as hook:
        hook.run(f"SET SESSION {setting}")
        serials, row = ledger.serials("{kind}{n:02d}"), {"kind": text, "ref": text}
        issued = [serials.insert(hook, row), serials.insert(hook, row), *serials.insert_many(hook, [row] * 2)]
        assert serials.insert(hook, row, once_per=["ref"]) in issued
    assert ledger.column() == issued == [f"{text}{n:02d}" for n in (1, 2, 3, 4)]
    assert ledger.column("ref") == [text] * 4


def test_values_of_the_usual_types_are_stored(server, source, hook):
    columns = "no CHAR(9) UNIQUE, a DATETIME, b DATE, c DECIMAL(9,2), d DOUBLE, e BLOB, f BOOL, g INT, `h``%s` TEXT"
    ledger, token = Ledger(server, source, columns), uuid.uuid4()
    row = {"a": pendulum.datetime(2026, 4, 1, 8), "b": pendulum.date(2026, 4, 1), "c": Decimal("1.10"), "d": 0.5}
    row |= {"e": b"\xff'", "f": True, "g": None, "h`%s": token}
    ledger.serials("{n}").insert(hook, row)
    assert server.sql(f"SELECT * FROM {ledger.table}") == [
        (1, "1", datetime(2026, 4, 1, 8), date(2026, 4, 1), Decimal("1.10"), 0.5, b"\xff'", 1, None, str(token))
    ]
    with pytest.raises(ValueError, match=r"json\.dumps"):
        ledger.serials("{n}").insert(hook, {"e": [1]})


def test_a_trigger_with_its_own_auto_increment_does_not_disturb_the_numbers(server, ledger, hook):
    audit = f"{ledger.table}_audit"
    server.sql(f"CREATE TABLE {audit} (id INT AUTO_INCREMENT PRIMARY KEY) AUTO_INCREMENT=500")
    server.sql(f"CREATE TRIGGER {audit} BEFORE INSERT ON {ledger.table} FOR EACH ROW INSERT INTO {audit} VALUES ()")
    issued = [number for _ in range(3) for number in ledger.serials().insert_many(hook, [{}] * 3, date=APRIL)]
    assert ledger.column() == issued == april(*range(1, 10))


def test_a_table_is_looked_for_in_the_schema_now_in_use(server, ledger, make_conn):
    other = f"{ledger.table}_schema"
    server.sql(f"CREATE DATABASE {other}")
    server.sql(f"CREATE TABLE {other}.{ledger.table} LIKE {ledger.table}")
    with MySqlLockHook(make_conn(server, user="admin")) as hook:
        assert ledger.serials("{n}").insert_many(hook, [{}, {}]) == ["1", "2"]
        hook.run(f"USE {other}")
        assert ledger.serials("{n}").insert(hook, {}) == "1"
    assert ledger.column() == ["1", "2"]


class TestOncePer:
    def test_a_retry_gets_its_earlier_number_even_in_a_later_month(self, ledger, hook):
        serials = ledger.serials()
        assert [serials.insert(hook, {"ref": "a"}, date=APRIL, once_per=["ref"])] == april(1)
        assert [serials.insert(hook, {"ref": "a"}, date="2026-05-01", once_per=" REF")] == april(1)
        rows = [{"ref": ref} for ref in "bac"]
        for _ in range(2):
            assert serials.insert_many(hook, rows, date=APRIL, once_per=["ref"]) == april(2, 1, 3)
        assert ledger.column() == april(1, 2, 3)

    def test_a_large_batch_is_found_again(self, ledger, hook):
        rows = [{"ref": n, "kind": "x"} for n in range(1100)]
        for _ in range(2):
            issued = ledger.serials().insert_many(hook, rows, date=APRIL, once_per=["ref", "kind"])
            assert issued == april(*range(1, 1101))

    def test_a_block_that_was_committed_gets_no_cursor(self, ledger, hook):
        for expects_cursor in (True, False):
            with ledger.serials("{n}").transaction(hook, {"ref": "a"}, once_per=["ref"]) as (number, cursor):
                assert (number, cursor is not None) == ("1", expects_cursor)

    def test_a_number_matches_only_its_own_text(self, ledger, hook):
        issued = [ledger.serials("{n}").insert(hook, {"ref": ref}, once_per=["ref"]) for ref in ("7a", 7, 0, "7")]
        assert issued == ["1", "2", "3", "2"]

    @pytest.mark.parametrize(
        ("rows", "column", "message"),
        [
            ([{"kind": "a"}], "kind", r"ALTER TABLE .* ADD INDEX \(`kind`\)"),
            ([{"colour": "a"}], "colour", "no column of"),
            ([{"ref": None}], "ref", "needs a value for 'ref'"),
            ([{"ref": pd.NA}], "ref", "needs a value for 'ref'"),
            ([{"ref": pd.NaT}], "ref", "needs a value for 'ref'"),
            ([{"ref": float("nan")}], "ref", "needs a value for 'ref'"),
            ([{"ref": "a"}, {"ref": "A"}], "ref", "Two of the rows are equal"),
            ([{"ref": "x" * 21}], "ref", "cut short"),
        ],
    )
    def test_what_a_retry_could_not_find_is_refused(self, ledger, hook, rows, column, message):
        hook.run("SET SESSION sql_mode=''")
        with pytest.raises((ValueError, SerialNumberError), match=message):
            ledger.serials("{n}").insert_many(hook, rows, once_per=[column])
        assert ledger.serials("{n}").insert(hook, {}) == "1"
        with pytest.raises((ValueError, SerialNumberError), match=message):
            ledger.serials("{n}").insert_many(hook, rows, once_per=[column])
        assert ledger.serials("{n}").insert(hook, {}) == "2"

    @pytest.mark.parametrize(
        ("column", "stored", "same", "unfit"),
        [
            ("INT", 7, [" 7", "007", 7.0, Decimal("7.00")], ["7-retry", 7.4, "7 8"]),
            ("INT", 0, [False, "-0"], ["retry"]),
            ("DECIMAL(5,2)", 7.5, ["7.50"], ["7.5x"]),
            ("DATE", APRIL, ["2026-04-15 ", "20260415", datetime(2026, 4, 15)], ["2026-04-15-retry"]),
            ("TIME", "07:00", ["7:00:00"], ["07:00 again"]),
            ("VARBINARY(9)", b"7", ["7", 7], []),
        ],
    )
    def test_a_value_matches_only_what_it_means(self, server, hook, column, stored, same, unfit):
        ledger = Ledger(server, "default", f"no VARCHAR(9) UNIQUE, ref {column}, INDEX (ref)")
        serials = ledger.serials("{n}")
        assert {serials.insert(hook, {"ref": ref}, once_per="ref") for ref in (stored, *same)} == {"1"}
        for ref in unfit:
            with pytest.raises(ValueError, match=r"Column 'ref' is .* cannot hold"):
                serials.insert(hook, {"ref": ref}, once_per="ref")

    def test_large_integers_given_as_text_stay_apart(self, server, hook):
        serials = Ledger(server, "default", "no VARCHAR(9) UNIQUE, ref BIGINT, INDEX (ref)").serials("{n}")
        assert [serials.insert(hook, {"ref": str(2**60 + n)}, once_per="ref") for n in (0, 1, 0)] == ["1", "2", "1"]

    def test_a_stored_row_with_no_number_is_not_inserted_again(self, server, ledger, hook):
        server.sql(f"INSERT INTO {ledger.table} (ref) VALUES ('draft')")
        serials = ledger.serials("{n}")
        for n in ("1", "2"):
            with pytest.raises(SerialNumberError, match=r"has no number\. Number that row with assign\(\)"):
                serials.insert(hook, {"ref": "draft"}, once_per="ref")
            assert serials.insert(hook, {}) == n
        assert serials.assign(hook, {"id": 1}) == serials.insert(hook, {"ref": "draft"}, once_per="ref") == "3"
        assert ledger.column("ref").count("draft") == 1


class TestRefusals:
    @pytest.mark.parametrize(
        ("columns", "options"),
        [
            ("no VARCHAR(20), INDEX (no)", ""),
            ("no VARCHAR(20), kind INT, UNIQUE (no, kind)", ""),
            ("no VARCHAR(20), UNIQUE (no(5))", ""),
            ("no VARCHAR(20) UNIQUE", "ENGINE=MyISAM"),
        ],
    )
    def test_an_unfit_table_is_refused_with_the_statement_that_fixes_it(self, server, hook, columns, options):
        serials = Ledger(server, "default", columns, options).serials("{n}")
        with pytest.raises(SerialNumberError, match=r"UNIQUE key|no transactions") as refusal:
            serials.insert(hook, {})
        server.sql(str(refusal.value).partition("Run: ")[2])
        assert serials.insert(hook, {}) == "1"

    @pytest.mark.parametrize(
        ("option", "message"),
        [({"table": "absent"}, "does not exist"), ({"column": "absent"}, "no CHAR"), ({"column": "code"}, "no CHAR")],
    )
    def test_a_wrong_name_is_refused(self, counted, hook, option, message):
        with pytest.raises(SerialNumberError, match=message):
            counted.serials("{n}", **option).insert(hook, {})

    def test_a_number_is_never_cut_short(self, server, source, hook):
        ledger = Ledger(server, source, "no VARCHAR(3) UNIQUE")
        hook.run("SET SESSION sql_mode=''")
        ledger.add("B-8")
        assert ledger.serials("B-{n}").insert(hook, {}) == "B-9"
        for pattern, number in (("B-{n}", "B-10"), ("C-{n:02d}", "C-01")):
            with pytest.raises(SerialNumberError, match=f"too short for '{number}'. Widen it"):
                ledger.serials(pattern).insert(hook, {})
        server.sql(f"ALTER TABLE {ledger.table} MODIFY no VARCHAR(4)")
        assert ledger.serials("B-{n}").insert(hook, {}) == "B-10"

    def test_a_session_that_reads_uncommitted_rows_is_refused(self, ledger, hook):
        hook.run("SET SESSION TRANSACTION ISOLATION LEVEL READ UNCOMMITTED")
        with pytest.raises(SerialNumberError, match="other isolation level"):
            ledger.serials("{n}").insert(hook, {})

    def test_another_table_is_not_taken_for_a_counter_table(self, counted, hook):
        with pytest.raises(SerialNumberError, match="not a counter table"):
            counted.serials("{n}", counter_table=counted.table).insert(hook, {})


class TestCounter:
    def test_numbers_of_deleted_rows_are_not_issued_again(self, server, counted, hook):
        for kind, number in (("INV", "INV-1"), ("INV", "INV-2"), ("inv", "inv-3")):
            with counted.serials("{kind}-{n}").transaction(hook, {"kind": kind}) as (issued, _):
                assert issued == number
            server.sql(f"DELETE FROM {counted.table}")

    def test_it_starts_from_the_largest_number_wherever_that_is(self, counted, hook):
        counted.add(*april(*range(1, 13_000), 100_777))
        assert [counted.serials().insert(hook, {}, date=APRIL)] == april(100_778)

    def test_it_catches_up_with_another_writer(self, counted, hook, conn_id):
        serials = counted.serials()
        serials.insert(hook, {}, date=APRIL)
        counted.add(*april(2, 3, 7))
        assert [serials.insert(hook, {}, date=APRIL)] == april(8)
        counted.add(*april(50))
        with MySqlLockHook(conn_id) as next_task:
            assert [serials.insert(next_task, {}, date=APRIL)] == april(51)

    def test_a_counter_row_that_was_deleted_starts_from_the_table_again(self, server, counted, hook):
        for n in (1, 3, 5):
            assert counted.serials().insert_many(hook, [{}, {}], date=APRIL) == april(n, n + 1)
            server.sql(f"DELETE FROM {counted.counters}")

    def test_without_the_right_to_create_it_the_error_gives_the_ddl(self, server, counted, make_conn):
        user = counted.table
        server.passwords[user] = uuid.uuid4().hex
        server.sql(f"CREATE USER {user} IDENTIFIED BY %s", [server.passwords[user]])
        server.sql(f"GRANT SELECT, INSERT, UPDATE ON app.{counted.table} TO {user}")
        serials = counted.serials("{n}", table=f"app.{counted.table}", counter_table=f"app.{counted.counters}")
        with MySqlLockHook(make_conn(server, user=user)) as hook:
            with pytest.raises(SerialNumberError, match="may not create it") as refusal:
                serials.insert(hook, {})
            server.sql(str(refusal.value).partition("\n")[2])
            server.sql(f"GRANT SELECT, INSERT, UPDATE ON app.{counted.counters} TO {user}")
            assert [serials.insert(hook, {}) for _ in range(2)] == ["1", "2"]
