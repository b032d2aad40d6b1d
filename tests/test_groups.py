"""A group holds one lock from before its first task until after its last, under real schedulers."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from unittest.mock import ANY

import psutil
import pytest
from group_scenes import (
    GATE,
    HOLD,
    PATIENCE,
    SCENARIOS,
    Case,
    holder_between_heartbeats,
    moment,
    playing,
    side_by_side,
    wait_task,
)

from airflow_provider_mysqllock._airflow.record import XCOM_KEY
from airflow_provider_mysqllock._core.lock.line import CROWDED
from airflow_provider_mysqllock._core.lock.names import MEMBER_MARKERS, parse_name
from airflow_provider_mysqllock._groups.gate import HoldTrigger
from devstack.runs import Run
from devstack.wait import until

outcomes = playing("group_cases.py", "group_kinds.py", "warehouse_load.py")


@pytest.fixture(scope="module")
def stack(airflow):
    airflow.load("group_cases.py")
    return airflow


@side_by_side
def test_two_groups_and_a_single_task_never_interleave(case):
    first = case.start("group_waits", block=["a"])
    case.reach(first, "a")
    second, single = case.start("group_waits"), case.start("group_single")
    for run, waiter in ((second, HOLD), (single, "single")):
        run.until(lambda run=run, waiter=waiter: "waiting" in run.log(waiter), PATIENCE)
    case.go("a")
    for run in (first, second):
        case.ends(run, "success", a="success", b="success", after="success")
    case.ends(single, "success")
    order = [line["run"] for line in sorted(case.diary(), key=lambda line: line["at"])]
    assert order == sorted(order, key=order.index)
    assert len({case.one_hold(run) for run in (first, second, single)}) == 3
    assert case.holder() is None


def group_states(run):
    """Airflow shows a group as skipped only if none of its tasks has succeeded."""
    return {state for task_id, state in run.states().items() if task_id.startswith("g.")}


@side_by_side
def test_busy_lock_skips_the_group_and_later_tasks_follow_their_rules(case):
    with case.foreign_holder():
        run = case.start("group_skips")
        case.ends(run, "success", a="skipped", b="skipped", after="skipped", regardless="success")
    assert group_states(run) == {"skipped"}
    assert case.diary() == []
    assert f"'{case.lock}' is held by" in run.log(HOLD)


@pytest.mark.slow
@side_by_side
def test_busy_lock_skips_members_of_any_trigger_rule(case):
    with case.foreign_holder():
        case.ends(case.start("group_any_rule"), "success", cleanup="skipped", join="skipped", eager="skipped")
    assert case.diary() == []


@pytest.mark.slow
@side_by_side
def test_members_of_any_trigger_rule_wait_for_the_lock(case):
    run = case.start("group_any_rule")
    case.ends(run, "success", cleanup="success", join="success", eager="success")
    case.one_hold(run)


@pytest.mark.slow
@side_by_side
def test_on_busy_fail_fails_the_group_after_its_retries(case):
    with case.foreign_holder():
        run = case.start("group_fails")
        run.until(lambda: "failing, as on_busy asks" in run.log(HOLD, 1), PATIENCE)
    case.ends(run, "success", a="success", b="success")
    assert run.task(HOLD)["try_number"] == 2
    case.one_hold(run)


@pytest.mark.slow
@side_by_side
def test_error_while_waiting_fails_the_group(case):
    with case.foreign_holder():
        run = case.start("group_waits")
        waiting = "SELECT id FROM information_schema.processlist WHERE state = 'User lock' AND info LIKE %s"

        def interrupt_the_wait():
            for (session,) in case.server.sql(waiting, [f"%{case.lock}%"]):
                case.server.sql(f"KILL QUERY {session}")
            return run.states()[HOLD] == "failed"

        run.until(interrupt_the_wait, PATIENCE)
        case.ends(run, "failed", a="upstream_failed", after="upstream_failed", regardless="success")
    assert case.diary() == []


@side_by_side
def test_deferrable_group_waits_without_a_slot(case):
    with case.foreign_holder():
        run = case.start("group_defers")
        run.until(lambda: {state for state in run.states().values() if state} == {"deferred"}, PATIENCE)
        assert run.states()[HOLD] == "deferred"
    case.ends(run, "success", a="success", b="success")
    case.one_hold(run)


def test_a_deferred_gate_is_stored_like_this():
    stored = {"dag_id": "d", "run_id": "r", "hold_id": "h", "stale_token": "t"}
    assert HoldTrigger(**stored).serialize() == ("airflow_provider_mysqllock._groups.gate.HoldTrigger", stored)


@side_by_side
def test_a_group_leaves_these_xcoms_for_the_workers_of_any_release(case):
    run = case.start("group_skips")
    case.ends(run, "success")
    asked = {"names": [case.lock], "conn_id": "mysql"}
    assert run.xcom(HOLD, "mysqllock_asked") == run.xcom(GATE, "mysqllock_asked") == asked
    assert run.xcom(HOLD, "mysqllock_held") == {
        **asked,
        "token": ANY,
        "fencing_token": ANY,
        "max_holders": 1,
        "seats": {parse_name(case.lock).key: None},
    }


@side_by_side
def test_members_of_every_shape_run_under_one_hold(case):
    run = case.start("group_shapes", fail=["retried"], skip=["skipped"])
    case.ends(run, "success", not_picked="skipped", skipped="skipped", join="success", retried="success")
    assert sorted(line["step"] for line in case.diary(event="start")) == [
        *("in_mapped_group", "in_other", "in_same", "join", "mapped", "mapped"),
        *("nested", "picked", "retried", "retried", "skipped"),
    ]
    case.one_hold(run)
    assert case.holder() is None


@pytest.mark.slow
@pytest.mark.needs_airflow34
@side_by_side
def test_every_pass_of_a_loop_runs_under_one_hold(case):
    run = case.start("group_loop")
    case.ends(run, "success")
    assert len(case.diary(event="end")) == 2
    case.one_hold(run)


@pytest.mark.slow
@side_by_side
def test_members_locked_with_the_groups_name_run_and_take_turns(case):
    run = case.start("group_own_name", block=["a", "b"])
    run.until(lambda: case.diary() and "; waiting" in run.log("g.a") + run.log("g.b"), PATIENCE)
    case.go("a", "b")
    case.ends(run, "success", a="success", b="success")
    assert [line["event"] for line in case.diary()] == ["start", "end", "start", "end"]
    case.one_hold(run)


@side_by_side
def test_lock_stays_held_while_members_defer_and_reschedule(case):
    run = case.start("group_leaves")
    wait_task(run, "g.from_trigger", "deferred")
    wait_task(run, "g.defer", "deferred")
    wait_task(run, "g.poke", "up_for_reschedule")
    case.reach(run, "poke", "poke", times=2)
    holder = case.holder()
    case.go("defer", "poke")
    case.ends(run, "success", defer="success", poke="success", from_trigger="success")
    assert case.one_hold(run) == holder
    assert case.diary(event="on_kill") == []


@side_by_side
def test_failed_member_fails_the_run_and_the_lock_outlasts_the_rest(case):
    run = case.start("group_parallel", fail=["a"], block=["c"])
    wait_task(run, "on_failure")
    assert case.holder() == case.reach(run, "c")["holder"]
    case.go("c")
    case.ends(
        run, "failed", a="failed", b="upstream_failed", c="success", on_failure="success", after="upstream_failed"
    )
    case.one_hold(run)
    assert case.holder() is None


@pytest.mark.slow
@side_by_side
def test_lock_is_not_taken_before_a_members_outside_upstream_is_done(case):
    run = case.start("group_outside")
    case.ends(run, "success", a="success", b="success")
    assert case.reach(run, "outside", "end")["holder"] is None
    assert moment(run, "outside", "end_date") < moment(run, HOLD, "start_date")


@pytest.mark.slow
@side_by_side
def test_outside_failure_stops_only_the_members_that_need_it(case):
    case.ends(case.start("group_outside", fail=["outside"]), "failed", a="success", b="upstream_failed")


@pytest.mark.slow
@side_by_side
def test_busy_lock_does_not_hide_an_outside_failure(case):
    with case.foreign_holder():
        case.ends(case.start("group_outside", fail=["outside"]), "failed", a="skipped", b="upstream_failed")


@pytest.mark.slow
@side_by_side
def test_group_with_nothing_to_run_does_not_ask_for_the_lock(case):
    with case.foreign_holder():
        run = case.start("group_after", skip=["outside"])
        case.ends(run, "success")
    assert group_states(run) == {"skipped"}


@pytest.mark.slow
@side_by_side
def test_branch_before_the_group_picks_members_as_usual(case):
    run = case.start("group_branch", pick="prepare")
    case.ends(run, "success", a="skipped", b="success", lock_hold="success")
    assert case.reach(run, "b")["holder"] is not None


@pytest.mark.slow
@side_by_side
def test_skipped_group_after_a_setup_shows_as_skipped(case):
    with case.foreign_holder():
        run = case.start("group_after_setup")
        case.ends(run, "success", lock_after_1="skipped")
    assert group_states(run) == {"skipped"}


@pytest.mark.slow
@side_by_side
def test_short_circuit_before_one_member_leaves_the_others_to_run(case):
    run = case.start("group_short_circuit", block=["outside"])
    case.reach(run, "outside")
    case.go("outside")
    case.ends(run, "success", a="success", b="skipped")
    assert case.reach(run, "a")["holder"] is not None
    assert moment(run, "check", "end_date") < case.reach(run, "a")["at"]


@pytest.mark.slow
@side_by_side
def test_outside_failure_that_a_later_task_handles_does_not_fail_the_run(case):
    case.ends(case.start("group_handled", fail=["outside"]), "success", a="upstream_failed", handler="success")


@pytest.mark.slow
@side_by_side
def test_run_that_depends_on_the_past_leaves_the_lock_to_the_earlier_run(case):
    def start(days_ago, **conf):
        date = (datetime.now(UTC) - timedelta(days=days_ago)).isoformat()
        case.runs.append(case.airflow.trigger("group_past", case.conf | conf, logical_date=date))
        return case.runs[-1]

    earlier, later = start(2, block=["outside"]), start(1)
    case.reach(earlier, "outside")
    wait_task(later, "outside")
    case.go("outside")
    for run in (earlier, later):
        case.ends(run, "success", a="success")
    assert moment(earlier, HOLD, "end_date") < moment(later, HOLD, "start_date")


@pytest.mark.slow
@side_by_side
def test_as_many_groups_as_max_active_tasks_take_turns(case):
    run = case.start("group_siblings")
    case.ends(run, "success")
    assert set(run.states().values()) == {"success"}


def member_markers(case):
    return [parse_name(case.lock).companion(str(number)) for number in range(MEMBER_MARKERS)]


@pytest.mark.slow
@side_by_side
def test_member_waits_while_all_markers_are_in_use(case):
    run = case.start("group_skips", block=["a"])
    case.reach(run, "a")
    with case.server.connect() as connection, connection.cursor() as cursor:
        # One statement, which queues for the marker of `a`, so that `b` cannot get in first.
        case.go("a")
        cursor.execute("SELECT " + "+".join([f"GET_LOCK(%s,{PATIENCE})"] * MEMBER_MARKERS), member_markers(case)[::-1])
        assert cursor.fetchone() == (MEMBER_MARKERS,)
        run.until(lambda: "; waiting" in run.log("g.b"), PATIENCE)
        assert case.diary(step="b") == []
    case.ends(run, "success", b="success")
    case.one_hold(run)


@pytest.mark.slow
@side_by_side
def test_a_mapped_task_can_name_the_locks(case):
    run = case.start("group_named_by_mapped_task")
    case.ends(run, "success", a="success")
    case.one_hold(run)


@pytest.mark.slow
@side_by_side
def test_tasks_test_runs_one_member_under_the_lock(case):
    case.airflow.pause("group_task_tested")  # Or the stack's schedulers would take part in the run.
    result = case.airflow.cli("tasks", "test", "group_task_tested", "g.a", "-t", json.dumps({"lock": case.lock}))
    assert "In use: 1" in result.stdout, result.stdout[-5000:] + result.stderr[-5000:]


@pytest.mark.slow
@side_by_side
def test_a_task_can_name_the_lock(case):
    run = case.start("group_named_by_task")
    case.ends(run, "success", a="success")
    case.one_hold(run)


def holder_dies(case, kill):
    run = case.start("group_dies", block=["a"])
    case.reach(run, "a")
    wait_task(run, "g.defer", "deferred")
    waiter = case.start("group_single")
    waiter.until(lambda: "waiting" in waiter.log("single"), PATIENCE)
    kill(run)
    case.ends(waiter, "success")
    assert case.reach(run, "a", "interrupted")["at"] < case.reach(run, "a", "end")["at"]
    assert case.reach(run, "a", "end")["at"] < case.reach(waiter, "single")["at"]
    case.go("defer")
    case.ends(run, "failed", lock_hold="failed", a="failed", later="failed", defer="failed")
    assert case.diary(step="later") == case.diary(step="defer", event="end") == []
    assert "does not hold its lock" in run.log("g.later")
    assert "Clear the tasks that are to run again" in run.log(HOLD)


@side_by_side
def test_killed_session_stops_members_before_the_next_holder(case):
    holder_dies(case, lambda run: case.server.sql(f"KILL {case.holder()}"))


@pytest.mark.slow
@side_by_side
def test_killed_worker_stops_members_before_the_next_holder(case):
    holder_dies(case, lambda run: os.kill(run.task(HOLD)["pid"], signal.SIGKILL))


@pytest.mark.slow
@side_by_side
def test_killed_supervisor_frees_the_lock_within_a_lease(case):
    run = case.start("group_skips", block=["a"])
    case.reach(run, "a")
    psutil.Process(run.task(HOLD)["pid"]).parent().kill()
    with case.foreign_holder(timeout=60):
        freed_at = time.time()
    assert case.reach(run, "a", "interrupted")["at"] < case.reach(run, "a", "end")["at"] < freed_at
    assert wait_task(run, "g.b") == "upstream_failed"


def stops_then_frees(case, run):
    """Even a plain GET_LOCK client, which knows nothing of markers, comes after the member."""
    with case.foreign_holder(timeout=PATIENCE):
        freed_at = time.time()
    assert case.reach(run, "a", "interrupted")["at"] < case.reach(run, "a", "end")["at"] < freed_at
    case.ends(run, "failed", b="skipped")


@side_by_side
def test_run_marked_failed_stops_members_then_frees_the_lock(case):
    run = case.start("group_skips", block=["a"])
    case.reach(run, "a")
    run.mark_run("failed")
    stops_then_frees(case, run)


@pytest.mark.slow
@side_by_side
def test_sigterm_does_not_cut_short_the_holders_wait_for_a_member_to_stop(case):
    run = case.start("group_skips", block=["a"])
    case.reach(run, "a")
    pid, token = run.task(HOLD)["pid"], run.xcom(HOLD, "mysqllock_held")["token"]
    run.mark("g.a", "failed")
    until(lambda: case.server.sql("SELECT IS_FREE_LOCK(%s)", [token])[0][0], PATIENCE)
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGTERM)
    with case.foreign_holder(timeout=PATIENCE):
        freed_at = time.time()
    assert case.reach(run, "a", "end")["at"] < freed_at


@pytest.mark.slow
@side_by_side
def test_dagrun_timeout_stops_members_then_frees_the_lock(case):
    run = case.start("group_times_out", block=["a"])
    case.reach(run, "a")
    age = f"UPDATE {case.airflow.database}.dag_run SET start_date = start_date - INTERVAL 1 HOUR WHERE run_id = %s"
    case.server.sql(age, [run.run_id])
    stops_then_frees(case, run)


def teardown_runs_by_itself(case, run, holder):
    case.ends(run, "failed", drop="success")
    start, end = case.diary(step="drop")[-2:]
    assert start["holder"] == end["holder"] not in (None, holder)
    assert case.reach(run, "a", "end")["at"] < start["at"]


@side_by_side
def test_teardown_of_a_run_marked_failed_does_not_join_the_holder_that_is_about_to_stop(case):
    run = case.start("group_teardown", block=["a"])
    holder = case.reach(run, "a")["holder"]
    with holder_between_heartbeats(run):
        run.mark_run("failed")
        run.until(lambda: case.diary(step="drop") or "; waiting" in run.log("g.drop"), PATIENCE)
        assert case.diary(step="drop") == []
    teardown_runs_by_itself(case, run, holder)


@pytest.mark.slow
@side_by_side
def test_teardown_at_work_in_a_run_marked_failed_stops_and_its_retry_takes_the_lock(case):
    run = case.start("group_teardown", block=["drop"])
    holder = case.reach(run, "drop")["holder"]
    run.mark_run("failed")
    case.reach(run, "drop", "interrupted")
    case.go("drop")
    teardown_runs_by_itself(case, run, holder)
    assert run.task("g.drop")["try_number"] == 2


@pytest.mark.slow
@side_by_side
def test_teardown_that_was_deferred_in_a_run_marked_failed_takes_the_lock_in_its_retry(case):
    run = case.start("group_teardown_defers")
    wait_task(run, "g.drop", "deferred")
    holder = case.holder()
    run.mark_run("failed")
    case.go("defer")
    teardown_runs_by_itself(case, run, holder)


@pytest.mark.slow
@side_by_side
def test_teardown_runs_when_marking_the_run_skips_a_dead_holders_retry(case):
    run = case.start("group_teardown_stalled", block=["a"])
    holder = case.reach(run, "a")["holder"]
    os.kill(run.task(HOLD)["pid"], signal.SIGKILL)
    wait_task(run, HOLD, "up_for_retry")
    wait_task(run, "g.a", "failed")
    run.mark_run("failed")
    teardown_runs_by_itself(case, run, holder)
    assert run.states()[HOLD] == "skipped"


@pytest.mark.slow
@side_by_side
def test_teardown_of_an_inner_group_runs_after_the_outer_holder_died(case):
    run = case.start("group_teardown_nested", block=["a"])
    holder = case.reach(run, "a")["holder"]
    [(outer,)] = case.server.sql("SELECT IS_USED_LOCK(%s)", [f"{case.lock}.outer"])
    case.server.sql(f"KILL {outer}")
    case.ends(run, "failed", drop="success")
    assert f"Holding lock '{case.lock}.outer'" in run.log("drop")
    assert "takes it by itself" in run.log("drop")
    assert case.reach(run, "a", "end")["at"] < case.reach(run, "drop")["at"]
    assert case.one_hold(run) == holder


@pytest.mark.slow
@side_by_side
def test_pool_in_default_args_does_not_catch_the_holder(case):
    case.airflow.create_pool("group_one_slot", 1)
    run = case.start("group_pool")
    case.ends(run, "success", a="success")
    assert run.task("g.a")["pool"] == "group_one_slot"


@side_by_side
def test_group_whose_member_gets_no_slot_fails_and_frees_the_lock(case):
    case.airflow.create_pool("group_no_slot", 0)
    run = case.start("group_starved")
    assert wait_task(run, HOLD) == "failed"
    assert "has run for 5 s (max_idle). They may be waiting for a slot" in run.log(HOLD)
    assert case.holder() is None
    case.airflow.resize_pool("group_no_slot", 1)
    case.ends(run, "failed")
    assert case.diary() == []


@pytest.mark.slow
@side_by_side
def test_paused_dag_frees_the_lock_even_with_a_retry_due(case):
    run = case.start("group_paused", block=["a"], fail=["a"])
    case.reach(run, "a")
    case.airflow.pause("group_paused")
    case.go("a")
    assert wait_task(run, HOLD) == "failed"
    assert "Its DAG is paused" in run.log(HOLD)
    assert case.holder() is None
    case.airflow.pause("group_paused", False)
    case.ends(run, "failed", a="failed", b="upstream_failed")
    assert len(case.diary(event="start")) == 1


@pytest.mark.slow
@side_by_side
def test_group_that_cannot_begin_gives_back_its_lock_and_slot_and_runs_later(case):
    case.airflow.create_pool("group_closed", 0)
    run = case.start("group_no_slot_at_first")
    wait_task(run, HOLD, "up_for_reschedule")
    with case.foreign_holder():
        assert "its tasks get no worker slot" in run.log(HOLD)
        case.airflow.resize_pool("group_closed", 1)
        run.until(lambda: "Waiting for 'g.lock_hold'" in run.log("g.a"), PATIENCE)
        assert case.diary() == []
    case.ends(run, "success", a="success")
    case.one_hold(run)


@pytest.mark.slow
@side_by_side
def test_group_that_has_begun_keeps_its_lock_and_asks_waiters_for_their_slots(case):
    case.airflow.create_pool("group_closed_later", 0)
    run = case.start("group_no_slot_later")
    wait_task(run, "g.b", "scheduled")

    def gives_notice():
        """The server has one notice, which the group of another case may hold for a while."""
        [(holder,)] = case.server.sql("SELECT IS_USED_LOCK(%s)", [CROWDED])
        return holder in run.xcom(HOLD, XCOM_KEY)[0]["sessions"]

    run.until(gives_notice, PATIENCE)
    assert "its tasks get no worker slot" in run.log(HOLD)
    for dag_id, task_id in (("group_waits", HOLD), ("group_single", "single")):
        waiter = case.start(dag_id)
        wait_task(waiter, task_id, "up_for_reschedule")
        waiter.mark_run("failed")
        # It left at its first look, and not for having been alone in the line for long.
        assert waiter.log(task_id).split("; waiting")[1].startswith(" without a worker slot")
    case.airflow.resize_pool("group_closed_later", 1)
    case.ends(run, "success", b="success")
    case.one_hold(run)


@side_by_side
def test_hold_task_of_an_inner_group_takes_no_marker(case):
    run = case.start("group_nested", block=["a"])
    case.reach(run, "a")
    assert sum(not case.server.sql("SELECT IS_FREE_LOCK(%s)", [marker])[0][0] for marker in member_markers(case)) == 1
    case.go("a")
    case.ends(run, "success")


def start_plain(case, dag_id):
    case.lock = case.conf["lock"] = dag_id
    return partial(case.start, dag_id)


@side_by_side
def test_plain_run_skips_a_busy_group_by_default(case):
    start = start_plain(case, "group_plain")
    with case.foreign_holder():
        case.ends(start(), "success", lock_hold="skipped", a="skipped")


def waits_since(case, dag_id, reason, hold=HOLD):
    start = start_plain(case, dag_id)
    with case.foreign_holder():
        run = start()
        run.until(lambda: f"waiting, since {reason}" in run.log(hold), PATIENCE)
    case.ends(run, "success")
    assert set(run.states().values()) == {"success"}


@pytest.mark.slow
@side_by_side
def test_group_waits_if_a_member_depends_on_the_past(case):
    waits_since(case, "group_own_past", "a member depends on its past runs")


@pytest.mark.slow
@side_by_side
def test_group_waits_inside_another(case):
    waits_since(case, "group_own_inner", "this group is inside another locked group", "outer.g.lock_hold")


@pytest.mark.slow
@side_by_side
def test_group_waits_after_a_locked_task_that_has_no_edge_to_its_hold_task(case):
    waits_since(case, "group_own_second", "this run has already worked under a lock")


@pytest.mark.slow
@side_by_side
def test_child_run_that_needs_its_parents_lock_fails_and_names_the_parent(case):
    run = case.start("group_parent")
    case.ends(run, "failed", trigger="failed", lock_hold="success")
    child = Run(case.airflow, "group_child", run.xcom("g.trigger", "trigger_run_id"))
    assert f"held by group 'g' of DAG 'group_parent', run '{run.run_id}'" in child.log("a")
    assert case.diary() == []


@pytest.mark.slow
@side_by_side
def test_of_two_groups_that_wait_for_each_other_one_fails_and_the_other_goes_on(case):
    other = f"{case.lock}.other"
    runs = [
        case.start("group_then_task", other=other, block=["a"]),
        case.start("group_then_group", lock=other, other=case.lock, block=["a"]),
    ]
    for run in runs:
        wait_task(run, "g.a", "running")
    case.go("a", "other.a")
    ended = {run.wait(PATIENCE): run for run in runs}
    assert ended.keys() == {"failed", "success"}
    assert "gave up its lock to end a deadlock" in ended["failed"].log(HOLD)
    assert set(ended["success"].states().values()) == {"success"}


@side_by_side
def test_members_see_their_holds_fencing_token(case):
    tokens = []
    for _ in range(2):
        run = case.start("group_fenced")
        case.ends(run, "success")
        tokens.append(run.xcom(HOLD, "mysqllock_held")["fencing_token"])
        assert run.xcom("g.a") == run.xcom("g.b") == tokens[-1]
    assert 0 < tokens[0] < tokens[1]


@pytest.mark.slow
@side_by_side
def test_reader_groups_overlap_each_other_and_never_the_writer(case):
    readers = [case.start("group_reader", block=["a"]) for _ in range(2)]
    for reader in readers:
        case.reach(reader, "a")
    writer = case.start("group_writer")
    writer.until(lambda: "; waiting" in writer.log(HOLD), PATIENCE)
    case.go("a")
    for run in (*readers, writer):
        case.ends(run, "success", a="success")
    assert max(case.reach(reader, "a", "end")["at"] for reader in readers) < case.reach(writer, "a")["at"]


@pytest.mark.slow
@side_by_side
def test_members_of_a_shared_group_use_up_none_of_its_seats(case):
    first = case.start("group_one_of_two", block=["a", "b"])
    for name in "ab":
        case.reach(first, name)
    second = case.start("group_one_of_two", block=["a"])
    case.reach(second, "a")
    third = case.start("group_one_of_two")
    third.until(lambda: "; waiting" in third.log(HOLD), PATIENCE)
    assert case.diary(third) == []
    case.go("a", "b")
    for run in (first, second, third):
        case.ends(run, "success", a="success", b="success")


@side_by_side
def test_example_dag_runs(case):
    run = case.airflow.trigger("warehouse_load", {"seconds": 0})
    case.ends(run, "success", announce="success")
    assert set(run.states().values()) == {"success"}


@pytest.mark.slow
def test_null_from_mariadb_fails_the_group_and_a_free_lock_runs_it(stack, mariadb):
    case = Case(stack, mariadb, "mariadb")
    SCENARIOS["test_error_while_waiting_fails_the_group"](case)
    assert "NULL" in case.runs[0].log(HOLD)
    run = case.start("group_skips")
    case.ends(run, "success", a="success", b="success")
    case.one_hold(run)


@pytest.mark.slow
def test_dag_test_runs_the_group_under_one_hold(stack, mysql):
    case = Case(stack, mysql)
    case.go("defer")
    # Paused, or the stack's schedulers would take part in the run.
    stack.pause("group_tested")
    script = f"from group_cases import tested; print('ended', tested.test(run_conf={case.conf!r}).state)"
    result = subprocess.run(
        [sys.executable, "-c", script], env=stack.env, cwd=stack.home / "dags", capture_output=True, text=True
    )
    assert "ended success" in result.stdout, result.stdout[-5000:] + result.stderr[-5000:]
    *members, after = case.diary(event="end")
    assert sorted(line["step"] for line in members) == ["a", "defer", "eager", "mapped", "mapped"]
    [holder] = {line["holder"] for line in members}
    assert None not in (holder, after["holder"])
    assert holder != after["holder"]


@pytest.mark.slow
@pytest.mark.release
@pytest.mark.timeout(1800)
def test_200_mapped_members_cost_the_api_server_no_more_than_two(stack, mysql):
    def holder_requests_per_second(width):
        case = Case(stack, mysql)
        log = stack.home / "api-server.log"
        offset = log.stat().st_size
        run = case.start("group_wide", width=width)
        assert run.wait(1500) == "success"
        assert len(case.diary(event="end")) == width
        case.one_hold(run)
        lines = [line for line in log.read_bytes()[offset:].decode().splitlines() if "group_wide" in line]
        requests = sum("task-instances/count" in line for line in lines)
        assert requests
        return requests / (moment(run, HOLD, "end_date") - moment(run, HOLD, "start_date"))

    rates = [holder_requests_per_second(width) for width in (2, 200)]
    print("The holder's requests a second, with 2 and 200 members:", rates)
    assert rates[1] < 3.5
    assert rates[0] < 15  # The holder of a group that is about to end looks ten times a second.
