"""The task through the decorator."""

import probe
from airflow.sdk import DAG, task

with DAG("with_decorator"):
    task.mysql_lock(lock_name="bench.decorator", **probe.LOCK, **probe.TASK)(probe.work)()

probe.note("file_ended")
