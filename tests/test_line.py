"""Waiters are served in the order in which they came, and nobody gives up over a lock that is free."""

import asyncio
import random
import threading
import time
from functools import partial

import pytest
from holders import owner
from rivals import held
from waiters import Line, Waiter

from airflow_provider_mysqllock._core.lock import line
from airflow_provider_mysqllock._core.lock.claims import Exclusive
from airflow_provider_mysqllock._core.lock.names import parse_name
from airflow_provider_mysqllock._core.lock.waiting import Request, Wait
from airflow_provider_mysqllock.errors import LockBusyError
from airflow_provider_mysqllock.hooks import HeldLock, MySqlLockHook
from airflow_provider_mysqllock.triggers import MySqlLockTrigger
from devstack.wait import until


@pytest.fixture
def queue(conn_id, lock_name):
    with Line(conn_id, lock_name) as queue:
        yield queue


class Deferred(threading.Thread):
    """A trigger, and then what its task does when it is woken."""

    def __init__(self, conn_id, name, then):
        super().__init__(daemon=True)
        self.conn_id, self.lock_name, self.then, self.leave = conn_id, name, then, None
        self.start()

    async def event(self):
        self.leave = partial(asyncio.get_running_loop().call_soon_threadsafe, asyncio.current_task().cancel)
        return (await anext(MySqlLockTrigger([self.lock_name], self.conn_id, since=time.time()).run())).payload

    def run(self):
        try:
            event = asyncio.run(self.event())
        except asyncio.CancelledError:
            return
        wait = Wait(0)
        wait.in_turn = event["timed_out"] is False
        with (
            MySqlLockHook(self.conn_id) as hook,
            HeldLock(hook, Request([Exclusive(parse_name(self.lock_name))], wait)),
        ):
            self.then()


