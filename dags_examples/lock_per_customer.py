"""One lock for each customer: the two tasks for acme take turns, and globex does not wait for them."""

import time

from airflow.sdk import DAG, task

from airflow_provider_mysqllock.operators import locked

with DAG("lock_per_customer", doc_md=__doc__):

    @locked(lock_name="invoices.{{ task.op_kwargs.customer }}")
    @task
    def invoice(customer):
        time.sleep(8)  # The work that must not overlap.
        return f"invoiced {customer}"

    invoice.expand(customer=["acme", "acme", "globex"])
