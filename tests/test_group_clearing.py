"""Cleared members run again under one hold, with no further click, under real schedulers."""

import os
import signal
import time

import pytest
from group_scenes import GATE, HOLD, PATIENCE, holder_between_heartbeats, playing, side_by_side, wait_task

outcomes = playing("group_cases.py")


def by_cli(*options):
    """The command clears every run of its DAG, so each of these has a DAG of its own."""
    return lambda run: run.stack.cli("tasks", "clear", run.dag_id, "--yes", *options)


def goes_on_from_the_failed_member(case, dag_id, clear, *, running):
    """`running` keeps a task outside the group at work, so that the run has not ended when it is cleared."""
    run = case.start(dag_id, fail=["load"], block=["publish", "beside"] if running else ["publish"])
    assert wait_task(run, HOLD) == "success"
    assert wait_task(run, "announce") == "upstream_failed"
    assert (run.state if running else run.wait(PATIENCE)) == ("running" if running else "failed")
    case.forget()
    clear(run)
    case.reach(run, "load")
    with case.rival() as granted:
        case.go("publish")
        last = case.reach(run, "publish", "end")
    assert last["at"] < granted[0]
    assert [line["step"] for line in case.diary(event="start")] == ["load", "publish"]
    case.one_hold(run)
    case.go("beside")
    case.ends(run, "success", load="success", publish="success", announce="success")


def with_downstream(run):
    run.clear("g.load", downstream=True)


def only_failed(run):
    run.clear_run(only_failed=True)


@side_by_side
def test_clear_with_downstream_in_a_finished_run(case):
    goes_on_from_the_failed_member(case, "group_resumes", with_downstream, running=False)


@pytest.mark.slow
@side_by_side
def test_clear_with_downstream_in_a_running_run(case):
    goes_on_from_the_failed_member(case, "group_resumes", with_downstream, running=True)


@pytest.mark.slow
@side_by_side
def test_clear_only_failed_in_a_finished_run(case):
    goes_on_from_the_failed_member(case, "group_resumes", only_failed, running=False)


@side_by_side
def test_clear_only_failed_in_a_running_run(case):
    goes_on_from_the_failed_member(case, "group_resumes", only_failed, running=True)


@pytest.mark.slow
@side_by_side
def test_command_clears_with_downstream_in_a_running_run(case):
    goes_on_from_the_failed_member(case, "group_resumes_1", by_cli("-t", "g.load", "--downstream"), running=True)


@pytest.mark.slow
@side_by_side
def test_command_clears_only_failed_in_a_finished_run(case):
    goes_on_from_the_failed_member(case, "group_resumes_2", by_cli("--only-failed"), running=False)


@pytest.mark.slow
@side_by_side
def test_clearing_a_member_while_the_group_works_harms_no_sibling(case):
    run = case.start("group_parallel", fail=["a"], block=["c"])
    case.reach(run, "c")
    wait_task(run, "g.b", "upstream_failed")
    run.clear("g.a", downstream=True)
    case.reach(run, "b", "end")
    case.go("c")
    case.ends(run, "success", a="success", b="success", c="success")
    assert run.task(HOLD)["try_number"] == run.task("g.c")["try_number"] == 1
    case.one_hold(run)


@side_by_side
def test_clearing_a_skipped_hold_task_runs_the_group_and_what_was_skipped_after_it(case):
    with case.foreign_holder():
        run = case.start("group_skips")
        case.ends(run, "success", lock_hold="skipped", after="skipped")
    run.clear(HOLD)
    case.reach(run, "b", "end")
    case.ends(run, "success", a="success", b="success", after="success")
    case.one_hold(run)


@pytest.mark.slow
@side_by_side
def test_clearing_a_hold_task_that_failed_to_get_the_lock_runs_the_group_and_what_comes_after_it(case):
    with case.foreign_holder():
        run = case.start("group_fails")
        case.ends(run, "failed", lock_hold="failed", a="upstream_failed", after="upstream_failed")
    run.clear(HOLD, downstream=True)
    case.ends(run, "success", lock_hold="success", a="success", b="success", after="success")
    case.one_hold(run)


@pytest.mark.slow
@side_by_side
def test_cleared_member_of_an_inner_group_gets_both_locks_again(case):
    run = case.start("group_nested", fail=["a"])
    case.ends(run, "failed")
    case.forget()
    run.clear("g.inner.a", downstream=True)
    case.reach(run, "b", "end")
    case.ends(run, "success")
    assert run.task(HOLD)["try_number"] == run.task("g.inner.lock_hold")["try_number"] == 2
    case.one_hold(run)


@pytest.mark.slow
@side_by_side
def test_member_that_deferred_under_a_lost_hold_does_not_resume_under_the_next(case):
    run = case.start("group_deferring")
    wait_task(run, "g.defer", "deferred")
    case.server.sql(f"KILL {case.holder()}")
    assert wait_task(run, HOLD) == "failed"
    run.clear(HOLD)
    run.until(lambda: "Holding" in run.log(HOLD, 2), PATIENCE)
    case.go("defer")
    case.ends(run, "failed", defer="failed")
    assert case.diary(event="end") == []


