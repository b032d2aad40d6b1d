"""What people who number invoices need: migrations, drafts, tenants, fiscal years and credit notes."""

import uuid
from contextlib import suppress

import pymysql
import pytest
import serials_support
from serials_support import APRIL, COLUMNS, MAY, SCOPED, Ledger, april, holds_a_serial_lock

from airflow_provider_mysqllock.hooks import MySqlLockHook
from airflow_provider_mysqllock.serials import SerialNumberError

source, ledger = serials_support.source, serials_support.ledger


@pytest.fixture
def tenants(server, source):
    return Ledger(server, source, SCOPED.replace("company INT", "company VARCHAR(9)"))


class TestMigration:
    def test_only_a_series_with_no_number_begins_at_start(self, ledger, hook):
        ledger.add(*april(5))
        serials = ledger.serials(start=" 1000")
        assert serials.last(hook, date=MAY) is None
        assert [serials.insert(hook, {}, date=day)[6:] for day in (MAY, APRIL, MAY)] == [
            "05-1000",
            "04-0006",
            "05-1001",
        ]

    def test_only_their_own_series_go_on_from_earlier_numbers(self, ledger, hook, conn_id):
        serials = ledger.serials(start=1000, continue_after=[" b-202604-457", "B-202604-0012", "B-202603-0900"])
        assert [serials.last(hook, date=APRIL)] == april(457)
        assert [serials.insert(hook, {}, date=APRIL) for _ in range(2)] == april(458, 459)
        assert serials.insert(hook, {}, date=MAY) == "B-202605-1000"
        with MySqlLockHook(conn_id) as next_task:
            assert [serials.insert(next_task, {}, date=APRIL)] == april(460)

    def test_an_earlier_number_lifts_a_series_that_is_in_use(self, ledger, hook):
        assert ledger.serials().insert_many(hook, [{}, {}], date=APRIL) == april(1, 2)
        assert [ledger.serials(continue_after="B-202604-0457").insert(hook, {}, date=APRIL)] == april(458)
        assert [ledger.serials().insert(hook, {}, date=APRIL)] == april(459)

    def test_the_column_says_which_spellings_an_earlier_number_holds_for(self, server, source, hook):
        serials = Ledger(server, source, options="COLLATE utf8mb4_bin").serials("{kind}-{n}", continue_after="INV-7")
        rows = [{"kind": kind} for kind in ("inv", "INV", "INV-7")]
        assert serials.insert_many(hook, rows) == ["inv-1", "INV-8", "INV-7-1"]


class TestAssign:
    def test_drafts_are_numbered_in_the_order_of_confirmation_and_only_once(self, server, ledger, hook):
        server.sql(f"INSERT INTO {ledger.table} (code) VALUES (1), (2), (3)")
        serials = ledger.serials()
        assert [serials.assign(hook, {"ID": draft}, date=APRIL) for draft in (3, " 1", 3, 1)] == april(1, 2, 1, 2)
        assert [serials.assign(hook, {"code": 3}, date=MAY), serials.insert(hook, {}, date=APRIL)] == april(1, 3)
        assert ledger.column() == [*april(2), None, *april(1, 3)]

    def test_the_pattern_reads_the_stored_row(self, server, source, hook):
        ledger = Ledger(server, source, f"{COLUMNS}, due DATE")
        server.sql(f"INSERT INTO {ledger.table} (kind, due) VALUES {'(%s, %s),' * 3}(NULL, NULL)", ["EU", APRIL] * 3)
        server.sql(f"UPDATE {ledger.table} SET kind='US' WHERE id=2")
        serials, fields = ledger.serials("{kind}/{due:%y}/{fy}/{n}"), {"fy": "Q1"}
        issued = [serials.assign(hook, {"id": draft}, fields=fields) for draft in (1, 2, 3, 2)]
        assert issued == ["EU/26/Q1/1", "US/26/Q1/1", "EU/26/Q1/2", "US/26/Q1/1"]
        with pytest.raises(ValueError, match="needs a value for 'due'"):
            serials.assign(hook, {"id": 4}, fields=fields)
        with pytest.raises(ValueError, match=r"fields=\{'fy'"):
            serials.assign(hook, {"id": 4})

    @pytest.mark.parametrize(
        ("key", "message"),
        [
            ({"id": 99}, "has no row with {'id': 99}"),
            ({"id": 1, "ref": "other"}, "has no row with"),
            ({"ref": "a"}, "PRIMARY or UNIQUE key"),
            ({}, "PRIMARY or UNIQUE key"),
            ({"colour": 1}, "no column of"),
            ({"id": "1-retry"}, "cannot hold '1-retry'"),
            ({"id": None}, "needs a value for 'id'"),
            (1, "must be a dict"),
        ],
    )
    def test_a_key_that_finds_no_single_row_is_refused_and_uses_no_number(self, server, ledger, hook, key, message):
        server.sql(f"INSERT INTO {ledger.table} (ref) VALUES ('a')")
        serials = ledger.serials("{n}")
        for n in ("1", "2"):
            with pytest.raises((ValueError, SerialNumberError), match=message):
                serials.assign(hook, key)
            assert serials.insert(hook, {}) == n


