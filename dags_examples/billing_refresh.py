"""Refresh billing, unless something else is doing so: then skip.

Trigger it twice in a row, or beside `billing_backfill`, which takes the same lock.
"""

import time

from airflow.sdk import dag, task


@dag(params={"seconds": 15}, doc_md=__doc__)
def billing_refresh():
    @task.mysql_lock(lock_name="billing.task.refresh")
    def refresh(params):
        time.sleep(params["seconds"])  # The work that must not overlap.
        return "refreshed"

    @task
    def report(result):
        print(f"Billing was {result}.")

    report(refresh())


billing_refresh()
