"""Reports run together, but never during the reload. Trigger `order_reports` and `reload_orders` in either order."""

import time

from airflow.sdk import DAG, task

with DAG("order_reports", doc_md=__doc__):

    @task.mysql_lock(lock_name="warehouse.orders", max_holders=None, on_busy="wait")
    def report(region):
        time.sleep(8)  # Reads the orders.

    report.expand(region=["emea", "apac"])

with DAG("reload_orders", doc_md=__doc__):

    @task.mysql_lock(lock_name="warehouse.orders", on_busy="wait")
    def reload():
        time.sleep(8)  # Replaces the orders.

    reload()
