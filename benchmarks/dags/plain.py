"""The task without a lock."""

import probe
from airflow.sdk import DAG, task

with DAG("plain"):
    task(**probe.TASK)(probe.work)()

probe.note("file_ended")
