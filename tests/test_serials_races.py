"""Serial numbers from many writers at once, some of which fail or die."""

import itertools
import multiprocessing
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import pymysql
import pytest
import serials_support
from pymysql.constants import ER
from serials_support import APRIL, MAY, SCOPED, Ledger, april, someone_waits_for_a_named_lock, someone_waits_for_a_row

from airflow_provider_mysqllock._serials import issuing, shortcut
from airflow_provider_mysqllock._serials.once import OncePer
from airflow_provider_mysqllock.errors import LockLostError
from airflow_provider_mysqllock.hooks import MySqlLockHook
from airflow_provider_mysqllock.serials import SerialNumberError
from devstack.wait import until

WRITERS = 16
DRAFTS = 2000
fork = multiprocessing.get_context("fork")
at_both_levels = pytest.mark.parametrize("isolation", ["REPEATABLE READ", "READ COMMITTED"])

source, ledger = serials_support.source, serials_support.ledger


def open_hook(conn_id, isolation="REPEATABLE READ"):
    return MySqlLockHook(conn_id, init_command=f"SET SESSION TRANSACTION ISOLATION LEVEL {isolation}")


@contextmanager
def killable_writers(conn_id, isolation, write):
    """Runs ``write(hook, seed)`` in 16 processes. Yields a function that kills one and starts another in its place."""
    with open_hook(conn_id) as hook:
        hook.get_conn()  # Airflow's imports on first use would take the writers' time.
    rng, seeds, exits = random.Random(7), itertools.count(), []

    def start():
        process = fork.Process(target=write, args=(open_hook(conn_id, isolation), next(seeds)))
        process.start()
        return process

    def kill(process):
        process.kill()
        process.join()
        exits.append(process.exitcode)

    def replace_one():
        kill(writers.pop(rng.randrange(WRITERS)))
        writers.append(start())

    writers = [start() for _ in range(WRITERS)]
    try:
        yield replace_one
    finally:
        for process in writers:
            kill(process)
    assert set(exits) == {-signal.SIGKILL}, "a writer got an error"


def write_until_killed(ledger, in_may, receipts, hook, seed):
    """A tenth of the transactions are rolled back. Each number that comes back gets a receipt."""
    rng, serials = random.Random(seed), ledger.serials()
    with receipts.open("ab", buffering=0) as file:
        for step in itertools.count():
            day = MAY if in_may.value and rng.random() < 0.5 else APRIL
            rows = [{"ref": f"{seed}.{step}.{index}"} for index in range(rng.choice([1, 1, 1, 3]))]
            fails, numbers = rng.random() < 0.1, []
            if rng.random() < 0.3:
                with suppress(KeyError), serials.transaction(hook, rows[0], date=day) as (number, cursor):
                    cursor.execute(f"UPDATE {ledger.table} SET note=no WHERE id=%s", [cursor.lastrowid])
                    if fails:
                        raise KeyError
                    numbers = [number]
            elif fails:
                with pytest.raises(pymysql.IntegrityError, match="'-1'"):
                    serials.insert_many(hook, [*rows, {"code": -1}], date=day)
            else:
                numbers = serials.insert_many(hook, rows, date=day)
            file.write("".join(f"{number} {row['ref']}\n" for number, row in zip(numbers, rows, strict=False)).encode())


