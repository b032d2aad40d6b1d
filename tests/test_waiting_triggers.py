"""The trigger on a real server, in an event loop of the test's own."""

import asyncio
import time

import pytest
from rivals import held
from waiters import Line

from airflow_provider_mysqllock._core.lock import turns
from airflow_provider_mysqllock._core.lock import waitlist as _waitlist
from airflow_provider_mysqllock._core.lock.line import Position
from airflow_provider_mysqllock._core.lock.names import parse_name, run_badge_prefix
from airflow_provider_mysqllock.hooks import MySqlLockHook
from airflow_provider_mysqllock.triggers import MySqlLockTrigger
from devstack.wait import until


@pytest.fixture(autouse=True)
def no_waitlist_outlives_its_test(monkeypatch):
    monkeypatch.setattr(_waitlist, "TURN", 2)
    monkeypatch.setattr(_waitlist, "_QUIET", 0.01)
    yield
    for waitlist in list(_waitlist._waitlists.values()):
        waitlist._conn.sever("was ended by the test")
    until(lambda: not _waitlist._waitlists)


def start(*args, **kwargs):
    """Run a trigger as the triggerer does: made anew from what it serialized."""
    trigger = MySqlLockTrigger(**MySqlLockTrigger(*args, **kwargs).serialize()[1])

    async def first_event():
        return (await anext(trigger.run())).payload

    return asyncio.create_task(first_event())


async def eventually(predicate):
    return await asyncio.to_thread(until, predicate)


async def waiting(count):
    await eventually(lambda: sum(len(each.waiters) for each in list(_waitlist._waitlists.values())) == count)


@pytest.fixture
def looks(monkeypatch):
    """`await looks()` returns once the waitlists have asked the server several more times."""
    made, look = [], _waitlist._Waitlist._look
    monkeypatch.setattr(_waitlist._Waitlist, "_look", lambda *args: made.append(look(*args)))

    async def several():
        goal = len(made) + 3 * len(_waitlist._waitlists)
        await eventually(lambda: len(made) >= goal)

    return several


def fired(triggers):
    return [index for index, trigger in enumerate(triggers) if trigger.done()]


def test_each_release_wakes_one_waiter_among_all_triggerers(server, make_conn, lock_name, looks, monkeypatch):
    monkeypatch.setattr(_waitlist, "TURN", 600)
    conn_ids = [make_conn(server), make_conn(server)]  # Two waitlists, as two triggerers would have.

    async def scenario():
        with held(server, lock_name):
            triggers = [start([lock_name], conn_ids[index % 2], since=-index) for index in range(4)]
            await waiting(4)
            await looks()
            assert fired(triggers) == []
        for count in (1, 2, 3):
            await eventually(lambda count=count: len(fired(triggers)) >= count)
            await looks()
            assert len(fired(triggers)) == count
            assert count > 1 or fired(triggers) in ([2], [3])
            with held(server, lock_name, parse_name(lock_name).companion("arrived")):  # The woken task.
                await looks()

    asyncio.run(scenario())


def test_without_turns_one_release_wakes_every_waiter(server, conn_id, lock_name, monkeypatch):
    monkeypatch.setattr(turns, "begin", lambda *args: True)
    monkeypatch.setattr(Position, "advance", lambda *args: True)

    async def scenario():
        with held(server, lock_name):
            triggers = [start([lock_name], conn_id) for _ in range(4)]
            await waiting(4)
        assert not (await asyncio.wait(triggers, timeout=_waitlist.TURN))[1]

    asyncio.run(scenario())


def test_a_duplicate_whose_task_never_comes_loses_no_waiter(conn_id, lock_name):
    async def scenario():
        began = time.monotonic()
        events = await asyncio.wait_for(asyncio.gather(*(start([lock_name], conn_id) for _ in range(2))), 30)
        assert events == [{"timed_out": False, "since": 0, "deadline": None}] * 2
        assert time.monotonic() - began >= _waitlist.TURN

    asyncio.run(scenario())


def test_a_cancelled_trigger_takes_no_turn_and_the_last_one_closes_the_session(server, conn_id, lock_name):
    async def scenario():
        with held(server, lock_name):
            trigger = start([lock_name], conn_id)
            await waiting(1)
            (waitlist,) = _waitlist._waitlists.values()
            trigger.cancel()
            await eventually(lambda: not _waitlist._waitlists and not waitlist._conn.open)
            assert not waitlist._turns

    asyncio.run(scenario())


@pytest.mark.parametrize("part", ["other name", "work", "7"])
def test_a_waiter_sleeps_until_all_its_names_and_their_markers_are_free(server, conn_id, lock_name, looks, part):
    other = f"{lock_name}'s \\ é"

    async def scenario():
        with held(server, other if part == "other name" else parse_name(other).companion(part)):
            trigger = start([lock_name, other], conn_id)
            await waiting(1)
            await looks()
            assert not trigger.done()
        assert (await asyncio.wait_for(trigger, 30))["timed_out"] is False

    asyncio.run(scenario())