def serve(server, conn_ids, lock_name, queue, count, deferred_share):
    """Line up waiters one by one, let a fifth leave, free the lock, and give the expected and the real order."""
    rng, served, waiters = random.Random(1), [], []
    with held(server, lock_name):
        for number in range(count):
            note = partial(served.append, number)
            if rng.random() < deferred_share:
                waiters.append(Deferred(rng.choice(conn_ids), lock_name, note))
            else:
                waiters.append(Waiter(conn_ids[0], lock_name, then=note))
            queue.reaches(number + 1)
        leavers = rng.sample(range(count), count // 5)
        for leaver in (waiters[number] for number in leavers):
            leaver.leave() if isinstance(leaver, Deferred) else server.sql(f"KILL {leaver.hook._session().main_id}")
    for waiter in waiters:
        waiter.join(120)
    return [number for number in range(count) if number not in leavers], served


@pytest.mark.parametrize("count", [20, pytest.param(100, marks=pytest.mark.slow)])
def test_waiters_on_workers_and_in_two_triggerers_are_served_in_order(server, make_conn, lock_name, queue, count):
    expected, served = serve(server, [make_conn(server), make_conn(server)], lock_name, queue, count, 0.4)

    assert served == expected
    until(lambda: queue.ids() == [])


def test_without_the_line_waiters_are_served_out_of_order(mysql, make_conn, lock_name, monkeypatch):
    monkeypatch.setattr(line.Position, "advance", lambda *args: True)
    conn_id, served, waiters = make_conn(mysql), [], []
    with held(mysql, lock_name):
        for number in range(12):
            waiters.append(Waiter(conn_id, lock_name, then=partial(served.append, number)))
            time.sleep(0.17)  # Over two of a wait's slices in all.
    for waiter in waiters:
        waiter.join(60)

    assert sorted(served) == list(range(12)) != served


def test_a_holder_that_asks_again_goes_behind_those_who_wait(hook, conn_id, lock_name, queue):
    served = []
    with hook.lock(lock_name):
        for number in range(3):
            Waiter(conn_id, lock_name, then=partial(served.append, number))
            queue.reaches(number + 1)
    with hook.lock(lock_name, timeout=60):
        assert served == [0, 1, 2]


@pytest.mark.parametrize("timeout", [0, 0.3])
def test_one_that_would_give_up_takes_a_free_lock_whoever_is_in_line(hook, server, lock_name, timeout):
    with held(server, parse_name(lock_name).companion("line:0")):
        began = time.monotonic()
        assert hook.acquire(lock_name, timeout)
        assert time.monotonic() - began >= timeout


@pytest.mark.parametrize("busy", [0, 1])
@pytest.mark.parametrize("part", ["name", "work"])
def test_a_waiter_for_a_list_holds_none_of_its_names_while_another_is_busy(
    hook, server, conn_id, lock_name, busy, part
):
    names = [f"{lock_name}.ledger", f"{lock_name}.payouts"]
    blocking = names[busy] if part == "name" else parse_name(names[busy]).companion(part)
    with held(server, blocking), Line(conn_id, names[0]) as first, Line(conn_id, names[1]) as second:
        waiter = Waiter(conn_id, names)
        first.reaches(1)
        second.reaches(1)
        for _ in range(30):
            with hook.lock(names[1 - busy]):
                time.sleep(0.01)
        assert not waiter.holds.is_set()
    assert waiter.held().finish() is None


def test_the_holder_of_one_name_gets_another_past_a_waiter_for_both(hook, conn_id, lock_name, monkeypatch):
    monkeypatch.setattr(line, "OVERTAKE_AFTER", 0.5)
    names = [f"{lock_name}.a", f"{lock_name}.b"]
    for ours, other in (names, names[::-1]):
        with hook.lock(ours), Line(conn_id, other) as queue:
            waiter = Waiter(conn_id, names)
            queue.reaches(1)
            with hook.lock(other, timeout=None):
                assert not waiter.holds.is_set()
        assert waiter.held().finish() is None


def test_a_waiter_that_times_out_or_is_killed_holds_nobody_up(server, conn_id, lock_name, queue):
    with held(server, lock_name):
        killed = Waiter(conn_id, lock_name)
        queue.reaches(1)
        last = Waiter(conn_id, lock_name)
        queue.reaches(2)
        assert isinstance(Waiter(conn_id, lock_name, 0.2).finish(), LockBusyError)
        server.sql(f"KILL {killed.hook._session().main_id}")
        until(lambda: queue.ids() == [last.hook._session().main_id])
    assert last.held().finish() is None
    assert (queue.ids(), owner(server, lock_name)) == ([], None)


def test_waiters_past_the_last_place_are_served_too(server, conn_id, lock_name, queue, monkeypatch):
    monkeypatch.setattr(line, "MAX_LENGTH", 3)
    served = []
    with held(server, lock_name):
        waiters = [Waiter(conn_id, lock_name, then=partial(served.append, number)) for number in range(6)]
        queue.reaches(3)
    for waiter in waiters:
        waiter.join(60)

    assert sorted(served) == list(range(6))


def test_a_line_that_never_empties_keeps_its_order_round_the_ring(conn_id, lock_name, queue, monkeypatch):
    monkeypatch.setattr(line, "PLACES", 12)
    waiters = [Waiter(conn_id, lock_name).held()]
    for _ in range(30):
        while len(waiters) < 5:
            waiters.append(Waiter(conn_id, lock_name))
            until(lambda: queue.ids() == [waiter.hook._session().main_id for waiter in waiters[1:]])
        assert waiters.pop(0).finish() is None
        waiters[0].held()
    assert [waiter.finish() for waiter in waiters] == [None] * 4


@pytest.mark.parametrize("max_holders", [1, 2])
def test_waiting_works_in_any_sql_mode(server, make_conn, hook, lock_name, max_holders):
    mode = "ORACLE" if server.flavor == "mariadb" else "ANSI"
    with MySqlLockHook(make_conn(server), init_command=f"SET sql_mode='{mode}'") as odd:
        with hook.lock(lock_name):
            assert not odd.acquire(lock_name, 0.1, max_holders=max_holders)
        assert odd.acquire(lock_name, 30, max_holders=max_holders)


def test_each_place_is_seen(hook, server, lock_name):
    name, conn = parse_name(lock_name), hook._session().main
    with held(server) as cursor:
        for place in range(line.PLACES):
            cursor.execute("DO RELEASE_ALL_LOCKS(), GET_LOCK(%s, 0)", [name.companion(f"line:{place}")])
            assert line.places(conn, name) == [place]


def test_the_line_is_stored_like_this(server, conn_id, lock_name, queue):
    with held(server, lock_name):
        waiters = [Waiter(conn_id, lock_name, then=list) for _ in range(2)]
        queue.reaches(2)
        prefix = f"mysqllock:{parse_name(lock_name).key}"
        first, second = queue.ids()
        until(
            lambda: (
                [owner(server, f"{prefix}:{role}") for role in ("line:0", "line:1", "writer")] == [first, second, first]
            )
        )
    assert [waiter.finish() for waiter in waiters] == [None, None]
