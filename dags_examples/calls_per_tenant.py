"""At most three calls for each tenant at a time: acme's fourth call waits, and globex's does not."""

import time

from airflow.sdk import DAG, task

with DAG("calls_per_tenant", params={"tenants": ["acme"] * 4 + ["globex"], "seconds": 8}, doc_md=__doc__):

    @task
    def tenants(params):
        return params["tenants"]

    @task.mysql_lock(lock_name="vendor.{{ task.op_kwargs.tenant }}", max_holders=3)
    def call(tenant, params):
        time.sleep(params["seconds"])  # The call to the vendor's API.

    call.expand(tenant=tenants())