class TestScope:
    def test_each_company_counts_from_one(self, server, tenants, hook):
        serials = tenants.serials("I-{n}", scope=["Company"])
        companies = ["acme", "zeta", " ACME ", 7, "zeta", "7", "acme"]
        issued = [serials.insert(hook, {"company": company}) for company in companies]
        issued += serials.insert_many(hook, [{"company": company} for company in ("zeta", "new", "Zeta")])
        assert [int(number[2:]) for number in issued] == [1, 1, 2, 1, 2, 2, 3, 3, 1, 4]
        server.sql(f"INSERT INTO {tenants.table} (company, code) VALUES ('new', 1), ('acme', 2)")
        assert [serials.assign(hook, {"code": code}) for code in (1, 2)] == ["I-2", "I-4"]
        assert [serials.last(hook, {"company": company}) for company in ("7", "other")] == ["I-2", None]

    def test_a_counter_knows_a_company_under_any_equal_spelling(self, server, hook):
        ledger = Ledger(server, "counter", "no CHAR(9) COLLATE utf8mb4_bin, a CHAR(9), b INT, UNIQUE (b, a, no)")
        serials = ledger.serials("I-{n}", scope=["a", "b"])
        for a, b, number in [("Zoë", 1, "I-1"), ("ZOE", "01", "I-2"), ("Zoë", 2, "I-1"), ("Zoe", 1, "I-3")]:
            assert serials.insert(hook, {"a": a, "b": b}) == number
            server.sql(f"DELETE FROM {ledger.table}")

    def test_a_uuid_can_be_a_scope(self, server, source, hook):
        column = "UUID" if server.flavor == "mariadb" else "BINARY(16)"
        ledger = Ledger(server, source, SCOPED.replace("company INT", f"company {column}"))
        one, other = (uuid.uuid4() if column == "UUID" else uuid.uuid4().bytes for _ in range(2))
        serials, rows = ledger.serials("{n}", scope="company"), [{"company": key} for key in (one, other, one)]
        assert [serials.insert(hook, row) for row in rows] == ["1", "1", "2"]
        server.sql(f"INSERT INTO {ledger.table} (company, code) VALUES (%s, 1)", [other])
        assert serials.assign(hook, {"code": 1}) == "2"

    def test_once_per_tells_companies_apart(self, tenants, hook):
        serials, rows = tenants.serials("{n}", scope="company"), [{"company": name, "ref": "run"} for name in "abc"]
        assert serials.insert(hook, {"company": "b"}) == "1"
        for _ in range(2):
            assert serials.insert_many(hook, rows, once_per="ref") == ["1", "2", "1"]
        with pytest.raises(ValueError, match="Two of the rows are equal"):
            serials.insert_many(hook, [rows[0], rows[0]], once_per="ref")
        assert len(tenants.column()) == 4

    def test_an_earlier_number_can_belong_to_one_company(self, tenants, hook):
        serials = tenants.serials("{kind}-{n}", scope="company", continue_after=[{"company": "A", "no": "I-7"}, "C-3"])
        rows = [{"company": company, "kind": kind} for kind in "IC" for company in "ab"]
        assert serials.insert_many(hook, rows) == ["I-8", "I-1", "C-4", "C-4"]

    @pytest.mark.parametrize("row", [{}, {"company": None}, {"company": "far too long"}, {"company": 1.5}])
    def test_a_row_without_a_fit_company_is_refused(self, tenants, hook, row):
        hook.run("SET SESSION sql_mode=''")
        with pytest.raises(ValueError, match="'company'"):
            tenants.serials("{n}", scope="company").insert(hook, row)

    def test_a_table_with_the_wrong_keys_is_refused_with_the_statements_that_fix_it(self, server, ledger, hook):
        serials = ledger.serials("{n}", scope="kind")
        for message in (r"ADD UNIQUE \(`kind`, `no`\)", "DROP INDEX `no`"):
            with pytest.raises(SerialNumberError, match=message) as refusal:
                serials.insert(hook, {"kind": "a"})
            server.sql(str(refusal.value).partition("Run: ")[2])
        assert serials.insert_many(hook, [{"kind": "a"}, {"kind": "b"}]) == ["1", "1"]