@pytest.mark.slow
@at_both_levels
def test_sixteen_writers_that_roll_back_and_are_killed_leave_no_duplicate_and_no_gap(
    server, ledger, conn_id, isolation, tmp_path
):
    ledger.add(*april(*range(1, 9901)))
    server.sql(f"UPDATE {ledger.table} SET code=-1 WHERE id=1")
    rng, receipts, in_may = random.Random(7), tmp_path / "receipts", fork.RawValue("b", False)

    def rows():
        return server.sql(f"SELECT MAX(id) FROM {ledger.table}")[0][0]

    def count(month):
        return server.sql(f"SELECT COUNT(*) FROM {ledger.table} WHERE no LIKE 'B-2026{month}%'")[0][0]

    with killable_writers(conn_id, isolation, partial(write_until_killed, ledger, in_may, receipts)) as replace_one:
        kills = 0
        while kills < 20 or count("04") < 10_100 or count("05") < 100:
            goal = rows() + rng.randrange(5, 25)
            until(lambda goal=goal: rows() >= goal, 120, "more rows", interval=0.005)
            in_may.value = in_may.value or count("04") > 9950
            replace_one()
            kills += 1

    stored = dict(server.sql(f"SELECT no, ref FROM {ledger.table}"))
    for prefix in ("B-202604-", "B-202605-"):
        numbers = {number for number in stored if number.startswith(prefix)}
        assert numbers == {f"{prefix}{n:04d}" for n in range(1, len(numbers) + 1)}
    returned = [tuple(line.split()) for line in receipts.read_text().split("\n")[:-1]]
    assert len(set(returned)) == len(returned) > 200
    assert set(returned) <= stored.items()


def confirm_until_killed(ledger, progress, receipts, hook, seed):
    """Every writer works on the same few drafts and refs, so most calls race with another try of the same row."""
    rng, serials = random.Random(seed), ledger.serials("{kind}-{n}", scope="company")
    with receipts.open("ab", buffering=0) as file:
        while True:
            step, way = progress.value + rng.randrange(3), rng.choice(["assign", "assign", "insert", "block"])
            row = {"company": step % 3, "kind": rng.choice("AB"), "ref": f"r{step}"}
            with suppress(KeyError):
                if way == "assign":
                    row["ref"], number = f"d{step % DRAFTS}", serials.assign(hook, {"code": step % DRAFTS})
                elif way == "insert":
                    number = serials.insert(hook, row, once_per="ref")
                else:
                    with serials.transaction(hook, row, once_per="ref") as (number, cursor):
                        if cursor:
                            serials.insert(hook, row | {"ref": f"second{step}"}, once_per="ref")
                            if rng.random() < 0.3:
                                raise KeyError
                file.write(f"{row['ref']} {number}\n".encode())
                progress.value += rng.random() < 0.3


@pytest.mark.slow
@at_both_levels
def test_sixteen_writers_that_race_for_drafts_and_refs_of_three_tenants_number_each_once(
    server, source, conn_id, isolation, tmp_path
):
    ledger = Ledger(server, source, SCOPED)
    drafts = ",".join(f"({code},'d{code}',{code % 3},'{'AB'[code % 2]}')" for code in range(DRAFTS))
    server.sql(f"INSERT INTO {ledger.table} (code, ref, company, kind) VALUES {drafts}")
    rng, receipts, progress = random.Random(7), tmp_path / "receipts", fork.RawValue("i", 0)
    with killable_writers(conn_id, isolation, partial(confirm_until_killed, ledger, progress, receipts)) as replace_one:
        for _ in range(20):
            goal = progress.value + rng.randrange(5, 15)
            until(lambda goal=goal: progress.value >= goal, 120, "more rows", interval=0.005)
            replace_one()

    stored = server.sql(f"SELECT company, ref, no FROM {ledger.table} WHERE no IS NOT NULL")
    assert len({ref for _, ref, _ in stored}) == len(stored) > 100
    for tenant, kind in itertools.product(range(3), "AB"):
        numbers = sorted(int(no[2:]) for company, _, no in stored if (company, no[0]) == (tenant, kind))
        assert numbers == list(range(1, len(numbers) + 1))
    returned = {tuple(line.split()) for line in receipts.read_text().split("\n")[:-1]}
    assert returned <= {(ref, no) for _, ref, no in stored}