def test_the_deadline_ends_a_wait_unless_the_holder_is_of_the_same_run(server, conn_id, lock_name, looks):
    async def scenario():
        with held(server, lock_name) as holder:
            holder.execute("DO GET_LOCK(CONCAT(%s, CONNECTION_ID()), 0)", [run_badge_prefix("ours")])
            deadline = time.time() + 0.3
            sibling, stranger = (
                start([lock_name], conn_id, run, deadline=deadline, timeout=0.3) for run in ("ours", "another")
            )
            assert (await asyncio.wait_for(stranger, 30))["timed_out"] is True
            assert time.time() >= deadline
            await looks()
            assert not sibling.done()
        event = await asyncio.wait_for(sibling, 30)
        assert event["timed_out"] is False
        assert event["deadline"] is None

    asyncio.run(scenario())


def test_a_killed_session_is_an_error_for_its_waiters_and_not_for_later_ones(server, conn_id, lock_name, looks):
    async def scenario():
        with held(server, lock_name):
            triggers = [start([lock_name], conn_id) for _ in range(2)]
            await waiting(2)
            await looks()
            (waitlist,) = _waitlist._waitlists.values()
            server.sql(f"KILL {waitlist._conn.thread_id()}")
            for event in await asyncio.wait_for(asyncio.gather(*triggers), 30):
                assert f"session of connection {conn_id!r} failed" in event["error"]
        assert (await asyncio.wait_for(start([lock_name], conn_id), 30))["timed_out"] is False

    asyncio.run(scenario())


def test_a_silent_server_does_not_block_the_event_loop(server, network, make_conn, lock_name):
    conn_id = make_conn(server, port=network.port, connect_timeout=1)
    network.partition()

    async def scenario():
        trigger, turns = start([lock_name], conn_id), 0
        await waiting(1)
        while not trigger.done():
            await asyncio.sleep(0.01)
            turns += 1
        assert "Cannot connect" in trigger.result()["error"]
        assert turns > 1

    asyncio.run(scenario())


def test_a_triggerer_that_restarts_keeps_its_waiters_order(conn_id, lock_name, monkeypatch):
    monkeypatch.setattr(_waitlist, "_QUIET", 5)
    monkeypatch.setattr(_waitlist, "TURN", 0.3)

    async def scenario():
        triggers, woken = [], []
        for count, since in enumerate((3, 1, 4, 2), 1):  # The lock is free, and they come back in any order.
            triggers.append(start([lock_name], conn_id, since=since))
            await waiting(count)
        for event in asyncio.as_completed(triggers, timeout=60):
            woken.append((await event)["since"])
        assert woken == [1, 2, 3, 4]

    asyncio.run(scenario())


def test_as_many_sharers_are_woken_as_fit(server, conn_id, lock_name, looks, monkeypatch):
    monkeypatch.setattr(_waitlist, "TURN", 600)

    async def scenario():
        with held(server, lock_name), Line(conn_id, lock_name) as line:
            triggers = [start([lock_name], conn_id, since=index, max_holders=2) for index in range(3)]
            await asyncio.to_thread(line.reaches, 3)
        with MySqlLockHook(conn_id) as first, MySqlLockHook(conn_id) as second:
            for trigger, hook in zip(triggers, (first, second), strict=False):
                await asyncio.wait_for(trigger, 30)
                assert hook.acquire(lock_name, max_holders=2)
                with held(server, parse_name(lock_name).companion("arrived")):
                    await looks()
            await looks()
            assert fired(triggers) == [0, 1]
        await asyncio.wait_for(triggers[2], 30)

    asyncio.run(scenario())


def test_behind_a_stuck_line_a_free_lock_wakes_those_who_must_not_wait_on(
    server, conn_id, lock_name, looks, monkeypatch
):
    monkeypatch.setattr(_waitlist.line, "OVERTAKE_AFTER", 0.3)

    async def scenario():
        with held(server, parse_name(lock_name).companion("line:0")):
            patient = start([lock_name], conn_id)
            late, holder = start([lock_name], conn_id, deadline=1), start([lock_name], conn_id, holds_up_others=True)
            events = await asyncio.wait_for(asyncio.gather(late, holder), 30)
            await looks()
            assert ([event["timed_out"] for event in events], patient.done()) == ([True, False], False)

    asyncio.run(scenario())


def test_a_turn_is_stored_like_this(server, conn_id, lock_name):
    async def scenario():
        await asyncio.wait_for(start([lock_name], conn_id), 30)
        (waitlist,) = _waitlist._waitlists.values()
        query = f"SELECT IS_USED_LOCK('mysqllock:{parse_name(lock_name).key}:turn')"
        assert server.sql(query) == [(waitlist._conn.thread_id(),)]

    asyncio.run(scenario())


def test_a_deferred_waiter_is_stored_like_this():
    stored = {"lock_names": ["a"], "mysql_conn_id": "c", "run_key": "r", "since": 1, "deadline": 3, "timeout": 2}
    assert MySqlLockTrigger(**stored).serialize() == ("airflow_provider_mysqllock.triggers.MySqlLockTrigger", stored)
    later = {"max_holders": None, "holds_up_others": True}
    assert MySqlLockTrigger(**stored, **later).serialize()[1] == stored | later
