"""Groups for a deployment with few slots and a cluster policy."""

import os
from datetime import UTC, datetime, timedelta

from airflow.sdk import DAG
from group_steps import group, step

RUNS = int(os.environ["GROUP_RUNS"])
FIRST_DAY = datetime(2024, 1, 1, tzinfo=UTC)

for dag_id, deferrable in {"crowd": False, "crowd_defers": True}.items():
    with DAG(dag_id, max_active_runs=RUNS), group(lock_timeout=None, deferrable=deferrable):
        step("a") >> step("b")

days = {"schedule": "@daily", "start_date": FIRST_DAY, "end_date": FIRST_DAY + timedelta(days=RUNS - 1)}
with (
    DAG("crowd_catches_up", **days, catchup=True, is_paused_upon_creation=True, params={"lock": "crowd_catches_up"}),
    group(lock_name="crowd_catches_up", lock_timeout=None),
):
    step("a") >> step("b")

for dag_id, deferrable in {"crowd_nested": False, "crowd_nested_defers": True}.items():
    with DAG(dag_id), group(deferrable=deferrable):
        with group("inner", lock_name="{{ dag_run.conf.lock }}.inner") as inner:
            step("b")
        step("a") >> inner

with DAG("crowd_inner_groups", max_active_tasks=128), group():
    for number in range(RUNS * 5 // 4):
        with group(f"inner_{number}", lock_name=f"{{{{ dag_run.conf.lock }}}}.{number}"):
            step("a")

with DAG("crowd_bystander"):
    step("bystander")

with DAG("policy_limits"), group():
    step("a") >> step("b")

with DAG("policy_adds_a_task"), group():
    step("a")

with DAG("policy_adds_a_group"):
    step("a")