@at_both_levels
def test_writers_that_start_new_series_together_all_succeed(ledger, conn_id, isolation):
    together = threading.Barrier(6)

    def write(index):
        with open_hook(conn_id, isolation) as hook:
            together.wait(60)
            rows = [{"kind": kind} for kind in random.Random(index).sample("ABC", 2)]
            return [number for _ in range(3) for number in ledger.serials("{kind}-{n}").insert_many(hook, rows)]

    with ThreadPoolExecutor(6) as pool:
        issued = list(itertools.chain(*pool.map(write, range(6))))
    assert sorted(issued) == sorted(ledger.column())
    for kind in "ABC":
        numbers = sorted(int(number[2:]) for number in issued if number[0] == kind)
        assert numbers == list(range(1, len(numbers) + 1))


@at_both_levels
def test_it_works_beside_a_program_that_uses_the_plain_recipe(server, ledger, conn_id, isolation):
    done = threading.Event()

    def plain_recipe():
        with server.connect(autocommit=False) as connection, connection.cursor() as cursor:
            cursor.execute(f"SET SESSION TRANSACTION ISOLATION LEVEL {isolation}")
            while not done.is_set():
                try:
                    cursor.execute(
                        f"SELECT no FROM {ledger.table} WHERE no LIKE 'B-%' ORDER BY no DESC LIMIT 1 FOR UPDATE"
                    )
                    n = int(row[0][2:]) if (row := cursor.fetchone()) else 0
                    cursor.execute(f"INSERT INTO {ledger.table} (no, kind) VALUES ('B-{n + 1:07d}', 'plain')")
                    connection.commit()
                except pymysql.Error as error:
                    if error.args[0] not in (ER.LOCK_DEADLOCK, ER.DUP_ENTRY):
                        raise
                    connection.rollback()

    with ThreadPoolExecutor() as pool, open_hook(conn_id, isolation) as hook:
        rival = pool.submit(plain_recipe)
        try:
            until(ledger.column, 60)
            issued = [ledger.serials("B-{n:07d}", timeout=20).insert(hook, {"kind": "ours"}) for _ in range(20)]
        finally:
            done.set()
        rival.result()
    stored = dict(server.sql(f"SELECT no, kind FROM {ledger.table}"))
    assert stored.keys() == {f"B-{n:07d}" for n in range(1, len(stored) + 1)}
    assert [number for number, kind in sorted(stored.items()) if kind == "ours"] == issued


def race_two_tries(server, ledger, conn_id):
    """The second try starts, in another month, while the first has not committed. Returns their numbers."""
    serials, row = ledger.serials(), {"ref": "run"}
    with ThreadPoolExecutor() as pool, open_hook(conn_id) as one, open_hook(conn_id) as other:
        serials.insert(other, {}, date=MAY)
        serials.insert(other, {}, date="2026-04-01")
        with serials.transaction(one, row, date="2026-03-01", once_per=["ref"]) as (first, _):
            second = pool.submit(serials.insert, other, row, date=MAY, once_per=["ref"])
            until(lambda: second.done() or someone_waits_for_a_named_lock(server), 60)
        return first, second.result()


def test_two_tries_that_race_get_one_number(server, ledger, conn_id):
    assert race_two_tries(server, ledger, conn_id) == ("B-202603-0001", "B-202603-0001")
    assert ledger.column("ref").count("run") == 1


def test_without_the_named_lock_they_would_get_two(server, ledger, conn_id, monkeypatch):
    monkeypatch.setattr(OncePer, "locks", lambda self: [])
    monkeypatch.setattr(OncePer, "lock_sql", lambda self, place: "CONCAT('of ',CONNECTION_ID())")
    assert race_two_tries(server, ledger, conn_id) == ("B-202603-0001", "B-202605-0002")


