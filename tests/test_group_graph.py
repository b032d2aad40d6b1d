"""What a group adds to its DAG, and what it refuses, at parse time."""

import copy
import subprocess
import sys
from datetime import timedelta

import pytest
from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.sensors.date_time import DateTimeSensorAsync
from airflow.sdk import DAG, TaskGroup, task, task_group
from airflow.serialization.serialized_objects import DagSerialization

from airflow_provider_mysqllock.errors import PerRunLockNameWarning
from airflow_provider_mysqllock.groups import MySqlLockTaskGroup


def step(name, **kwargs):
    return BashOperator(task_id=name, bash_command="true", **kwargs)


def group(group_id="g", **options):
    return MySqlLockTaskGroup(group_id, **{"lock_name": "orders", **options})


def edges(dag):
    """The graph as the scheduler gets it."""
    dag.validate()
    dag.check_cycle()
    stored = DagSerialization.from_dict(DagSerialization.to_dict(dag))
    return {task.task_id: task.downstream_task_ids for task in stored.tasks}


def test_tasks_after_the_group_depend_on_its_members_alone():
    with DAG("d") as dag:
        with group() as g:
            step("a") >> step("b")
        step("before") >> g >> step("after")
    assert edges(dag) == {
        "before": {"g.a", "g.lock_hold", "g.lock_gate"},
        "g.lock_hold": set(),
        "g.lock_gate": {"g.a"},
        "g.a": {"g.b"},
        "g.b": {"after"},
        "after": set(),
    }


def test_validating_again_or_a_copy_gives_the_same_graph():
    with DAG("d") as dag, group():
        step("a")
    duplicate = copy.deepcopy(dag)
    assert edges(dag) == edges(dag) == edges(duplicate)


def test_validating_again_guards_a_task_that_has_joined_since():
    with DAG("d") as dag, group() as g:
        step("a")
    dag.validate()
    late = step("late", dag=dag, task_group=g)
    dag.validate()
    assert len(late._guards) == len(dag.get_task("g.a")._guards) == 1


def test_task_can_join_by_argument_and_groups_without_a_prefix_do_not_collide():
    dag = DAG("d")
    for name in "gh":
        step(f"in_{name}", dag=dag, task_group=group(name, dag=dag, prefix_group_id=False))
    assert (edges(dag)["g.lock_gate"], edges(dag)["h.lock_gate"]) == ({"in_g"}, {"in_h"})


def test_empty_group_adds_nothing():
    with DAG("d") as dag:
        step("a") >> group() >> step("b")
    assert edges(dag) == {"a": {"b"}, "b": set()}


@pytest.mark.parametrize("rule", ["one_success", "one_failed", "all_failed", "none_failed_min_one_success"])
def test_gate_is_left_out_of_a_trigger_rule_that_it_would_sway(rule):
    with DAG("d") as dag:
        with group() as g:
            step("a", trigger_rule=rule)
        step("before") >> g
    assert edges(dag)["g.lock_gate"] == set()


@pytest.mark.parametrize(
    ("relay_rule", "after_rule", "expected"),
    [
        ("all_success", "all_success", "none_failed"),
        ("all_success", "all_done", "all_done"),
        ("all_done", "all_success", "all_done"),
    ],
    ids=["fails_the_run", "handled_after", "handled_before"],
)
def test_outside_failure_stops_the_holder_only_if_it_stops_every_member_and_the_run(relay_rule, after_rule, expected):
    with DAG("d") as dag:
        with group() as g:
            b = step("a") >> step("b")
        first = step("first")
        first >> step("relay", trigger_rule=relay_rule) >> g >> step("after", trigger_rule=after_rule)
        first >> b
    dag.validate()
    assert dag.get_task("g.lock_hold").trigger_rule == dag.get_task("g.lock_gate").trigger_rule == expected


def test_task_before_a_locked_teardown_still_decides_the_run():
    with DAG("d") as dag:
        with group() as g:
            step("drop").as_teardown()
        step("work") >> g
    assert edges(dag)["work"] == {"g.drop"}


def test_short_circuit_before_every_member_skips_the_holder_too():
    with DAG("d") as dag:
        with group() as g:
            step("a") >> step("b")
        task.short_circuit(lambda: True, task_id="check")() >> g
    dag.validate()
    assert "g.lock_hold" in dag.get_task("check").get_flat_relative_ids(upstream=False)


def test_setup_before_the_group_and_fail_fast_are_accepted():
    with DAG("d", fail_fast=True) as dag:
        with group() as g:
            step("a")
        step("setup").as_setup() >> g
    assert edges(dag)["g.lock_after_1"] == {"g.lock_hold", "g.lock_gate"}


