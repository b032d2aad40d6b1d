"""DAGs that set only `lock_name`, unless their name says otherwise. Each locks its own id and notes its spans."""

import json
import os
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.operators.python import PythonOperator
from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
from airflow.sdk import DAG, Asset, CronPartitionTimetable, Param, task

from airflow_provider_mysqllock.groups import MySqlLockTaskGroup
from airflow_provider_mysqllock.hooks import get_current_lock
from airflow_provider_mysqllock.operators import MySqlLockOperator, locked

SCRATCH = Path(os.environ["SCRATCH_DIR"])
TODAY = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
ORDERS = Asset("orders")


def work(ti, ds=None):
    """Work until the file `<dag id>.pause` is gone."""
    began = time.time()
    (SCRATCH / f"{ti.dag_id}.began.{ti.run_id}.{ti.task_id}.{ti.map_index}").touch()
    time.sleep(0.1)
    while (SCRATCH / f"{ti.dag_id}.pause").exists():
        time.sleep(0.05)
    lock = get_current_lock()
    span = {"span": [began, time.time()], "ds": ds, "names": lock.names, "token": lock.fencing_token}
    with (SCRATCH / f"{ti.dag_id}.spans").open("a") as file:
        print(json.dumps(span), file=file)


def tell(context):
    busy = context.get("mysql_lock_busy")
    told = busy and {"name": busy.lock_name, "holder": busy.holder.task.dag_id, "held": busy.holder.held_seconds}
    (SCRATCH / f"told.{context['ti'].task_id}").write_text(json.dumps(told))


def step(task_id="work", **options):
    return MySqlLockOperator(task_id=task_id, python_callable=work, **{"lock_name": "{{ dag.dag_id }}", **options})


with DAG(
    "backfilled", schedule="@daily", start_date=datetime(2020, 1, 1), end_date=datetime(2020, 3, 1), catchup=False
):
    step()

with DAG("catches_up", schedule="@daily", start_date=datetime(2020, 1, 1), end_date=datetime(2020, 1, 2), catchup=True):
    step()

with DAG("plain", params={"region": Param("eu", type="string"), "days": (1, 2)}):
    step()

with DAG("scheduled", schedule=timedelta(days=1), start_date=TODAY - timedelta(days=1), is_paused_upon_creation=True):
    step()

with DAG("partitioned", schedule=CronPartitionTimetable("0 0 1 1 *", timezone="UTC")):
    step()

with DAG("consumer", schedule=[ORDERS]):
    step()

with DAG("producer"):
    BashOperator(task_id="produce", bash_command="true", outlets=[ORDERS])

with DAG("chain"):
    step("extract") >> BashOperator(task_id="between", bash_command="true", pool="gate") >> step("load")

with DAG("past"):
    step(depends_on_past=True)

with DAG("downstream_past"):
    step(wait_for_downstream=True)

with DAG("child"):
    step()

with DAG("parent", schedule="@once", start_date=datetime(2020, 1, 1), is_paused_upon_creation=True):
    TriggerDagRunOperator(task_id="trigger", trigger_dag_id="child")

with DAG("mapped"):
    locked(task(lambda n, ti=None: work(ti), task_id="work"), lock_name="mapped").expand(n=[1])

with DAG("siblings"):
    step("first"), step("second")

with DAG("asks_to_wait"):
    step(on_busy=" Wait ")

with DAG("times_out"):
    step(on_busy="wait", execution_timeout=timedelta(seconds=8))

with DAG("holder"):
    step(lock_name="told")

with DAG("told", default_args={"on_skipped_callback": tell}):
    step("busy")
    BashOperator(task_id="other", bash_command="exit 99")

with DAG("tenants"):

    @task.mysql_lock(lock_name="vendor.{{ task.op_kwargs.tenant }}", max_holders=3)
    def call(tenant, ti=None):
        work(ti)

    call.expand(tenant=["a", "b"] * 10)

with DAG("unrelated_work"):
    BashOperator(task_id="work", bash_command="true")

attached = DAG("attached", params={"region": "eu"})
attached.add_task(step())

with DAG("member"), MySqlLockTaskGroup("group", lock_name="member.outer"):
    step(lock_name="member")

with DAG("late_group"):
    step("first")
    with MySqlLockTaskGroup("group", lock_name="late_group", lock_timeout=1) as late:
        PythonOperator(task_id="work", python_callable=work)
    BashOperator(task_id="before", bash_command="until ls $SCRATCH_DIR/late_group.began.*; do sleep 0.1; done") >> late