@pytest.mark.parametrize("committed", [False, True])
def test_a_try_that_dies_around_its_commit_leaves_one_row_to_its_retry(ledger, conn_id, committed):
    def issue(hook):
        return ledger.serials().insert(hook, {"ref": "run"}, date=APRIL, once_per=["ref"])

    class Doomed(MySqlLockHook):
        @contextmanager
        def transaction(self):
            with super().transaction() as cursor:
                yield cursor
                if not committed:
                    os.kill(os.getpid(), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)

    process = fork.Process(target=lambda: issue(Doomed(conn_id)))
    process.start()
    process.join()
    assert (process.exitcode, len(ledger.column())) == (-signal.SIGKILL, committed)
    with open_hook(conn_id) as hook:
        assert [issue(hook)] == ledger.column() == april(1)


def test_a_writer_waits_for_an_open_block_and_takes_its_number_if_that_rolls_back(server, ledger, conn_id):
    serials = ledger.serials()
    with ThreadPoolExecutor() as pool, open_hook(conn_id) as one, open_hook(conn_id) as other:
        with suppress(KeyError), serials.transaction(one, {}, date=APRIL):
            waiter = pool.submit(serials.insert, other, {}, date=APRIL)
            until(lambda: someone_waits_for_a_named_lock(server) or someone_waits_for_a_row(server), 60)
            raise KeyError
        assert [waiter.result()] == ledger.column() == april(1)


def test_a_wait_ends_with_the_timeout(ledger, conn_id):
    with open_hook(conn_id) as one, open_hook(conn_id) as other:
        other.run("SET SESSION innodb_lock_wait_timeout=1")
        with ledger.serials().transaction(one, {}, date=APRIL), pytest.raises(SerialNumberError, match="raise timeout"):
            ledger.serials(timeout=0.1).insert(other, {}, date=APRIL)
        assert [ledger.serials().insert(other, {}, date=APRIL)] == april(2)


def test_a_waiter_stops_when_the_lock_of_its_task_is_lost(server, ledger, conn_id, lock_name):
    def cut_off():
        until(lambda: someone_waits_for_a_named_lock(server) or someone_waits_for_a_row(server), 60)
        server.sql(f"KILL {server.sql('SELECT IS_USED_LOCK(%s)', [lock_name])[0][0]}")

    with ThreadPoolExecutor() as pool, open_hook(conn_id) as one, open_hook(conn_id) as other:
        with ledger.serials().transaction(one, {}, date=APRIL):
            pool.submit(cut_off)
            with pytest.raises(LockLostError), other.lock(lock_name):
                ledger.serials().insert(other, {}, date=APRIL)
        assert ledger.column() == april(1)


def insert_through_a_deadlock(server, ledger, conn_id):
    """A rival has our row's unique code, then asks for our number. It has written more, so we are the victim."""
    with ThreadPoolExecutor() as pool, open_hook(conn_id) as hook, server.connect(autocommit=False) as rival:
        ledger.serials().insert(hook, {}, date=APRIL)
        cursor = rival.cursor()
        cursor.executemany(f"INSERT INTO {ledger.table} (no, code) VALUES (%s, %s)", [(f"A{n}", n) for n in range(50)])
        ours = pool.submit(ledger.serials().insert, hook, {"code": 7}, date=APRIL)
        until(lambda: someone_waits_for_a_row(server), 60)
        cursor.execute(f"SELECT * FROM {ledger.table} WHERE no=%s FOR UPDATE", april(2))
        rival.rollback()
        return ours.result()


def test_a_deadlock_is_retried(server, ledger, conn_id):
    assert [insert_through_a_deadlock(server, ledger, conn_id)] == april(2)


def test_without_retries_the_deadlock_would_reach_the_caller(server, ledger, conn_id, monkeypatch):
    for module in (issuing, shortcut):
        monkeypatch.setattr(module, "CONFLICTS", ())
    with pytest.raises(pymysql.OperationalError, match="Deadlock"):
        insert_through_a_deadlock(server, ledger, conn_id)


