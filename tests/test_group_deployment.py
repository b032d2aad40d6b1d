"""Groups in a deployment with four slots and a cluster policy, which is upgraded from the released package.

`make test-release` plays the crowds at full size, with GROUP_RUNS=32 in the environment.
"""

import itertools
import os
import time
from contextlib import ExitStack

import pytest
from group_scenes import GATE, HOLD, PATIENCE, Case, wait_task

from devstack import ROOT, released
from devstack.airflow import AirflowStack
from devstack.runs import Run, checked

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

RUNS = int(os.environ.get("GROUP_RUNS", "4"))
TIMEOUT = 8
POLICIES = f"""
from datetime import timedelta


def task_policy(task):
    if task.dag_id == "policy_limits":
        task.pool, task.execution_timeout = "policy", timedelta(seconds={TIMEOUT})


def dag_policy(dag):
    if dag.dag_id.startswith("policy_adds"):
        from group_steps import group, step

        with dag, group() if dag.dag_id == "policy_adds_a_group" else dag.task_group.children["g"]:
            step("late")
"""


@pytest.fixture(scope="module")
def deployment(mysql):
    """It starts on the released package."""
    with AirflowStack(
        mysql,
        [ROOT / "tests" / "dags"],
        connections={"mysql": mysql.connection_json()},
        schedulers=1,
        parallelism=4,
        # On a slow machine the new scheduler would take the old one for dead, and reset the tasks that it waits for.
        config={"scheduler.scheduler_health_check_threshold": 600},
        env={"PYTHONPATH": str(released.tree()), "GROUP_RUNS": str(RUNS)},
        local_settings=POLICIES,
    ) as stack:
        yield stack


def upgrade(stack):
    """The old scheduler's tasks go on, as those on a worker that has not been replaced yet do."""
    if stack.env["PYTHONPATH"] != str(ROOT):
        stack.env["PYTHONPATH"] = str(ROOT)
        stack.stop("scheduler-1", wait=False)
        stack.start("scheduler-1")
        stack.restart_triggerer()


@pytest.fixture(scope="module")
def stack(deployment):
    upgrade(deployment)
    deployment.load("group_crowds.py")
    return deployment


def test_groups_that_the_released_code_began_or_left_end_on_the_new_code(deployment, mysql):
    deployment.load("group_cases.py")
    failed, skipped, working, waiting = (Case(deployment, mysql) for _ in range(4))
    with waiting.foreign_holder():
        with skipped.foreign_holder():
            failed_run, skipped_run = failed.start("group_skips", fail=["a"]), skipped.start("group_skips")
            failed.ends(failed_run, "failed", a="failed")
            skipped.ends(skipped_run, "success", lock_hold="skipped", lock_gate="success")
        working_run, waiting_run = working.start("group_skips", block=["a"]), waiting.start("group_defers")
        working.reach(working_run, "a")
        for task_id in (HOLD, GATE):
            wait_task(waiting_run, task_id, "deferred")
        assert "fencing_token" not in working_run.xcom(HOLD, "mysqllock_held")
        upgrade(deployment)
    working.go("a")
    failed.forget()
    failed_run.clear("g.a", downstream=True)
    skipped_run.clear(HOLD)
    for case in (failed, skipped, working, waiting):
        [run] = case.runs
        case.reach(run, "b", "end")
        case.ends(run, "success", a="success", b="success", after="success")
        case.one_hold(run)


def all_end(stack, mysql, runs):
    """Wait for these runs. A DAG with no lock, started when the first of them works, must end before the last."""
    wait_task(runs[0], HOLD, "running", "success")
    bystander = Case(stack, mysql).start("crowd_bystander")
    assert [run.wait(1500) for run in (bystander, *runs)] == ["success"] * (len(runs) + 1)
    assert {state for run in runs for state in run.states().values()} == {"success"}
    assert bystander.task("bystander")["end_date"] < max(run.task(HOLD)["end_date"] for run in runs)


def took_turns(case, runs):
    order = [line["run"] for line in sorted(case.diary(), key=lambda line: line["at"])]
    assert len(list(itertools.groupby(order))) == len(runs)
    for run in runs:
        case.one_hold(run)


