"""One locked task of each kind. Each notes the time, again and again, for as long as it works."""

import os
import sys

from airflow.providers.common.sql.operators.sql import SQLExecuteQueryOperator
from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.operators.python import BranchPythonOperator
from airflow.providers.standard.sensors.python import PythonSensor
from airflow.sdk import DAG, task

from airflow_provider_mysqllock.operators import MySqlLockMixin, locked

ME = "{{ params.lock }}.{{ task.task_id }}{{ ti.map_index if ti.map_index >= 0 else '' }}"
TICKS = f"{os.environ['SCRATCH_DIR']}/{ME}"
WORK = [TICKS, "{{ params.ticks }}"]
SCRIPT = f"for n in $(seq {{{{ params.ticks }}}}); do date +%s.%N >> {TICKS}; sleep 0.1; done; echo done"
OPTIONS = {"lock_name": "{% if params.apart %}" + ME + "{% else %}{{ params.lock }}{% endif %}", "lock_timeout": None}


def tick(path, ticks):
    import time

    for _ in range(int(ticks)):
        with open(path, "a") as file:
            print(time.time(), file=file)
        time.sleep(0.1)
    return "done"


class LockedBash(MySqlLockMixin, BashOperator):
    def execute(self, context):
        return super().execute(context)


with DAG("locked_kinds", params={"lock": "", "ticks": 3, "apart": False}, default_args={"lease": 60}):
    locked(BashOperator(task_id="bash", bash_command=SCRIPT), **OPTIONS)
    locked(BashOperator.partial(task_id="mapped", bash_command=SCRIPT).expand(env=[{}]), **OPTIONS)
    LockedBash(task_id="mixin", bash_command=SCRIPT, **OPTIONS)
    locked(PythonSensor(task_id="sensor", python_callable=tick, op_args=WORK, silent_fail=True), **OPTIONS)
    locked(task.external_python(python=sys.executable, task_id="external", expect_airflow=False)(tick), **OPTIONS)(
        *WORK
    )

    NOTE = "INSERT INTO ticks VALUES ('{{ params.lock }}', UNIX_TIMESTAMP(SYSDATE(6)))"
    statements = [NOTE, "DO SLEEP({{ params.ticks / 10 }}) /* {{ params.lock }} */", NOTE]
    locked(SQLExecuteQueryOperator(task_id="sql", conn_id="mysql_default", sql=statements), **OPTIONS)

    branch = BranchPythonOperator(task_id="branch", python_callable=lambda *args: tick(*args) and "taken", op_args=WORK)
    locked(branch, **OPTIONS) >> [EmptyOperator(task_id="taken"), EmptyOperator(task_id="passed_over")]

    @locked(**OPTIONS)
    @task.virtualenv(system_site_packages=False, expect_airflow=False)
    def virtualenv(path, ticks):
        import time

        for _ in range(int(ticks)):
            with open(path, "a") as file:
                print(time.time(), file=file)
            time.sleep(0.1)
        return "done"

    virtualenv(*WORK)