def test_default_args_give_the_lock_options_but_do_not_limit_the_holder():
    defaults = {"mysql_conn_id": "billing", "lock_timeout": "7", "retries": 2, "queue": "db"}
    limits = {"pool": "small", "execution_timeout": timedelta(minutes=1), "max_active_tis_per_dag": 1}
    with DAG("d", default_args=defaults) as dag, TaskGroup("t", default_args=limits), group():
        step("a")
    dag.validate()
    hold = dag.get_task("t.g.lock_hold")
    assert (hold.mysql_conn_id, hold.layout.options.timeout, hold.retries, hold.queue) == ("billing", 7, 2, "db")
    assert (hold.pool, hold.execution_timeout, hold.max_active_tis_per_dag) == ("default_pool", None, None)


@pytest.mark.needs_airflow34
def test_retry_policy_in_default_args_does_not_reach_the_holder():
    from airflow.sdk.definitions.retry_policy import ExceptionRetryPolicy

    policy = ExceptionRetryPolicy(rules=[])
    with DAG("d", default_args={"retry_policy": policy}) as dag, group():
        step("a")
    dag.validate()
    assert dag.get_task("g.a").retry_policy is not None
    assert dag.get_task("g.lock_hold").retry_policy is None


@pytest.mark.parametrize(("limit", "inner_name"), [(1, "orders"), (2, "other")])
def test_max_active_tasks_that_leaves_members_no_slot_is_refused(limit, inner_name):
    with DAG("d", max_active_tasks=limit) as dag, group(), group("inner", lock_name=inner_name):
        step("a")
    with pytest.raises(ValueError, match=f"max_active_tasks of at least {limit + 1}, not {limit}"):
        dag.validate()


@pytest.mark.parametrize(("outer", "inner"), [(None, {}), (None, {"max_holders": 2}), (3, {"max_holders": 2})])
def test_inner_group_that_would_share_its_name_more_widely_than_it_asks_is_refused(outer, inner):
    with DAG("d"), group(max_holders=outer), TaskGroup("plain"), pytest.raises(ValueError, match="max_holders"):
        group("inner", **inner)


@pytest.mark.parametrize(("outer", "inner"), [(1, 1), (1, None), (2, 3), (None, None)])
def test_inner_group_that_its_outer_groups_hold_satisfies_adds_no_task(outer, inner):
    with DAG("d") as dag, group(max_holders=outer), group("inner", max_holders=inner):
        step("a")
    assert edges(dag).keys() == {"g.lock_hold", "g.lock_gate", "g.inner.a"}


def test_members_start_on_a_worker_and_not_in_the_triggerer():
    with DAG("d") as dag, group():
        DateTimeSensorAsync(task_id="single", target_time="2030-01-01", start_from_trigger=True)
        DateTimeSensorAsync.partial(task_id="mapped", start_from_trigger=True).expand(target_time=["2030-01-01"])
    dag.validate()
    stored = DagSerialization.from_dict(DagSerialization.to_dict(dag))
    assert [task.task_id for task in stored.tasks if task.start_from_trigger] == []
    assert not stored.get_task("g.mapped").partial_kwargs.get("start_from_trigger")


def test_outside_task_between_two_members_is_refused():
    with DAG("d") as dag:
        with group():
            a, b = step("a"), step("b")
        a >> EmptyOperator(task_id="between") >> b
    with pytest.raises(ValueError, match=r"before 'between' is done, but that needs 'g\.a'"):
        dag.validate()


def test_group_inside_a_mapped_group_is_refused():
    @task_group
    def per_item(item):
        with group():
            task(print)(item)

    with DAG("d"), pytest.raises(ValueError, match="inside the mapped or looping group 'per_item'"):
        per_item.expand(item=[1, 2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lock_name": " "}, "must not be empty"),
        ({"on_busy": "queue"}, "on_busy must be"),
        ({"max_idle": "soon"}, "max_idle must be a number"),
        ({"max_idle": 0}, "max_idle must be at least 5"),
    ],
)
def test_bad_option_is_refused(options, message):
    with DAG("d"), pytest.raises(ValueError, match=message):
        group(**options)


def test_name_that_changes_with_the_run_warns():
    with DAG("d"), pytest.warns(PerRunLockNameWarning):
        group(lock_name="orders.{{ run_id }}")


def test_parsing_a_group_loads_no_driver():
    script = "import sys, airflow_provider_mysqllock.groups; sys.exit('pymysql' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
