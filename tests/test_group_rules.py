"""The rules by which a hold task lets go, and by which the scheduler admits it."""

import math
from types import SimpleNamespace

import pytest
from airflow.sdk import DAG, BaseOperator

from airflow_provider_mysqllock._airflow.scheduler import Usage
from airflow_provider_mysqllock._groups import children, member
from airflow_provider_mysqllock._groups.layout import GroupRun
from airflow_provider_mysqllock._groups.scheduling import has_room
from airflow_provider_mysqllock._groups.watch import Watch
from airflow_provider_mysqllock.groups import MySqlLockTaskGroup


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
    Watch(run, SimpleNamespace(any_at_work=lambda: False), {}, returning=False).until_ended()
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


def test_a_members_xcoms_are_stored_like_this():
    assert (member._LEFT, children._DAG_ID) == ("mysqllock_left.", "mysqllock_triggers")
