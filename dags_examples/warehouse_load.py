"""Reload a table in three steps that no other run, task or program with the same lock can get between.

Trigger it twice in a row: the second run waits for the first.
"""

import time

from airflow.sdk import dag, task

from airflow_provider_mysqllock.groups import MySqlLockTaskGroup


@dag(params={"seconds": 5}, doc_md=__doc__)
def warehouse_load():
    @task
    def truncate():
        print("Emptied the staging table.")

    @task
    def load(region, params):
        time.sleep(params["seconds"])
        print(f"Loaded {region}.")

    @task
    def publish():
        print("Swapped the staging table in.")

    @task
    def announce():
        print("The orders are fresh.")

    with MySqlLockTaskGroup("orders", lock_name="warehouse.orders", lock_timeout=600) as orders:
        truncate() >> load.expand(region=["emea", "apac"]) >> publish()

    orders >> announce()


warehouse_load()
