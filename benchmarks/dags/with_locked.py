"""The task through `locked`."""

import probe
from airflow.sdk import DAG, task

from airflow_provider_mysqllock.operators import locked

with DAG("with_locked"):
    locked(lock_name="bench.locked", **probe.LOCK)(task(**probe.TASK)(probe.work))()

probe.note("file_ended")