@pytest.mark.slow
@side_by_side
def test_hold_task_that_airflow_resets_as_an_orphan_is_not_taken_for_a_cleared_one(case):
    run = case.start("group_retries", block=["a"])
    case.reach(run, "a")
    reset = f"UPDATE {case.airflow.database}.task_instance SET state = NULL, try_number = try_number + 1"
    case.server.sql(f"{reset} WHERE run_id = %s AND task_id = %s", [run.run_id, HOLD])
    case.reach(run, "a", "interrupted")
    case.go("a")
    case.ends(run, "failed", lock_hold="failed")
    assert len(case.diary(event="start")) == 1


def scheduled_twice_more(run):
    """A condition that is true once a scheduler has made a whole decision about the run."""
    query = f"SELECT last_scheduling_decision FROM {run.stack.database}.dag_run WHERE run_id = %s"
    seen = set()
    return lambda: seen.add(run.stack.server.sql(query, [run.run_id])[0]) or len(seen) > 2


@pytest.mark.slow
@side_by_side
def test_member_of_a_group_cleared_at_work_waits_for_the_new_hold(case):
    run = case.start("group_any_rule", block=["a"])
    holder = case.reach(run, "a")["holder"]
    wait_task(run, "g.eager", "success")
    with holder_between_heartbeats(run):
        case.clear(run, *run.states())
        run.until(scheduled_twice_more(run), PATIENCE)
        assert run.states()["g.eager"] is None
        case.reach(run, "a", "interrupted")
    case.go("a")
    case.ends(run, "success", a="success", eager="success")
    assert case.reach(run, "a", times=2)["holder"] == case.reach(run, "eager", times=2)["holder"] != holder


@pytest.mark.slow
@side_by_side
def test_cleared_member_waits_for_the_lock_and_runs_under_it(case):
    run = case.start("group_skips")
    case.ends(run, "success")
    with case.foreign_holder():
        run.clear("g.b")
        run.until(lambda: "; waiting" in run.log(HOLD, 2), PATIENCE)
        released_at = time.time()
    again = case.reach(run, "b", times=2)
    assert again["at"] > released_at
    assert again["holder"] is not None
    case.ends(run, "success", b="success")


@pytest.mark.slow
@side_by_side
def test_member_cleared_after_a_skipped_group_never_skips(case):
    with case.foreign_holder():
        run = case.start("group_skips")
        case.ends(run, "success", a="skipped")
        run.clear("g.a")
        run.until(lambda: "; waiting" in run.log(HOLD, 2), PATIENCE)
    case.ends(run, "success", a="success", b="skipped")
    case.one_hold(run)


@pytest.mark.slow
@side_by_side
def test_member_cleared_after_the_holder_died_runs_under_the_lock(case):
    run = case.start("group_skips", block=["a"])
    case.server.sql(f"KILL {case.reach(run, 'a')['holder']}")
    case.ends(run, "failed", a="failed")
    case.go("a")
    run.clear("g.a")
    assert case.reach(run, "a", times=2)["holder"] is not None
    case.ends(run, "failed", lock_hold="success", a="success", b="upstream_failed")


@pytest.mark.slow
@side_by_side
def test_cleared_holder_whose_worker_dies_does_not_go_on_in_a_retry(case):
    case.go("a")
    run = case.start("group_retries", block=["a"])
    case.ends(run, "success")
    (case.airflow.scratch / f"{case.lock}.a").unlink()
    case.clear(run, HOLD, "g.a", "g.b")
    case.reach(run, "a", times=2)
    os.kill(run.task(HOLD)["pid"], signal.SIGKILL)
    case.reach(run, "a", "interrupted")
    case.go("a")
    case.ends(run, "failed", lock_hold="failed")
    assert len(case.diary(step="b", event="start")) == 1


@pytest.mark.slow
@side_by_side
def test_cleared_member_that_defers_keeps_the_lock_throughout(case):
    run = case.start("group_deferring")
    wait_task(run, "g.defer", "deferred")
    case.go("defer")
    case.ends(run, "success")
    run.clear("g.defer")
    assert case.reach(run, "defer", "start", 2)["holder"] == case.reach(run, "defer", "end", 2)["holder"] is not None
    case.ends(run, "success", defer="success")


@pytest.mark.slow
@side_by_side
def test_members_cleared_with_the_hold_task_share_one_hold(case):
    run = case.start("group_skips")
    for helpers in ([HOLD], [HOLD, GATE]):
        case.ends(run, "success")
        case.forget()
        case.clear(run, *helpers, "g.a", "g.b")
        case.reach(run, "b", "end")
        case.ends(run, "success", a="success", b="success")
        case.one_hold(run)
