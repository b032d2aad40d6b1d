"""`max_holders`: counted holders, readers, and the writer that excludes them."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from holders import owner
from rivals import held
from waiters import Line, Waiter

from airflow_provider_mysqllock._core.lock import claims
from airflow_provider_mysqllock._core.lock.names import parse_name
from airflow_provider_mysqllock._core.lock.waiting import Request, Wait
from airflow_provider_mysqllock._tasks.membership import describe_hold, member_claims
from airflow_provider_mysqllock.errors import LockBusyError, LockError, LockLostError
from airflow_provider_mysqllock.hooks import HeldLock, MySqlLockHook
from devstack.wait import until


@pytest.fixture
def queue(conn_id, lock_name):
    with Line(conn_id, lock_name) as queue:
        yield queue


@pytest.fixture
def join(conn_id, lock_name):
    """Start a `Waiter`, which is finished with the test."""
    waiters = []

    def join(max_holders, name=lock_name, **options):
        waiters.append(Waiter(conn_id, name, max_holders=max_holders, **options))
        return waiters[-1]

    yield join
    for waiter in waiters:
        waiter.finish()


def is_free_for(hook, name, max_holders):
    if free := hook.acquire(name, max_holders=max_holders):
        hook.release(name)
    return free


def test_three_hold_at_once_and_all_of_them_are_named(hook, lock_name, join):
    ids = [join(3).held().hook._session().main_id for _ in range(3)]

    assert [holder.connection_id for holder in hook.holders(lock_name)] == ids
    assert hook.holder(lock_name).connection_id == ids[0]
    with pytest.raises(LockBusyError) as raised:
        hook.lock(lock_name, max_holders=" 3 ").__enter__()
    assert (raised.value.holder, raised.value.holders) == (hook.holder(lock_name), hook.holders(lock_name))
    assert all(f"connection {id_} " in str(raised.value) for id_ in ids)
    assert [is_free_for(hook, lock_name, n) for n in (1, 2, 3, 4, None)] == [False, False, False, True, True]


def test_a_writer_or_a_plain_client_keeps_every_sharer_out(hook, server, lock_name, join):
    with held(server, lock_name):
        assert not any(is_free_for(hook, lock_name, n) for n in (2, None))
    join(1).held()
    assert not any(is_free_for(hook, name, n) for n in (2, None) for name in (lock_name, lock_name.upper()))


def test_a_release_lets_in_as_many_as_now_fit(hook, lock_name, queue, join):
    waiters = []
    with hook.lock(lock_name):
        for number in range(4):
            waiters.append(join(2))
            queue.reaches(number + 1)
    for done in range(3):
        waiters[done + 1].held()
        queue.reaches(2 - done)
        assert [waiter.holds.is_set() for waiter in waiters] == [number < done + 2 for number in range(4)]
        assert waiters[done].finish() is None


def test_readers_do_not_starve_a_writer_nor_the_reverse(hook, lock_name, queue, join):
    reader, writer = join(None).held(), join(1)
    queue.reaches(1)
    until(lambda: not is_free_for(hook, lock_name, None), what="readers that do not wait to be kept out")
    later_readers = []
    for length in (2, 3):
        later_readers.append(join(None))
        queue.reaches(length)
    later_writer = join(1)
    queue.reaches(4)
    reader.finish()
    writer.held()
    assert not any(waiter.holds.is_set() for waiter in later_readers)
    writer.finish()
    for waiter in later_readers:
        waiter.held()
    assert not later_writer.holds.is_set()


@pytest.mark.parametrize("killed", ["main_id", "marker_id"])
def test_a_lost_seat_is_kept_until_its_work_has_stopped_and_harms_no_other(hook, server, lock_name, join, killed):
    interrupted, stopped = threading.Event(), threading.Event()

    def slow_to_stop():
        try:
            until(lambda: False, 60)
        finally:
            interrupted.set()
            stopped.wait(60)

    lost, healthy = join(2, then=slow_to_stop).held(), join(2).held()
    server.sql(f"KILL {getattr(lost.hook._session(), killed)}")
    assert interrupted.wait(60)

    assert [is_free_for(hook, lock_name, n) for n in (2, 3)] == [False, True]
    assert healthy.finish() is None
    assert not is_free_for(hook, lock_name, 1)
    stopped.set()
    assert isinstance(lost.finish(), LockLostError)
    assert hook.acquire(lock_name, 30)


def test_without_its_look_at_the_seats_a_writer_overlaps_a_reader(hook, lock_name, join, monkeypatch):
    join(None).held()
    monkeypatch.setattr(claims, "other_work_sql", lambda name: "NULL")

    assert is_free_for(hook, lock_name, 1)


@pytest.mark.parametrize(("has", "wants"), [(None, 1), (3, 1), (3, 2), (None, 128)])
def test_asking_for_more_than_one_holds_is_an_error(hook, lock_name, has, wants):
    with hook.lock(lock_name, max_holders=has):
        with pytest.raises(LockError, match=f"held here with max_holders={has}.*would wait for itself"):
            hook.acquire(lock_name, None, max_holders=wants)
        assert len(hook.holders(lock_name)) == 1


def test_a_reader_that_wants_to_write_through_another_hook_or_spelling_is_told_so(hook, conn_id, lock_name):
    with hook.lock(lock_name, max_holders=None), MySqlLockHook(conn_id) as other:
        for asker, name in ((other, lock_name), (hook, lock_name.upper())):
            with pytest.raises(LockError, match="would wait for itself"):
                asker.acquire(name, None)
        assert not other.acquire(lock_name)


def test_a_reader_that_would_wait_behind_a_writer_for_itself_is_told_so(hook, conn_id, lock_name, queue, join):
    with hook.lock(lock_name, max_holders=None), MySqlLockHook(conn_id) as other:
        join(1)
        queue.reaches(1)
        with pytest.raises(LockError, match="through another hook"):
            other.acquire(lock_name, None, max_holders=None)


@pytest.mark.parametrize("spelling", [str, str.upper])
@pytest.mark.parametrize(("has", "wants"), [(1, None), (1, 3), (2, 2), (2, None), (None, None)])
def test_a_holder_may_ask_again_for_as_much_or_less(hook, lock_name, has, wants, spelling):
    with hook.lock(lock_name, max_holders=has):
        with hook.lock(spelling(lock_name), 30, max_holders=wants):
            assert len(hook.holders(lock_name)) == 1
        assert len(hook.holders(lock_name)) == 1
    assert hook.holders(lock_name) == []


def test_a_list_takes_one_seat_of_each_name_or_none(hook, lock_name, join):
    names = [lock_name, f"{lock_name}.2", lock_name.upper()]
    first = join(2, names[1]).held()
    join(2, names[1]).held()
    assert not hook.acquire(names, max_holders=2)
    assert hook.holders(lock_name) == []
    first.finish()
    with hook.lock(names, max_holders=2):
        assert [len(hook.holders(name)) for name in names] == [1, 2, 1]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (0, "between 1 and 128"),
        (129, "between 1 and 128"),
        (-1, "between"),
        (2.5, "whole"),
        (True, "whole"),
        ("", "whole"),
    ],
)
def test_a_wrong_number_is_refused(value, cause):
    with pytest.raises(ValueError, match=f"max_holders must be.*{cause}"):
        MySqlLockHook().lock("name", max_holders=value)


@pytest.mark.slow
def test_there_are_128_seats(hook, lock_name, conn_id):
    with ExitStack() as stack:
        for _ in range(128):
            assert stack.enter_context(MySqlLockHook(conn_id)).acquire(lock_name, max_holders=None)
        assert len(hook.holders(lock_name)) == 128
        assert not is_free_for(hook, lock_name, None)


@pytest.mark.parametrize("max_holders", [1, 2])
def test_members_take_no_seat_and_keep_their_groups_until_they_stop(hook, server, conn_id, lock_name, max_holders):
    proof, joined, stopped = parse_name(f"{lock_name}.proof"), threading.Semaphore(0), threading.Event()

    def member(hold):
        with MySqlLockHook(conn_id) as own, HeldLock(own, Request(member_claims(hold), Wait(30))) as lock:
            try:
                assert lock.fencing_token == hold["fencing_token"]
                joined.release()
                until(lambda: False, 60)
            finally:
                stopped.wait(60)

    with ThreadPoolExecutor(3) as pool, MySqlLockHook(conn_id) as other:
        with hook.lock(lock_name, max_holders=max_holders) as lock, hook.lock(proof.text):
            members = [pool.submit(member, describe_hold(lock, proof)) for _ in range(3)]
            assert all(joined.acquire(timeout=60) for _ in members)
            assert other.acquire(lock_name, max_holders=2) == (max_holders == 2)
        try:
            assert not any(is_free_for(hook, lock_name, n) for n in (1, 2))
            assert is_free_for(hook, lock_name, 3) == (max_holders == 2)
        finally:
            stopped.set()
        assert all(isinstance(future.exception(), LockLostError) for future in members)
        assert hook.acquire(lock_name, 30, max_holders=2)


def test_a_seeded_mix_never_has_one_holder_too_many(conn_id, lock_name):
    inside, mutex, most = [], threading.Lock(), [0]

    def contend(seed):
        rng = random.Random(seed)
        with MySqlLockHook(conn_id) as hook:
            for _ in range(40):
                kind, name = rng.choice([1, 3, 3, 3, 3, 3]), rng.choice([lock_name, lock_name.upper()])
                if hook.acquire(name, rng.choice([0, 60]), max_holders=kind):
                    with mutex:
                        inside.append(kind)
                        assert len(inside) <= min(inside)
                        most[0] = max(most[0], len(inside))
                    time.sleep(rng.uniform(0, 0.01))
                    with mutex:
                        inside.remove(kind)
                    hook.release(name)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(contend, range(6)))
    assert most[0] > 1


def test_the_server_looks_at_markers_only_after_it_has_taken_ours(hook, lock_name):
    """Exclusion rests on this order within one statement, which an optimizer could change."""
    claim, session = claims.Exclusive(parse_name(lock_name)), hook._session()
    assert claim.reserve(session, 0)
    for conflict in (f"IS_USED_LOCK('{claim.name.companion('0')}')", claims.other_work_sql(claim.name)):
        assert not claim._take_markers(session, [f"'{claim.name.companion('0')}'"], conflict)


def test_a_seat_is_stored_like_this(hook, server, conn_id, lock_name):
    proof, prefix = parse_name(f"{lock_name}.proof"), f"mysqllock:{parse_name(lock_name).key}"
    with hook.lock(lock_name, max_holders=2) as lock, hook.lock(proof.text), MySqlLockHook(conn_id) as own:
        hold = describe_hold(lock, proof)
        with HeldLock(own, Request(member_claims(hold), Wait(0))):
            ours, members = hook._session(), own._session()
            assert {
                role: owner(server, f"{prefix}:{role}") for role in ("seat:0", "0", "seated:0", "crew:0", "crew:0:0")
            } == {
                "seat:0": ours.main_id,
                "0": ours.marker_id,
                "seated:0": ours.marker_id,
                "crew:0": members.marker_id,
                "crew:0:0": members.marker_id,
            }
    assert hold == {
        "names": [lock_name],
        "conn_id": conn_id,
        "token": proof.text,
        "fencing_token": lock.fencing_token,
        "max_holders": 2,
        "seats": {parse_name(lock_name).key: 0},
    }