def test_a_lock_wait_that_times_out_is_retried(server, ledger, conn_id):
    def waits():
        return int(server.sql("SHOW GLOBAL STATUS LIKE 'Innodb_row_lock_waits'")[0][1])

    with ThreadPoolExecutor() as pool, open_hook(conn_id) as hook, server.connect(autocommit=False) as rival:
        hook.run("SET SESSION innodb_lock_wait_timeout=1")
        rival.cursor().execute(f"INSERT INTO {ledger.table} (code) VALUES (7)")
        before = waits()
        ours = pool.submit(ledger.serials().insert, hook, {"code": 7}, date=APRIL)
        until(lambda: waits() >= before + 2, 60)
        rival.rollback()
        assert [ours.result()] == april(1)


@pytest.mark.parametrize("obstacle", ["LOCK TABLES {} WRITE", "FLUSH TABLES WITH READ LOCK", "a row lock"])
def test_the_timeout_ends_every_kind_of_wait(server, ledger, conn_id, obstacle):
    """The session's own limits are an hour, so a call that obeys only those would hang."""
    server.sql(f"INSERT INTO {ledger.table} (code) VALUES (7)")
    serials = ledger.serials(timeout=0.5)
    limits = "SELECT @@lock_wait_timeout, @@innodb_lock_wait_timeout"

    def call(way, warm):
        with open_hook(conn_id) as hook:
            hook.run("SET lock_wait_timeout=3600, innodb_lock_wait_timeout=3601")
            day = f"20{len(way)}{warm:d}-01-01"  # Each in a series of its own.
            if warm:
                ledger.serials().insert(hook, {}, date=day)
            ready.wait(60)
            blocked.wait(60)
            with pytest.raises(SerialNumberError, match="raise timeout"):
                serials.insert(hook, {"code": 7}, date=day) if way == "new" else serials.assign(
                    hook, {"code": 7}, date=day
                )
            return hook.get_first(limits)

    ready, blocked = threading.Barrier(5), threading.Event()
    with ThreadPoolExecutor(4) as pool, server.connect(autocommit=False) as rival:
        calls = [pool.submit(call, way, warm) for way in ("new", "draft") for warm in (False, True)]
        ready.wait(60)
        row_lock = f"DELETE FROM {ledger.table} WHERE code=7"
        rival.cursor().execute(row_lock if obstacle == "a row lock" else obstacle.format(ledger.table))
        blocked.set()
        assert [one.result(60) for one in calls] == [(3600, 3601)] * 4


def test_the_timeout_ends_a_commit_that_waits_for_a_backup(server, ledger, conn_id):
    with open_hook(conn_id) as hook:
        block = ledger.serials("{n}", timeout=0.5).transaction(hook, {})
        with server.connect() as backup, pytest.raises(SerialNumberError, match="raise timeout"), block:
            backup.cursor().execute("FLUSH TABLES WITH READ LOCK")
        assert [ledger.serials("{n}").insert(hook, {})] == ledger.column() == ["1"]


@pytest.mark.parametrize("once_per", [None, "ref"])
@pytest.mark.parametrize(("busy", "others"), [("US", ["EU", "UK", "ZA"]), ("EU", ["US", "AU"])])
def test_an_open_block_holds_up_no_other_series(ledger, conn_id, once_per, busy, others):
    serials, refs = ledger.serials("{kind}-{n}", timeout=0), itertools.count()

    def row(kind):
        return {"kind": kind, "ref": next(refs)}

    with open_hook(conn_id) as one, open_hook(conn_id) as other:
        serials.insert(other, row("EU"), once_per=once_per)
        with serials.transaction(one, row(busy), once_per=once_per):
            for kind in others:
                with serials.transaction(other, row(kind), once_per=once_per):
                    pass
                serials.insert(other, row(kind), once_per=once_per)
                serials.insert_many(other, [row(kind), row(kind)], once_per=once_per)
            assert len(ledger.column()) == 1 + 4 * len(others)


