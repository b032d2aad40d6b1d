"""Locked tasks that map, leave `execute`, run SQL or wait in the triggerer."""

import asyncio
import os
import time
from datetime import timedelta
from pathlib import Path

from airflow.providers.common.sql.operators.sql import SQLExecuteQueryOperator, SQLInsertRowsOperator
from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.sensors.bash import BashSensor
from airflow.providers.standard.sensors.filesystem import FileSensor
from airflow.sdk import DAG, BaseOperator, task
from airflow.triggers.base import BaseTrigger, StartTriggerArgs, TriggerEvent

from airflow_provider_mysqllock.hooks import get_current_lock
from airflow_provider_mysqllock.operators import MySqlLockMixin, MySqlLockOperator, locked

SCRATCH = Path(os.environ["SCRATCH_DIR"])
NAME = "{{ params.lock }}"


def note_start(context):
    with (SCRATCH / f"{context['params']['lock']}.starts").open("a") as file:
        print(context["ti"].task_id, file=file)


def span():
    began = time.time()
    time.sleep(0.2)
    return [began, time.time()]


def dag(dag_id, **default_args):
    default_args |= {"lease": 60, "on_execute_callback": note_start}
    return DAG(dag_id, params={"lock": ""}, default_args=default_args, max_active_runs=32)


for deferrable in (False, True):
    with dag(f"locked_customers_{deferrable}"):

        @locked(lock_name=NAME + ".{{ task.op_kwargs.customer }}", deferrable=deferrable)
        @task
        def bill(customer, params):
            began = time.time()
            while customer == "a" and not (SCRATCH / f"{params['lock']}.go").exists():
                time.sleep(0.1)
            return [began, time.time()]

        bill.expand(customer=["a", "a", "b"])


class Job(BaseTrigger):
    """Watches a remote job, which is done once a file exists."""

    def __init__(self, path):
        super().__init__()
        self.path = path

    def serialize(self):
        return f"{__name__}.Job", {"path": self.path}

    async def run(self):
        Path(f"{self.path}.watched").touch()
        while not Path(f"{self.path}.go").exists():
            await asyncio.sleep(0.05)
        yield TriggerEvent(get_current_lock().names)

    async def on_kill(self):
        await asyncio.sleep(0.3)  # Long enough for a next holder who did not wait to come first.
        with Path(f"{self.path}.cancelled").open("a") as file:
            print(time.time(), file=file)


class Launches(BaseOperator):
    def execute(self, context):
        self.defer(trigger=Job(f"{SCRATCH}/{context['run_id']}.{self.task_id}"), method_name="done")

    def done(self, context, event):
        return event

    def on_kill(self):
        self.log.info("Cancelled the job under %s.", get_current_lock().names)


class OnlyStartsInTriggerer(BaseOperator):
    template_fields = ("path",)
    start_from_trigger = True
    start_trigger_args = StartTriggerArgs(f"{__name__}.Job", "done", trigger_kwargs={"path": ""})
    path = f"{SCRATCH}/{NAME}.starter"
    done = Launches.done


class LockedSensor(MySqlLockMixin, BashSensor):
    pass


OWN_NAME = NAME + ".{{ task.task_id }}"
GO = f"{SCRATCH}/{OWN_NAME}.go"

with dag("locked_stayers", deferrable=True, lock_timeout=None, poke_interval=1):
    locked(FileSensor(task_id="file", filepath=GO, fs_conn_id="mysql_default"), lock_name=OWN_NAME)
    locked(Launches(task_id="job"), lock_name=OWN_NAME)
    locked(OnlyStartsInTriggerer(task_id="starter"), lock_name=OWN_NAME)
    LockedSensor(task_id="mixin", bash_command=f"test -e {GO}", mode="reschedule", lock_name=OWN_NAME)
    sensor = BashSensor.partial(task_id="mapped", bash_command=f"test -e {GO}").expand(mode=["reschedule"])
    locked(sensor, lock_name=OWN_NAME)

