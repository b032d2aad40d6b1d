"""Holders, waiters and skippers for the Locks page. A run's conf gives `lock` and `conn`."""

import os
import time
from pathlib import Path

from airflow.sdk import DAG, task

from airflow_provider_mysqllock.groups import MySqlLockTaskGroup

LOCK = {"lock_name": "{{ dag_run.conf.lock }}", "mysql_conn_id": "{{ dag_run.conf.conn }}", "lease": 60}


def work(item=None, run_id=None):
    print("At work.")
    while not Path(os.environ["SCRATCH_DIR"], f"{run_id}.done").exists():
        time.sleep(0.2)


for dag_id, options in {
    "observed_holder": {"on_busy": "skip"},
    "secret_holder": {"on_busy": "skip"},
    "observed_patient": {},  # Its conf is work of its own.
    "observed_waiter": {"lock_timeout": None},
    "observed_deferred": {"lock_timeout": None, "deferrable": True},
}.items():
    with DAG(dag_id):
        task.mysql_lock(work, **LOCK, **options)()

with DAG("observed_skipper"):
    for task_id in ("work", "sibling"):
        task.mysql_lock(work, task_id=task_id, **LOCK, on_busy="skip")()

with DAG("observed_group"), MySqlLockTaskGroup("group", **LOCK):
    task.mysql_lock(work, **LOCK).expand(item=[0])

with DAG("observed_skipped_group"), MySqlLockTaskGroup("group", **LOCK, on_busy="skip"):
    task(work)()

with DAG("observed_quick"):
    task.mysql_lock(lambda: None, task_id="work", **LOCK)()