def test_blocks_with_once_per_in_two_series_end_in_either_order(ledger, conn_id):
    serials = ledger.serials("{kind}-{n}", timeout=0)
    with open_hook(conn_id) as one, open_hook(conn_id) as other, ExitStack() as second:
        with serials.transaction(one, {"kind": "EU", "ref": "a"}, once_per="ref"):
            second.enter_context(serials.transaction(other, {"kind": "US", "ref": "b"}, once_per="ref"))
        assert ledger.column() == ["EU-1"]
    assert ledger.column() == ["EU-1", "US-1"]


def test_a_second_assign_waits_for_the_first_and_gets_its_number(server, ledger, conn_id):
    server.sql(f"INSERT INTO {ledger.table} (code) VALUES (7)")
    serials = ledger.serials()
    with ThreadPoolExecutor() as pool, open_hook(conn_id) as one, open_hook(conn_id) as other:
        serials.insert(other, {}, date=MAY)
        with serials.transaction(one, {}, date=APRIL):
            first = serials.assign(one, {"code": 7}, date=APRIL)
            second = pool.submit(serials.assign, other, {"code": 7}, date=MAY)
            until(lambda: someone_waits_for_a_row(server), 60)
        assert [first] == [second.result()] == april(2)
        assert serials.insert(other, {}, date=MAY) == "B-202605-0002"


def test_a_draft_that_is_edited_meanwhile_is_numbered_as_it_is_in_the_end(server, ledger, conn_id):
    server.sql(f"INSERT INTO {ledger.table} (code, kind) VALUES (7, 'EU')")
    serials = ledger.serials("{kind}-{n}")
    with ThreadPoolExecutor() as pool, open_hook(conn_id) as hook, server.connect(autocommit=False) as editor:
        editor.cursor().execute(f"UPDATE {ledger.table} SET kind='US' WHERE code=7")
        number = pool.submit(serials.assign, hook, {"code": 7})
        until(lambda: someone_waits_for_a_row(server), 60)
        editor.commit()
        assert (number.result(), serials.last(hook, {"kind": "EU"})) == ("US-1", None)


def test_a_second_number_in_a_block_follows_those_committed_since_the_block_began(ledger, conn_id):
    serials = ledger.serials("{kind}-{n}")
    with open_hook(conn_id) as one, open_hook(conn_id) as other, serials.transaction(one, {"kind": "CN"}):
        assert one.get_records(f"SELECT no FROM {ledger.table}")
        serials.insert_many(other, [{"kind": "INV"}] * 500)
        assert serials.insert(one, {"kind": "INV"}) == "INV-501"


@pytest.mark.parametrize(("number", "lock"), [("EU-1", " FOR UPDATE"), (None, "")], ids=["locked", "a draft"])
def test_a_block_does_not_repeat_a_newer_row_that_is_locked_or_a_draft(server, ledger, hook, number, lock):
    serials = ledger.serials("{kind}-{n}")

    def block():
        with serials.transaction(hook, {"kind": "CN"}):
            server.sql(f"INSERT INTO {ledger.table} (no, ref) VALUES (%s, 'a')", [number])
            editor.cursor().execute(f"SELECT * FROM {ledger.table} WHERE id=2{lock}")
            serials.insert(hook, {"kind": "US", "ref": "a"}, once_per="ref")

    with server.connect(autocommit=False) as editor, pytest.raises(SerialNumberError, match="Run the block again"):
        block()
    assert ledger.column() == [number]


def test_a_block_can_replace_a_row_that_it_has_voided(ledger, hook):
    serials, row = ledger.serials("{n}"), {"ref": "a"}
    serials.insert(hook, row, once_per="ref")
    with serials.transaction(hook, {"ref": "credit"}) as (_, cursor):
        cursor.execute(f"UPDATE {ledger.table} SET ref='void' WHERE id=1")
        assert serials.insert(hook, row, once_per="ref") == "3"
    assert ledger.column("ref") == ["void", "credit", "a"]