def crowd(stack, mysql, dag_id, names):
    cases = [Case(stack, mysql) for _ in range(names)]
    all_end(stack, mysql, [case.start(dag_id) for case in cases for _ in range(RUNS // names)])
    for case in cases:
        took_turns(case, case.runs)


def test_more_deferrable_runs_than_slots_end_with_one_name(stack, mysql):
    crowd(stack, mysql, "crowd_defers", 1)


def test_more_deferrable_runs_than_slots_end_with_a_name_each(stack, mysql):
    crowd(stack, mysql, "crowd_defers", RUNS)


@pytest.mark.release
def test_deferrable_outer_groups_whose_locks_come_free_together_leave_slots_for_their_inner_groups(stack, mysql):
    cases = [Case(stack, mysql) for _ in range(3)]
    with ExitStack() as holders:
        for case in cases:
            holders.enter_context(case.foreign_holder())
        runs = [case.start("crowd_nested_defers") for case in cases]
        for run in runs:
            run.until(lambda run=run: "; waiting" in run.log(HOLD), PATIENCE)
    assert [run.wait(600) for run in runs] == ["success"] * 3


@pytest.fixture(scope="class")
def no_triggerer(stack):
    stack.stop("triggerer")


@pytest.mark.usefixtures("no_triggerer")
class TestWithoutTriggerer:
    def test_days_of_catch_up_run_in_turn(self, stack, mysql):
        case = Case(stack, mysql)
        case.lock = "crowd_catches_up"
        stack.pause("crowd_catches_up", False)

        def every_run():
            found = checked(stack.api.get("/api/v2/dags/crowd_catches_up/dagRuns?order_by=logical_date"))["dag_runs"]
            return [Run(stack, "crowd_catches_up", run["dag_run_id"]) for run in found if len(found) == RUNS]

        runs = stack.wait(every_run, timeout=1500, what="a run for each day")
        all_end(stack, mysql, runs)
        took_turns(case, runs)

    def test_more_runs_than_slots_end_with_a_name_each(self, stack, mysql):
        crowd(stack, mysql, "crowd", RUNS)

    def test_two_slots_are_enough(self, stack, mysql):
        mysql.sql(f"UPDATE {stack.database}.slot_pool SET slots = 2")
        try:
            crowd(stack, mysql, "crowd", 2)
        finally:
            mysql.sql(f"UPDATE {stack.database}.slot_pool SET slots = 128")

    def test_runs_end_when_there_are_fewer_slots_than_airflow_knows_of(self, stack, mysql):
        """As with Celery. Two schedulers that exist only in the database let the hold tasks take every slot."""
        job = f"INSERT INTO {stack.database}.job (job_type, state, hostname, latest_heartbeat)"
        for _ in range(2):
            mysql.sql(f"{job} VALUES ('SchedulerJob', 'running', 'absent', NOW() + INTERVAL 2 DAY)")
        stack.pause("crowd")
        runs = [Case(stack, mysql).start("crowd") for _ in range(RUNS)]
        stack.pause("crowd", False)
        try:
            assert [run.wait(1500) for run in runs] == ["success"] * RUNS
        finally:
            mysql.sql(f"DELETE FROM {stack.database}.job WHERE hostname = 'absent'")
        assert any("gives its lock and its slot back" in run.log(HOLD) for run in runs)

    def test_nested_groups_leave_a_slot_for_each_level(self, stack, mysql):
        cases = [Case(stack, mysql) for _ in range(3)]
        all_end(stack, mysql, [case.start("crowd_nested") for case in cases])

    def test_more_inner_groups_than_slots_end(self, stack, mysql):
        case = Case(stack, mysql)
        run = case.start("crowd_inner_groups")
        assert run.wait(1500) == "success"
        assert len(case.diary(event="end")) == RUNS * 5 // 4
        case.one_hold(run)

    def test_a_policys_pool_and_timeout_do_not_catch_the_hold_task(self, stack, mysql):
        stack.create_pool("policy", 1)
        case = Case(stack, mysql)
        run = case.start("policy_limits", block=["a"])
        case.reach(run, "a")
        stack.resize_pool("policy", 0)
        case.go("a")
        time.sleep(TIMEOUT + 1)
        stack.resize_pool("policy", 1)
        case.ends(run, "success", lock_hold="success", b="success")
        assert run.task("g.b")["pool"] == "policy"
        case.one_hold(run)

    def test_task_that_a_policy_adds_to_a_group_runs_under_its_lock(self, stack, mysql):
        case = Case(stack, mysql)
        run = case.start("policy_adds_a_task", block=["late"])
        holder = case.reach(run, "late")["holder"]
        wait_task(run, "g.a", "success")
        assert "Holding" in run.log("g.late")
        mysql.sql(f"KILL {holder}")
        case.ends(run, "failed", late="failed")
        assert case.diary(step="late", event="interrupted")

    def test_group_that_a_policy_adds_without_validating_fails_and_does_no_work(self, stack, mysql):
        case = Case(stack, mysql)
        run = case.start("policy_adds_a_group")
        case.ends(run, "failed", late="failed")
        assert "must call dag.validate() again" in run.log("g.late")
        assert case.diary(step="late") == []