def test_fields_fill_the_pattern_without_being_stored(ledger, hook):
    serials = ledger.serials("{kind}/{fy}/{n}")
    issued = [serials.insert(hook, {"kind": "I"}, fields={"FY": year}) for year in ("26-27", "27-28", " 26-27")]
    with serials.transaction(hook, {"kind": "I"}, fields={"fy": "27-28"}) as (number, _):
        assert [*issued, number] == ["I/26-27/1", "I/27-28/1", "I/26-27/2", "I/27-28/2"]
    assert serials.last(hook, {"kind": "I"}, fields={"fy": "26-27"}) == "I/26-27/2"
    with pytest.raises(ValueError, match=r"\{fy\}, which is no column .* fields=\{'fy'"):
        serials.insert(hook, {"kind": "I", "fy": "26-27"})


@pytest.mark.parametrize(
    ("charset", "setting"),
    [
        ("latin1", "sql_select_limit=0,sql_safe_updates=1"),
        ("utf16", "sql_mode='ANSI,NO_BACKSLASH_ESCAPES,HIGH_NOT_PRECEDENCE'"),
        ("utf8mb3", "SESSION TRANSACTION ISOLATION LEVEL SERIALIZABLE"),
    ],
)
def test_all_of_it_works_whatever_the_table_and_the_session_are_like(server, source, hook, charset, setting):
    columns = SCOPED.replace("company INT", "company VARCHAR(9)")
    ledger, row = Ledger(server, source, columns, f"CHARACTER SET {charset}"), {"company": "é'\\", "kind": "ü'\\"}
    for code in (1, 2):
        server.sql(f"INSERT INTO {ledger.table} (company, kind, code) VALUES (%s, %s, %s)", [*row.values(), code])
    hook.run(f"SET {setting}")
    serials = ledger.serials("{kind}{n}", scope="company", continue_after={"company": "É'\\", "no": "Ü'\\2"})
    issued = [serials.assign(hook, {"code": code}) for code in (1, 2)]
    issued += [serials.insert(hook, row | {"ref": ref}, once_per="ref") for ref in ("ä'", "b", "Ä'")]
    with serials.transaction(hook, row):
        issued += [serials.insert(hook, row | {"ref": "c"}, once_per="ref"), serials.last(hook, row)]
    assert issued == [f"ü'\\{n}" for n in (3, 4, 5, 6, 5, 8, 8)]


def test_last_uses_nothing_up_and_waits_for_nobody(server, ledger, hook, conn_id):
    serials = ledger.serials(timeout=0)
    assert serials.last(hook, {}, date=APRIL) is None
    assert len(server.sql("SHOW TABLES LIKE %s", [f"{ledger.table}%"])) == 1
    ledger.add(*april(9999, 10_000))
    with MySqlLockHook(conn_id) as other, serials.transaction(other, {}, date=APRIL):
        assert [serials.last(hook, date=APRIL), serials.last(other, date=APRIL)] == april(10_000, 10_001)
    server.sql(f"DELETE FROM {ledger.table} WHERE id=3")
    last = 10_001 if ledger.counters else 10_000
    with hook.transaction():
        assert [serials.last(hook, date=APRIL)] == april(last)
    assert [serials.insert(hook, {}, date=APRIL)] == april(last + 1)


class TestSeveralNumbersInOneBlock:
    def test_they_commit_together_or_not_at_all(self, server, ledger, hook):
        other = Ledger(server, "default")
        server.sql(f"INSERT INTO {other.table} (code) VALUES (7)")
        credit_notes, invoices = ledger.serials("CN-{n}"), ledger.serials("INV-{n}")
        for fails in (True, False):
            with suppress(KeyError), credit_notes.transaction(hook, {"ref": "c"}, once_per="ref") as (first, cursor):
                with invoices.transaction(hook, {"ref": "i"}, once_per="ref") as (second, inner):
                    assert inner.lastrowid > cursor.lastrowid
                issued = [first, second, *invoices.insert_many(hook, [{}, {}]), credit_notes.insert(hook, {})]
                assert other.serials("D-{n}").assign(hook, {"code": 7}) == "D-1"
                assert (ledger.column(), other.column()) == ([], [None])
                if fails:
                    raise KeyError
        assert ledger.column() == issued == ["CN-1", "INV-1", "INV-2", "INV-3", "CN-2"]
        assert (other.column(), holds_a_serial_lock(hook)) == (["D-1"], False)

    def test_an_inner_call_that_fails_uses_no_number(self, ledger, hook):
        serials = ledger.serials("{n}")
        with serials.transaction(hook, {"code": 7}):
            with pytest.raises(pymysql.IntegrityError):
                serials.insert(hook, {"code": 7})
            with suppress(KeyError), serials.transaction(hook, {}):
                raise KeyError
            serials.insert(hook, {})
        assert ledger.column() == ["1", "2"]

    def test_a_counter_table_is_not_created_in_the_middle(self, server, hook):
        plain, counted = Ledger(server, "default"), Ledger(server, "counter")
        with pytest.raises(SerialNumberError, match="CREATE TABLE"), plain.serials("{n}").transaction(hook, {}):
            counted.serials("{n}").insert(hook, {})
        assert plain.column() == []
