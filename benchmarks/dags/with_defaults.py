"""The task with no option but its lock's name and connection. Its run has a conf, so it waits."""

import probe
from airflow.sdk import DAG, task

with DAG("with_defaults"):
    task.mysql_lock(lock_name="{{ dag_run.conf.lock }}", mysql_conn_id=probe.CONN_ID, **probe.TASK)(probe.work)()
