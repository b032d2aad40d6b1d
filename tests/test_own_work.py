"""With only `lock_name` set, a run skips if another can stand in for it, and otherwise waits without eating slots."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from rivals import held, overlaps

from airflow_provider_mysqllock._core.lock.line import CROWDED
from airflow_provider_mysqllock._core.lock.names import parse_name
from devstack import ROOT
from devstack.airflow import AirflowStack
from devstack.runs import Run, checked

pytestmark = [pytest.mark.slow, pytest.mark.airflow, pytest.mark.timeout(900)]


@contextmanager
def airflow_with(mysql, slots, *, deferring):
    options = {"schedulers": 1, "parallelism": slots, "triggerer": deferring}
    config = {"operators.default_deferrable": deferring, "core.max_active_tasks_per_dag": 32}
    connections = {"mysql_default": mysql.connection_json()}
    with AirflowStack(mysql, [ROOT / "tests" / "dags"], connections=connections, config=config, **options) as stack:
        stack.create_pool("gate", 0)
        yield stack


def runs_of(stack, dag_id, count):
    def listed():
        runs = checked(stack.api.get(f"/api/v2/dags/{dag_id}/dagRuns", params={"order_by": "id"}))["dag_runs"]
        return len(runs) >= count and [Run(stack, dag_id, run["dag_run_id"]) for run in runs]

    return stack.wait(listed, timeout=240, what=f"{count} runs of {dag_id}")


def spans(stack, dag_id):
    return [json.loads(line) for line in (stack.scratch / f"{dag_id}.spans").read_text().splitlines()]


def began(stack, dag_id):
    return len(list(stack.scratch.glob(f"{dag_id}.began.*")))


@contextmanager
def paused_work(stack, dag_id):
    (stack.scratch / f"{dag_id}.pause").touch()
    yield
    (stack.scratch / f"{dag_id}.pause").unlink()


def says(run, reason, task_id="work", map_index=-1):
    def said():
        log = run.log(task_id, map_index=map_index) if run.states().get(key) else ""
        assert "skipping" not in log
        return any("; waiting" in line and f"since {reason}" in line for line in log.splitlines())

    key = task_id if map_index < 0 else (task_id, map_index)
    run.until(said, 240, f"the reason {reason!r}")


def does_all_its_work(*runs):
    for run in runs:
        assert (run.wait(300), set(run.states().values())) == ("success", {"success"}), run.describe()


def waits(stack, dag_id, reason, map_index=-1, **fields):
    with held(stack.server, dag_id):
        run = stack.trigger(dag_id, **fields)
        says(run, reason, map_index=map_index)
    does_all_its_work(run)


def catch_up(stack):
    runs = runs_of(stack, "catches_up", 2)
    for run in runs:
        says(run, "this DAG has catchup=True")
    stack.catch_up.execute("DO RELEASE_ALL_LOCKS()")
    does_all_its_work(*runs)


def an_asset_event_while_the_consumer_works(stack):
    with paused_work(stack, "consumer"):
        stack.trigger("producer")
        stack.wait(lambda: began(stack, "consumer"), timeout=240, what="the consumer")
        stack.trigger("producer")
        runs = runs_of(stack, "consumer", 2)
        says(runs[1], "this run was started for an asset")
    does_all_its_work(*runs)
    assert not overlaps(one["span"] for one in spans(stack, "consumer"))


def a_second_run_gets_in_between_two_steps(stack):
    run = stack.trigger("chain")
    assert run.wait_task("extract", timeout=240) == "success"
    with held(stack.server, "chain"):
        checked(stack.api.patch("/api/v2/pools/gate", json={"pool": "gate", "slots": 1, "include_deferred": False}))
        says(run, "this run has already worked under a lock", "load")
    does_all_its_work(run)


def depends_on_past(stack):
    for dag_id in ("past", "downstream_past"):
        waits(stack, dag_id, "this task depends on its past runs")


def a_triggered_run(stack):
    with held(stack.server, "child"):
        stack.pause("parent", False)
        (run,) = runs_of(stack, "child", 1)
        says(run, "this run was triggered by another DAG")
    does_all_its_work(run)


def a_partition(stack):
    waits(stack, "partitioned", "this run is for a partition", partition_key="2026-01-01T00:00:00")


def a_mapped_instance(stack):
    waits(stack, "mapped", "this task is a mapped instance", map_index=0)


def a_conf_of_its_own_but_not_the_defaults(stack):
    with held(stack.server, "plain"):
        for conf in ({}, {"region": "eu", "days": [1, 2]}):
            plain = stack.trigger("plain", conf)
            assert plain.wait_task("work", timeout=240) == "skipped"
            assert "; skipping, since another run can stand in for this one" in plain.log("work")
        runs = [stack.trigger("plain", conf) for conf in ({"region": "us"}, {"other": 1})]
        for run in runs:
            says(run, "this run has a conf of its own")
        plain.clear("work")
        plain.until(lambda: plain.task("work")["try_number"] == 2, 240)
        says(plain, "this task is a retry or was cleared")
    does_all_its_work(*runs, plain)


def a_plain_scheduled_run_skips(stack):
    with held(stack.server, "scheduled"):
        stack.pause("scheduled", False)
        assert runs_of(stack, "scheduled", 1)[0].wait_task("work", timeout=240) == "skipped"


def a_holder_from_its_own_run(stack):
    with paused_work(stack, "siblings"):
        run = stack.trigger("siblings")
        run.until(lambda: began(stack, "siblings"), 240)
        waiter = "second" if list(stack.scratch.glob("siblings.began.*.first.*")) else "first"
        says(run, "it has met a holder from its own run", waiter)
    does_all_its_work(run)


def a_conf_that_airflow_has_written_into_the_dags_params(stack):
    waits(stack, "attached", "this run has a conf of its own", conf={"region": "us"})


def a_member_gets_a_free_lock_past_a_waiter_that_needs_its_group_to_end(stack):
    with held(stack.server, parse_name("member").companion("line:0")):
        does_all_its_work(stack.trigger("member"))


def a_group_that_met_its_own_run_still_waits_after_it_has_left_its_slot(stack):
    hold = "group.lock_hold"
    with held(stack.server, parse_name("late_group").companion("line:1")):
        with paused_work(stack, "late_group"):
            run = stack.trigger("late_group")
            says(run, "it has met a holder from its own run", hold)
            run.wait_task(hold, "up_for_reschedule", "deferred")
        with held(stack.server, "late_group"):
            run.until(
                lambda: (
                    "skipping" in (log := run.log(hold))
                    or "held by MySQL" in log
                    or run.task(hold)["state"] == "deferred"
                )
            )
    does_all_its_work(run)


def on_busy_wait(stack):
    waits(stack, "asks_to_wait", "on_busy is 'wait'")


def execution_timeout_ends_a_wait_without_a_slot(stack):
    with held(stack.server, "times_out", parse_name("times_out").companion("line:0")):
        run = stack.trigger("times_out")
        assert run.wait(240) == "failed"
    assert "outlasted execution_timeout" in run.log("work") or "TaskDeferralTimeout" in run.log("work")


def the_skip_callback_is_told_the_holder(stack):
    with paused_work(stack, "holder"):
        stack.trigger("holder").until(lambda: began(stack, "holder"), 240)
        run = stack.trigger("told")
        run.until(lambda: len([path for path in stack.scratch.glob("told.*") if path.read_text()]) == 2, 240)
    told = json.loads((stack.scratch / "told.busy").read_text())
    assert (told["name"], told["holder"], type(told["held"])) == ("told", "holder", int)
    assert json.loads((stack.scratch / "told.other").read_text()) is None


CASES = [
    a_conf_of_its_own_but_not_the_defaults,
    a_group_that_met_its_own_run_still_waits_after_it_has_left_its_slot,
    a_member_gets_a_free_lock_past_a_waiter_that_needs_its_group_to_end,
    catch_up,
    an_asset_event_while_the_consumer_works,
    execution_timeout_ends_a_wait_without_a_slot,
    a_second_run_gets_in_between_two_steps,
    depends_on_past,
    a_triggered_run,
    a_partition,
    a_mapped_instance,
    a_plain_scheduled_run_skips,
    a_holder_from_its_own_run,
    on_busy_wait,
    a_conf_that_airflow_has_written_into_the_dags_params,
    the_skip_callback_is_told_the_holder,
]


@pytest.mark.parametrize(
    "deferring", [False, pytest.param(True, marks=pytest.mark.release)], ids=["no triggerer", "deferring"]
)
def test_a_backfill_of_30_dates_on_four_slots_does_every_date_and_lets_other_dags_run(mysql, deferring):
    with airflow_with(mysql, 4, deferring=deferring) as stack, held(mysql, "catches_up") as catches_up:
        stack.load("own_work.py")
        stack.pause("catches_up")
        catches_up.execute("DO RELEASE_ALL_LOCKS()")
        with paused_work(stack, "backfilled"):
            dates = {"from_date": "2020-01-01T00:00:00Z", "to_date": "2020-01-30T00:00:00Z"}
            checked(stack.api.post("/api/v2/backfills", json={"dag_id": "backfilled", **dates}))
            runs = [run for run in runs_of(stack, "backfilled", 30) if run.run_id.startswith("backfill")]

            def states():
                query = f"SELECT state FROM {stack.database}.task_instance WHERE dag_id = 'backfilled'"
                return [state for (state,) in mysql.sql(query)]

            away = "deferred" if deferring else "up_for_reschedule"
            stack.wait(lambda: states().count(away) >= 6, timeout=240, what="the waiters to leave their slots")
            assert stack.trigger("unrelated_work").wait() == "success"
            if not deferring:
                with held(mysql, CROWDED):
                    stack.wait(lambda: states().count("running") == 1, timeout=50, what="the first in line to leave")
        does_all_its_work(*runs)
        done = sorted(spans(stack, "backfilled"), key=lambda one: one["span"])
        assert any("since this run is a backfill" in run.log("work") for run in runs)
    assert sorted(one["ds"] for one in done) == [f"2020-01-{day:02}" for day in range(1, 31)]
    assert not overlaps(one["span"] for one in done)
    assert [one["token"] for one in done] == sorted(one["token"] for one in done)


@pytest.fixture(scope="module", params=[False, True], ids=["no triggerer", "deferring"])
def stack(request, mysql):
    with airflow_with(mysql, 12, deferring=request.param) as stack, held(mysql, "catches_up") as stack.catch_up:
        stack.load("own_work.py")
        yield stack


@pytest.fixture(scope="module")
def played(request, stack):
    selected = {item.callspec.params.get("case") for item in request.session.items if hasattr(item, "callspec")}
    with ThreadPoolExecutor(4) as pool:
        yield {case: pool.submit(case, stack) for case in CASES if case in selected}


@pytest.mark.parametrize("case", CASES)
def test_case(played, case):
    played[case].result()


def test_twenty_instances_over_two_tenants_reach_three_each_and_no_more(stack):
    with paused_work(stack, "tenants"):
        run = stack.trigger("tenants")
        run.until(lambda: began(stack, "tenants") >= 6, 240)
    does_all_its_work(run)
    for tenant in ("vendor.a", "vendor.b"):
        ours = [one["span"] for one in spans(stack, "tenants") if one["names"] == [tenant]]
        assert len(ours) == 10
        assert max(sum(start <= moment < end for start, end in ours) for moment, _ in ours) == 3
