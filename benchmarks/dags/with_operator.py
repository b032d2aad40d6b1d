"""The task through the operator."""

import probe
from airflow.sdk import DAG

from airflow_provider_mysqllock.operators import MySqlLockOperator

with DAG("with_operator"):
    MySqlLockOperator(python_callable=probe.work, lock_name="bench.operator", **probe.LOCK, **probe.TASK)

probe.note("file_ended")
