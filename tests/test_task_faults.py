"""Faults that come from Airflow, or strike a worker's task process, under two real schedulers."""

import os
import signal
import time

import pytest
from holders import Successor, is_waited_for
from rivals import held
from scenes import side_by_side

pytestmark = pytest.mark.slow


def stops_first(scene, fault, dag_id="lock_waits", *, plain=True, **conf):
    """Strike a holder, and check that its last timestamp comes before the next holder's first."""
    run = scene.holder(dag_id, orphan=True, **conf)
    successor = Successor(scene.server, scene.lock, plain=plain)
    fault(run)
    started_at = successor.started_at()

    assert scene.last_tick("old.-1.1") < started_at
    return run


def a_killed_session_fails_the_task_before_the_next_task_starts(scene):
    holder = scene.holder("lock_waits", orphan=True)
    waiter = scene.waiter("lock_waits_too")
    scene.kill_session()

    assert (holder.wait(), waiter.wait()) == ("failed", "success")
    assert scene.last_tick() < min(scene.ticks("new"))
    assert "LockLostError" in holder.log("work")
    assert holder.log("work").count("on_kill was called") == 1


def a_killed_session_fails_a_decorated_task_too(scene):
    run = stops_first(scene, lambda run: scene.kill_session(), "lock_skips", plain=False)

    assert run.wait() == "failed"
    assert run.states() == {"work": "failed", "after": "upstream_failed"}


def deaf_work_is_killed_with_the_reason_in_the_task_log(scene):
    def kill_once_deaf(run):
        run.until((scene.folder / "deaf").exists)
        scene.kill_session()

    run = stops_first(scene, kill_once_deaf, plain=False, deaf=True)

    assert run.wait() == "failed"
    assert "The work did not stop in time" in run.log("work")


def a_task_marked_failed_stops_before_the_lock_is_released(scene):
    run = stops_first(scene, lambda run: run.mark("work", "failed"))

    assert run.until(lambda: run.log("work").count("on_kill was called")) == 1


def a_cleared_task_stops_before_the_lock_is_released_and_runs_again(scene):
    run = stops_first(scene, lambda run: run.clear("work"))
    run.until(lambda: scene.ticks("old.-1.2"), what="the second try")
    run.mark("work", "failed")


def sigterm_stops_the_work_before_the_lock_is_released(scene):
    run = stops_first(scene, lambda run: os.kill(run.task("work")["pid"], signal.SIGTERM))

    assert run.wait() == "failed"
    assert "Stopped by SIGTERM" in run.log("work")


def a_timeout_stops_the_work_before_the_lock_is_released(scene):
    run = stops_first(scene, lambda run: None, "lock_times_out")

    assert run.wait() == "failed"
    assert "AirflowTaskTimeout" in run.log("work")
    assert run.log("work").count("on_kill was called") == 1


def after_sigkill_orphans_die_before_the_lock_is_free(scene):
    run = stops_first(scene, lambda run: os.kill(run.task("work")["pid"], signal.SIGKILL))

    assert run.wait() == "failed"


def a_waiter_marked_failed_leaves_and_never_runs(scene):
    with scene.server.connect() as client:
        client.cursor().execute("SELECT GET_LOCK(%s, 0)", [scene.lock])
        run = scene.waiter("lock_waits")
        run.mark("work", "failed")
        run.until(lambda: "Stopped by SIGTERM" in run.log("work"), what="the waiter to leave")
        assert not is_waited_for(scene.server, scene.lock)
    time.sleep(0.5)
    assert not scene.ticks("new")
    assert "on_kill was called" not in run.log("work")


def a_waiter_that_times_out_does_not_call_on_kill(scene):
    with held(scene.server, scene.lock):
        run = scene.waiter("lock_times_out")
        assert run.wait() == "failed"
    assert "AirflowTaskTimeout" in run.log("work")
    assert "on_kill was called" not in run.log("work")


CASES = [
    (case, flavor)
    for case in (
        a_timeout_stops_the_work_before_the_lock_is_released,
        a_killed_session_fails_the_task_before_the_next_task_starts,
        a_killed_session_fails_a_decorated_task_too,
        deaf_work_is_killed_with_the_reason_in_the_task_log,
        a_task_marked_failed_stops_before_the_lock_is_released,
        a_cleared_task_stops_before_the_lock_is_released_and_runs_again,
        sigterm_stops_the_work_before_the_lock_is_released,
        after_sigkill_orphans_die_before_the_lock_is_free,
        a_waiter_marked_failed_leaves_and_never_runs,
        a_waiter_that_times_out_does_not_call_on_kill,
    )
    for flavor in ("mysql", "mariadb")
]
played, test = side_by_side(CASES)
