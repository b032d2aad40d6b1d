"""Serial numbers beside the released package, as during an upgrade."""

import ast
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from serials_support import Ledger, someone_waits_for_a_named_lock

from airflow_provider_mysqllock._core.lock.transient import TransientLocks
from airflow_provider_mysqllock._serials.issuing import Block
from airflow_provider_mysqllock.hooks import MySqlLockHook
from airflow_provider_mysqllock.serials import SerialNumberError
from devstack import released
from devstack.wait import until

PATTERN = "{kind}-{n}"
SPACERS = ("C", "D", "F", "G")
"""Rows between the series AU, EU and US. The released code's locking read waits for its series' neighbours."""

# It evaluates one expression for each line of its input.
PROGRAM = """
import logging, os, sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from airflow_provider_mysqllock.hooks import MySqlLockHook
from airflow_provider_mysqllock.serials import SerialNumbers

assert not hasattr(SerialNumbers, "assign"), "This is not the released package."
logging.disable()
stack = ExitStack()

def connect(connection, **options):
    global hook, serials
    stack.close()
    os.environ["AIRFLOW_CONN_OLD"] = connection
    hook, serials = MySqlLockHook("old"), SerialNumbers(**options)

def insert(kind, ref=None, on=None):
    return serials.insert(on or hook, {"kind": kind, "ref": ref}, once_per=ref and ["ref"])

def open_block(kind, ref):
    return stack.enter_context(serials.transaction(hook, {"kind": kind, "ref": ref}, once_per=["ref"]))[0]

def insert_on_threads(work):
    def write(rows):
        with MySqlLockHook("old") as own:
            return [insert(kind, ref, own) for kind, ref in rows]
    with ThreadPoolExecutor(len(work)) as pool:
        return list(pool.map(write, work))

for line in sys.stdin:
    try:
        answer = eval(line)
    except Exception as error:
        answer = repr(error)
    print("answer", ascii(answer), flush=True)
"""


class OldWriter:
    def __init__(self, process):
        self.process = process

    def send(self, expression):
        print(expression, file=self.process.stdin, flush=True)

    def answer(self):
        return ast.literal_eval(next(line[7:] for line in self.process.stdout if line.startswith("answer ")))

    def __call__(self, expression):
        self.send(expression)
        return self.answer()

    def use(self, ledger):
        options = {"table": ledger.table, "column": "no", "pattern": PATTERN, "counter_table": ledger.counters}
        assert self(f"connect({ledger.server.connection_json()!r}, **{options!r})") is None
        return ledger


@pytest.fixture(scope="module")
def old():
    tree, pipe = released.tree(), subprocess.PIPE
    env = os.environ | {"PYTHONPATH": str(tree)}
    command = [sys.executable, "-c", PROGRAM]
    with subprocess.Popen(command, cwd=tree, env=env, stdin=pipe, stdout=pipe, encoding="utf-8") as process:
        yield OldWriter(process)
        process.kill()


@pytest.fixture(params=["default", "counter"])
def ledger(request, server, old):
    ledger = old.use(Ledger(server, request.param))
    ledger.add(*SPACERS)
    return ledger


def stored(ledger):
    return [number for number in ledger.column() if number not in SPACERS]


def insert(ledger, hook, kind, ref=None):
    return ledger.serials(PATTERN).insert(hook, {"kind": kind, "ref": ref}, once_per=ref and "ref")


def block(ledger, hook, kind, ref, **options):
    return ledger.serials(PATTERN, **options).transaction(hook, {"kind": kind, "ref": ref}, once_per="ref")


def test_each_release_goes_on_from_the_others_counters(server, old, hook):
    ledger = old.use(Ledger(server, "counter"))
    for n in (1, 4):
        assert old("insert('inv')") == f"inv-{n}"
        server.sql(f"DELETE FROM {ledger.table}")
        assert [insert(ledger, hook, "INV"), insert(ledger, hook, "INV")] == [f"INV-{n + 1}", f"INV-{n + 2}"]
        server.sql(f"DELETE FROM {ledger.table}")


def test_the_counter_rows_of_two_equal_spellings_go_on_as_one(server, old, hook):
    ledger = old.use(Ledger(server, "counter"))
    assert old("[insert(kind) for kind in ('ZÜRICH', 'Zürich', 'Zürich')]") == ["ZÜRICH-1", "Zürich-2", "Zürich-3"]
    assert len(server.sql(f"SELECT * FROM {ledger.counters}")) == 2
    for n, kind in enumerate(["ZÜRICH", "ZÜRICH", "Zürich", "Zurich", "Zürich", "ZÜRICH"], 4):
        server.sql(f"DELETE FROM {ledger.table}")
        assert insert(ledger, hook, kind) == f"{kind}-{n}"


