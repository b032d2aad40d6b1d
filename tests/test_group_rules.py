"""The rules by which a hold task lets go, the scheduler admits it, and other waiters make room for its members."""

import math
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from airflow.models.dagrun import DagRun
from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG, BaseOperator
from airflow.serialization.serialized_objects import DagSerialization

from airflow_provider_mysqllock._airflow.scheduler import Usage, steer_runs
from airflow_provider_mysqllock._core.lock.names import parse_name
from airflow_provider_mysqllock._core.lock.options import LockOptions
from airflow_provider_mysqllock._core.lock.waiting import Obstacle, Verdict
from airflow_provider_mysqllock._groups import children, member
from airflow_provider_mysqllock._groups.layout import GroupRun
from airflow_provider_mysqllock._groups.scheduling import has_room
from airflow_provider_mysqllock._groups.watch import Watch
from airflow_provider_mysqllock._tasks import waiting
from airflow_provider_mysqllock.groups import MySqlLockTaskGroup
from airflow_provider_mysqllock.operators import locked


@pytest.mark.parametrize("other", ["success", None])
def test_state_that_we_do_not_know_keeps_the_lock_even_past_max_idle(other, monkeypatch):
    """No Airflow has such a state yet, so the API server and the clock are stand-ins."""
    with DAG("d") as dag, MySqlLockTaskGroup("g", lock_name="orders", max_idle=5):
        for name in "ab":
            BaseOperator(task_id=name)
    dag.validate()
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr("airflow_provider_mysqllock._groups.watch.time", clock)

    def count(dag_id, task_ids, run_ids, states):
        now = {"g.a": "hibernating", "g.b": other} if clock.now < 100 else {"g.a": "success", "g.b": "success"}
        return sum(states is None or (now[task_id] or "null") in states for task_id in task_ids)

    ti = SimpleNamespace(dag_id="d", run_id="r", get_ti_count=count, xcom_push=lambda key, value: None)
    run = GroupRun(dag.get_task("g.lock_hold").layout, {"ti": ti, "dag": dag})
    Watch(run, SimpleNamespace(any_at_work=lambda: False), {"conn_id": "c"}, returning=False).until_ended()
    assert 100 <= clock.now < 102


@pytest.mark.parametrize(
    ("usage", "above", "levels", "expected"),
    [
        pytest.param(Usage(2, 0, 2, math.inf), 0, 1, True, id="the first, however busy"),
        pytest.param(Usage(2, 1, 0, math.inf), 0, 1, False, id="never the last slot"),
        pytest.param(Usage(32, 15, 17, 0), 0, 1, True, id="up to half"),
        pytest.param(Usage(32, 16, 0, 0), 0, 1, False, id="past half, not at once"),
        pytest.param(Usage(32, 16, 0, 10), 0, 1, True, id="past half, into idle slots"),
        pytest.param(Usage(32, 16, 15, 10), 0, 1, False, id="past half, not into busy slots"),
        pytest.param(Usage(3, 0, 0, math.inf), 0, 2, True, id="an outer group"),
        pytest.param(Usage(3, 1, 0, math.inf), 0, 2, False, id="no second outer group"),
        pytest.param(Usage(3, 1, 1, 0), 1, 1, True, id="its inner group"),
    ],
)
def test_hold_tasks_leave_slots_for_members(usage, above, levels, expected):
    assert has_room(usage, 0, above, levels) is expected


@pytest.mark.parametrize(
    ("options", "crowded", "expected"),
    [
        pytest.param({"lock_timeout": None}, False, Verdict.STAY, id="slots are not short"),
        pytest.param({"lock_timeout": None}, True, Verdict.LEAVE, id="it has no timeout"),
        pytest.param({"lock_timeout": 7200, "on_busy": "wait"}, True, Verdict.LEAVE, id="it waits past its timeout"),
        pytest.param({"lock_timeout": 60, "on_busy": "fail"}, True, Verdict.STAY, id="its timeout will end it"),
    ],
)
def test_task_that_never_gives_up_leaves_its_slot_to_a_groups_members(options, crowded, expected, monkeypatch):
    monkeypatch.setattr(waiting._airflow, "in_task_process", lambda: True)
    monkeypatch.setattr(waiting.line, "is_crowded", lambda conn: crowded)
    monkeypatch.setattr(waiting.run, "circumstances", lambda context: waiting.run.Circumstances())
    monkeypatch.setattr(waiting.run, "first_start", lambda context: None)
    with DAG("d"):
        task = locked(BaseOperator(task_id="single"), lock_name="orders")
    name, context = parse_name("orders"), {"dag_run": SimpleNamespace(run_type="scheduled")}
    wait = waiting.TaskWait(task, context, [name], LockOptions.parse(**options))
    wait.start()
    assert wait.decide(Obstacle(name, SimpleNamespace(is_of_our_run=False), None, None)) is expected


def test_rescheduled_waiter_is_not_started_while_the_executor_may_yet_report_its_exit(monkeypatch):
    """Airflow would fail it. A slow API server can store the reschedule after the date that the task asked for."""
    with DAG("d") as dag:
        with MySqlLockTaskGroup("g", lock_name="orders"):
            BaseOperator(task_id="a")
        locked(BaseOperator(task_id="single"), lock_name="orders")
        locked(BashOperator.partial(task_id="mapped").expand(bash_command=["true"]), lock_name="orders")
        BaseOperator(task_id="unlocked")
    dag.validate()
    stored = DagSerialization.from_dict(DagSerialization.to_dict(dag))
    dag_run = SimpleNamespace(triggered_by=None, get_dag=lambda: stored)
    ready = []
    monkeypatch.setattr(DagRun, "update_state", lambda dag_run, session: (ready, None))
    steer_runs(lambda run, find_ready: find_ready())

    def started(state, seconds_ago):
        changed = datetime.now(UTC) - timedelta(seconds=seconds_ago)
        ready[:] = [SimpleNamespace(task=task, state=state, updated_at=changed) for task in stored.tasks]
        return {ti.task.task_id for ti in DagRun.update_state(dag_run, session=None)[0]}

    assert started("up_for_reschedule", 11) == started(None, 0) == set(dag.task_ids)
    assert set(dag.task_ids) - started("up_for_reschedule", 0) == {"g.lock_hold", "single", "mapped"}


def test_a_members_xcoms_are_stored_like_this():
    assert (member._LEFT, children._DAG_ID) == ("mysqllock_left.", "mysqllock_triggers")