with dag("locked_jobs"):
    for task_id in ("lost", "marked"):
        locked(Launches(task_id=task_id), lock_name=OWN_NAME)

with dag("locked_input"):

    @task.mysql_lock(lock_name=NAME)
    def ask():
        from airflow.sdk.exceptions import TaskAwaitingInput

        raise TaskAwaitingInput(method_name="execute")

    ask()

with dag("locked_sql"):
    name = task(lambda params: params["lock"], task_id="name")()
    for task_id, conn_id in {"own": "mysql_default", "shouted": "MYSQL_DEFAULT", "other": "mysql"}.items():
        query = SQLExecuteQueryOperator(
            task_id=task_id,
            conn_id=conn_id,
            database="information_schema",
            hook_params={"init_command": "SET @greeting = 'hello'"},
            sql="SELECT CONCAT_WS('/', IS_USED_LOCK(%s) = CONNECTION_ID(), DATABASE(), @greeting)",
            parameters=[NAME],
        )
        locked(query, lock_name=name)

    upsert = SQLInsertRowsOperator(
        task_id="upsert",
        conn_id="mysql_default",
        table_name="balances",
        columns=["id", "amount"],
        rows=[(1, 20)],
        insert_args={"replace": True},
        hook_params={"replace_statement_format": "INSERT INTO {} {} VALUES ({}) ON DUPLICATE KEY UPDATE amount = 20"},
    )
    locked(upsert, lock_name=NAME + ".upsert")


class TakesKeywords(BaseOperator):
    def execute(self, **kwargs):
        return [kwargs["context"]["run_id"], *get_current_lock().names]


with dag("deferred_tested") as tested:
    locked(TakesKeywords(task_id="wait"), lock_name=NAME, lock_timeout=None, deferrable=True)

with dag("deferred_fronts", deferrable=True, lock_timeout=None):
    MySqlLockOperator(task_id="operator", python_callable=span, lock_name=NAME)
    task.mysql_lock(task_id="decorator", lock_name=NAME)(span)()
    locked(task(span, task_id="locked"), lock_name=NAME)()

with dag("deferred_outcomes", deferrable=True, on_busy="skip"):
    MySqlLockOperator(task_id="free", python_callable=span, lock_name=NAME + ".free", lock_timeout=None)
    MySqlLockOperator(task_id="no_wait", python_callable=span, lock_name=NAME)
    MySqlLockOperator(task_id="skips", python_callable=span, lock_name=NAME, lock_timeout=8)
    MySqlLockOperator(task_id="fails", python_callable=span, lock_name=NAME, lock_timeout=8, on_busy="fail")
    MySqlLockOperator(task_id="retried", python_callable=span, lock_name=NAME, on_busy="fail", retries=1, retry_delay=0)
    MySqlLockOperator(task_id="cleared", python_callable=span, lock_name=NAME)
    MySqlLockOperator(
        task_id="times_out",
        python_callable=span,
        lock_name=NAME,
        lock_timeout=None,
        execution_timeout=timedelta(seconds=10),
    )

with dag("deferred_sensor"):
    sensor = BashSensor(task_id="wait", bash_command="true", soft_fail=True)
    locked(sensor, lock_name=NAME, lock_timeout=None, deferrable=True)

with dag("deferred_waiter", deferrable=True):
    MySqlLockOperator(task_id="wait", python_callable=span, lock_name=NAME, lock_timeout=3600)

with dag("deferred_gated", on_busy="skip"):
    MySqlLockOperator(task_id="wait", python_callable=span, lock_name=NAME, lock_timeout=15, pool="gate")

with dag("deferred_crowd"):
    BashOperator.partial(task_id="wait", bash_command="true", pool="closed").expand(env=[{}] * 500)

with dag("unrelated"):
    BashOperator(task_id="work", bash_command="true")