@pytest.mark.parametrize("warm", [False, True])
def test_a_new_try_waits_for_an_old_one(server, ledger, old, hook, warm):
    if warm:
        insert(ledger, hook, "US")
    assert old("open_block('EU', 'run')") == "EU-1"
    with ThreadPoolExecutor() as pool:
        second = pool.submit(insert, ledger, hook, "US", "run")
        until(lambda: second.done() or someone_waits_for_a_named_lock(server), 60)
        old("stack.close()")
        assert second.result() == "EU-1"


def race_an_old_try(server, ledger, old, hook):
    with block(ledger, hook, "US", "run"):
        old.send("insert('EU', 'run')")
        until(lambda: stored(ledger) or someone_waits_for_a_named_lock(server), 60)
    return old.answer()


def test_an_old_try_waits_for_a_new_one(server, ledger, old, hook):
    assert [race_an_old_try(server, ledger, old, hook)] == stored(ledger) == ["US-1"]


def test_without_the_tables_lock_it_would_not(server, ledger, old, hook, monkeypatch):
    monkeypatch.setattr(TransientLocks, "own_or_borrow", lambda *args, **kwargs: True)
    monkeypatch.setattr(Block, "confirm", lambda *args: None)
    assert race_an_old_try(server, ledger, old, hook) == "EU-1"


def outlast_the_owner(ledger, conn_id, meanwhile):
    """A block borrows the table's lock from another, which ends first. That lets an old writer in."""
    with MySqlLockHook(conn_id) as one, MySqlLockHook(conn_id) as other, ExitStack() as borrower:
        with block(ledger, one, "AU", "first"):
            borrower.enter_context(block(ledger, other, "US", "run", timeout=0.5))
        meanwhile()


def test_a_block_that_outlasts_the_locks_owner_gives_way_to_an_old_try(ledger, old, conn_id):
    with pytest.raises(SerialNumberError, match="committed the same row, as EU-1"):
        outlast_the_owner(ledger, conn_id, lambda: old("insert('EU', 'run')"))
    assert stored(ledger) == ["AU-1", "EU-1"]


def test_it_gives_way_to_an_old_try_that_has_not_committed_too(ledger, old, conn_id):
    with pytest.raises(SerialNumberError, match="earlier release"):
        outlast_the_owner(ledger, conn_id, lambda: old("open_block('EU', 'run')"))
    old("stack.close()")
    assert stored(ledger) == ["AU-1", "EU-1"]


def test_it_commits_if_the_old_writer_had_another_row(ledger, old, conn_id):
    outlast_the_owner(ledger, conn_id, lambda: old("insert('EU', 'other')"))
    assert stored(ledger) == ["AU-1", "US-1", "EU-1"]


def test_without_the_second_look_it_would_repeat_the_row(ledger, old, conn_id, monkeypatch):
    monkeypatch.setattr(Block, "confirm", lambda *args: None)
    outlast_the_owner(ledger, conn_id, lambda: old("insert('EU', 'run')"))
    assert ledger.column("ref").count("run") == 2


@pytest.mark.slow
def test_old_and_new_writers_together_leave_each_ref_once_and_no_gap(server, ledger, old, conn_id):
    """All try the same refs, each in a series of its own choice. Every third row has no `once_per`."""
    work = [[("AB"[writer % 2], f"r{step}" if step % 3 else None) for step in range(45)] for writer in range(4)]

    def write(rows):
        with MySqlLockHook(conn_id) as hook:
            return [insert(ledger, hook, kind, ref) for kind, ref in rows]

    old.send(f"insert_on_threads({work!r})")
    until(lambda: stored(ledger), 60, interval=0.005)
    with ThreadPoolExecutor(4) as pool:
        issued = [*pool.map(write, work), *old.answer()]
    refs = dict(server.sql(f"SELECT no, ref FROM {ledger.table} WHERE no NOT IN %s", [SPACERS]))
    assert len(refs) == 30 + 8 * 15
    assert [[refs[number] for number in numbers] for numbers in issued] == [[ref for _, ref in work[0]]] * 8
    for kind in "AB":
        numbers = sorted(int(number[2:]) for number in refs if number[0] == kind)
        assert numbers == list(range(1, len(numbers) + 1))
