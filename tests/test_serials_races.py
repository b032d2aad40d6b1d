"""Serial numbers from many writers at once, some of which fail or die."""

import itertools
import multiprocessing
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress

import pymysql
import pytest
from pymysql.constants import ER
from serials_support import APRIL, Ledger, april

from airflow_provider_mysqllock._serials import issuing, one_trip
from airflow_provider_mysqllock._serials.sql import Link
from airflow_provider_mysqllock.errors import LockLostError
from airflow_provider_mysqllock.hooks import MySqlLockHook
from airflow_provider_mysqllock.serials import SerialNumberError
from devstack.wait import until

WRITERS = 16
MAY = "2026-05-01"
fork = multiprocessing.get_context("fork")
at_both_levels = pytest.mark.parametrize("isolation", ["REPEATABLE READ", "READ COMMITTED"])


@pytest.fixture(params=["default", "counter"])
def ledger(request, server):
    return Ledger(server, request.param)


def open_hook(conn_id, isolation="REPEATABLE READ"):
    return MySqlLockHook(conn_id, init_command=f"SET SESSION TRANSACTION ISOLATION LEVEL {isolation}")


def someone_waits_for_a_named_lock(server):
    return server.sql("SELECT 1 FROM information_schema.processlist WHERE state='User lock'")


def someone_waits_for_a_row(server):
    return server.sql("SHOW GLOBAL STATUS LIKE 'Innodb_row_lock_current_waits'")[0][1] != "0"


def write_until_killed(ledger, hook, seed, in_may, receipts):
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
    with open_hook(conn_id) as hook:
        hook.get_conn()  # Airflow's imports on first use would take the writers' time.
    rng, seeds, receipts = random.Random(7), itertools.count(), tmp_path / "receipts"
    in_may = fork.RawValue("b", False)

    def start():
        arguments = (ledger, open_hook(conn_id, isolation), next(seeds), in_may, receipts)
        process = fork.Process(target=write_until_killed, args=arguments)
        process.start()
        return process

    def kill(process):
        process.kill()
        process.join()
        return process.exitcode

    def rows():
        return server.sql(f"SELECT MAX(id) FROM {ledger.table}")[0][0]

    def count(month):
        return server.sql(f"SELECT COUNT(*) FROM {ledger.table} WHERE no LIKE 'B-2026{month}%'")[0][0]

    writers, exits = [start() for _ in range(WRITERS)], []
    try:
        while len(exits) < 20 or count("04") < 10_100 or count("05") < 100:
            goal = rows() + rng.randrange(5, 25)
            until(lambda goal=goal: rows() >= goal, 120, "more rows", interval=0.005)
            in_may.value = in_may.value or count("04") > 9950
            exits.append(kill(writers.pop(rng.randrange(WRITERS))))
            writers.append(start())
    finally:
        exits += [kill(process) for process in writers]

    assert set(exits) == {-signal.SIGKILL}, "a writer got an error"
    stored = dict(server.sql(f"SELECT no, ref FROM {ledger.table}"))
    for prefix in ("B-202604-", "B-202605-"):
        numbers = {number for number in stored if number.startswith(prefix)}
        assert numbers == {f"{prefix}{n:04d}" for n in range(1, len(numbers) + 1)}
    returned = [tuple(line.split()) for line in receipts.read_text().split("\n")[:-1]]
    assert len(set(returned)) == len(returned) > 200
    assert set(returned) <= stored.items()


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
    monkeypatch.setattr(Link, "holding", lambda *args: nullcontext())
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
    for module in (issuing, one_trip):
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
