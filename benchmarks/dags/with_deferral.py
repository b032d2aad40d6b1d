"""The task waits in the triggerer, and keeps no slot meanwhile."""

import probe
from airflow.sdk import DAG, task

with DAG("with_deferral"):
    task.mysql_lock(lock_name="bench.deferral", deferrable=True, **probe.LOCK, **probe.TASK)(probe.work)()
