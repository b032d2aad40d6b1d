"""The same tasks with and without a locked group. Work notes its span in the file that the run's conf names."""

import os
import time
from pathlib import Path

from airflow.sdk import DAG, task

from airflow_provider_mysqllock.groups import MySqlLockTaskGroup

scratch = Path(os.environ["SCRATCH_DIR"])


@task
def work(dag_run=None):
    began, conf = time.monotonic(), dag_run.conf
    while not (scratch / conf["signal"]).exists():
        time.sleep(0.02)
    time.sleep(conf["seconds"])
    with (scratch / conf["spans"]).open("a") as spans:
        spans.write(f"{began} {time.monotonic()}\n")


@task
def empty():
    pass


def group():
    return MySqlLockTaskGroup("g", lock_name="bench.group", mysql_conn_id="bench", lock_timeout=None)


with DAG("in_pool"):
    work.override(pool="one_slot")()

with DAG("in_group"), group():
    work()

with DAG("two_plain"):
    empty() >> empty()

with DAG("two_in_group"), group():
    empty() >> empty()

with DAG("three_locked", default_args={"mysql_conn_id": "bench"}):
    step = task.mysql_lock(empty.function, lock_name="bench.steps")
    step() >> step() >> step()
