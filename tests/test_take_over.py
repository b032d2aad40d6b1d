"""A real primary and replica behind haproxy: when one server takes over, the old work stops before the new starts.

`FAILOVER_DELAY=30` runs this at the default delay. The lease is always the default.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from holders import Holder

from airflow_provider_mysqllock.errors import LockError
from devstack import processes
from devstack.wait import until

pytestmark = pytest.mark.slow

DELAY = int(os.environ.get("FAILOVER_DELAY", "8"))


def sleeping(work):
    while True:
        work.tick()
        time.sleep(0.05)


def a_child(work):
    work.shell("trap '' TERM; while date +%s.%N >> \"$0\"; do sleep 0.05; done").wait()


def a_thread_pool(work):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(sleeping, [work] * 2))


def a_slow_finally(work):
    try:
        sleeping(work)
    finally:
        sleeping(work)


def ends_just_after_the_fault(work):
    work.tick()
    until((work.folder / "finish").exists, 300, interval=0.005)


BODIES = [sleeping, a_child, a_thread_pool, a_slow_finally, ends_just_after_the_fault]


def next_holder(cluster, name):
    """Ask, and ask again after an error, as a task with retries would. Gives when it started, and its token."""

    def attempt():
        try:
            with processes.make_hook(cluster.connection_json()) as hook, hook.lock(name, timeout=0) as lock:
                return time.time(), lock.fencing_token
        except LockError:
            return None

    return until(attempt, 120, "the next holder", interval=0.1)


def take_over(cluster, fault, folder, monkeypatch, *, delay=DELAY, bodies=BODIES):
    """For each kind of work, how long it went on after the next holder had started. Negative is no overlap."""
    monkeypatch.setenv("AIRFLOW__MYSQLLOCK__FAILOVER_DELAY", str(delay))
    _, first_token = next_holder(cluster, "settled")
    options = {"port": cluster.port, "lease": 300, "failover_delay": delay}
    with ExitStack() as stack, ThreadPoolExecutor(len(bodies)) as pool:
        names = {body: f"{folder.name[-20:]}.{body.__name__}" for body in bodies}
        holders = {body: Holder(folder / name, cluster.primary, name, body, **options) for body, name in names.items()}
        for holder in holders.values():
            stack.callback(holder.end)
        getattr(cluster, fault)()
        if fault != "crash_and_restart":
            stack.callback(cluster.rejoin)
        for holder in holders.values():
            (holder.folder / "finish").touch()
        started = dict(zip(bodies, pool.map(lambda body: next_holder(cluster, names[body]), bodies), strict=True))
        if not delay:
            time.sleep(1)
            return {body: max(holder.ticks()) - started[body][0] for body, holder in holders.items()}
        for holder in holders.values():
            until(lambda holder=holder: not holder.process.is_alive(), DELAY + 20, f"{holder.name} to end")
            assert not (holder.folder / "outcome").exists() or holder.outcome().startswith("LockLostError")
        assert all(token > first_token for _, token in started.values())
        overlaps = {body.__name__: round(holder.last_tick() - started[body][0], 1) for body, holder in holders.items()}
    print(f"{cluster.flavor}, {fault}, delay {delay}: {overlaps}")
    return overlaps


@pytest.mark.parametrize(
    "fault", ["crash_and_restart", "fall_silent_and_start_a_standby", "switch_over", "fall_silent"]
)
def test_the_old_work_stops_first_and_is_not_green(cluster, fault, tmp_path, monkeypatch):
    overlaps = take_over(cluster, fault, tmp_path, monkeypatch)

    # MariaDB does not record when it became writable, so there the old holder's own stop is the only bound.
    bounds = {"switch_over": 6, "fall_silent": DELAY} if cluster.flavor == "mariadb" else {}
    assert max(overlaps.values()) < bounds.get(fault, 0), overlaps


def test_without_the_delay_the_work_overlaps(cluster, tmp_path, monkeypatch):
    assert take_over(cluster, "fall_silent", tmp_path, monkeypatch, delay=0, bodies=[sleeping])[sleeping] > 0