def test_blocks_whose_rows_share_the_indexed_once_per_column_do_not_wait_for_each_other(ledger, conn_id):
    serials, once_per = ledger.serials("{kind}-{n}", timeout=0), ["ref", "kind"]
    with (
        open_hook(conn_id) as one,
        open_hook(conn_id) as other,
        serials.transaction(one, {"kind": "EU", "ref": "run"}, once_per=once_per),
        serials.transaction(other, {"kind": "US", "ref": "run"}, once_per=once_per),
    ):
        serials.insert(other, {"kind": "CN", "ref": "run"}, once_per=once_per)
    assert ledger.column() == ["EU-1", "US-1", "CN-1"]


def test_a_block_reads_a_newer_row_as_its_own_session_would(server, hook):
    ledger = Ledger(server, "default", "no VARCHAR(9) UNIQUE, ref VARCHAR(9), at TIMESTAMP NULL, INDEX (ref)")
    serials, row = ledger.serials("{n}"), {"ref": "é\\'", "at": "2026-04-01 08:00:00"}
    hook.run("SET time_zone='+05:00', sql_mode='NO_BACKSLASH_ESCAPES'")
    ((at,),) = hook.get_records("SELECT UNIX_TIMESTAMP(%s)", [row["at"]])

    def block():
        with serials.transaction(hook, {}):
            server.sql(f"INSERT INTO {ledger.table} VALUES (9, 'X', %s, FROM_UNIXTIME(%s))", [row["ref"], at])
            serials.insert(hook, row, once_per=["ref", "at"])

    with pytest.raises(SerialNumberError, match="the same row, as X"):
        block()


def test_a_block_does_not_repeat_a_row_that_was_committed_since_it_began(ledger, conn_id):
    serials = ledger.serials("{kind}-{n}")

    def block():
        with serials.transaction(one, {"kind": "CN"}):
            one.get_records(f"SELECT no FROM {ledger.table}")
            serials.insert(other, {"kind": "EU", "ref": "a"}, once_per="ref")
            return serials.insert(one, {"kind": "US", "ref": "a"}, once_per="ref")

    with open_hook(conn_id) as one, open_hook(conn_id) as other:
        with pytest.raises(SerialNumberError, match=r"committed the same row, as EU-1\. Run the block again"):
            block()
        assert block() == "EU-1"
    assert ledger.column() == ["EU-1", "CN-1"]


def test_under_snapshot_isolation_a_block_that_is_overtaken_is_rolled_back_whole(mariadb, source, make_conn):
    ledger, conn_id = Ledger(mariadb, source), make_conn(mariadb)
    serials = ledger.serials("{kind}-{n}")

    def block(meanwhile):
        with serials.transaction(one, {"kind": "CN"}):
            serials.insert_many(other, meanwhile)
            return serials.insert(one, {"kind": "INV"})

    with open_hook(conn_id) as one, open_hook(conn_id) as other:
        one.run("SET SESSION innodb_snapshot_isolation=ON")
        with pytest.raises(SerialNumberError, match="Run the block again"):
            block([{"kind": "INV"}])
        assert block([]) == "INV-2"
    assert ledger.column() == ["INV-1", "CN-1", "INV-2"]


def test_blocks_that_take_two_series_in_opposite_orders_leave_one_whole(ledger, conn_id):
    serials, both_open = ledger.serials("{kind}-{n}"), threading.Barrier(2)

    def block(first, second):
        with open_hook(conn_id) as hook, serials.transaction(hook, {"kind": first}):
            both_open.wait(60)
            serials.insert(hook, {"kind": second})

    with ThreadPoolExecutor() as pool:
        (error,) = filter(None, [one.exception() for one in [pool.submit(block, *order) for order in ("AB", "BA")]])
    assert isinstance(error, SerialNumberError)
    assert "in one order" in str(error)
    assert sorted(ledger.column()) == ["A-1", "B-1"]
