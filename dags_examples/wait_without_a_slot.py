"""Wait up to an hour for a lock in the triggerer, leaving the worker slot to other tasks."""

from datetime import timedelta

from airflow.sdk import DAG, task

with DAG("wait_without_a_slot", doc_md=__doc__):

    @task.mysql_lock(lock_name="reports.monthly", lock_timeout=timedelta(hours=1), deferrable=True)
    def report():
        return "reported"

    report()
