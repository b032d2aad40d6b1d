"""Backfill billing: wait up to ten minutes for the lock that `billing_refresh` takes, then fail."""

import time

import pendulum
from airflow.sdk import DAG

from airflow_provider_mysqllock.operators import MySqlLockOperator


def backfill(params):
    time.sleep(params["seconds"])  # The work that must not overlap.


with DAG("billing_backfill", params={"seconds": 1}, doc_md=__doc__):
    MySqlLockOperator(
        task_id="backfill",
        python_callable=backfill,
        lock_name="billing.task.refresh",
        lock_timeout=pendulum.duration(minutes=10),
        on_busy="fail",
    )
