"""Two tasks share a lock. The later one waits in the triggerer, leaving its worker slot to other tasks."""

import time
from datetime import timedelta

from airflow.sdk import DAG, task

with DAG("wait_without_a_slot", doc_md=__doc__):

    @task.mysql_lock(lock_name="reports.monthly", lock_timeout=timedelta(hours=1), deferrable=True)
    def report():
        time.sleep(8)  # The work that must not overlap.

    report()
    report.override(task_id="another_report")()
