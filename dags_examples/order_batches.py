"""Give each run one batch number, such as BATCH-202604-0001. A retried or cleared task gets the same one again."""

from airflow.sdk import dag, task

from airflow_provider_mysqllock.hooks import MySqlLockHook
from airflow_provider_mysqllock.serials import SerialNumbers

TABLE = """CREATE TABLE IF NOT EXISTS order_batches (
    id BIGINT AUTO_INCREMENT PRIMARY KEY,
    batch_no VARCHAR(32) NOT NULL UNIQUE,
    customer VARCHAR(64) NOT NULL,
    ref VARCHAR(250) NOT NULL,
    INDEX (ref)
)"""

batches = SerialNumbers(table="order_batches", column="batch_no", pattern="BATCH-{date:%Y%m}-{n:04d}")


@dag(params={"customer": "acme"}, doc_md=__doc__)
def order_batches():
    @task(retries=2)
    def open_batch(params, dag_run):
        with MySqlLockHook("mysql_default") as hook:
            # On MySQL, sessions that create one table at the same time can deadlock.
            with hook.lock("order_batches.create", timeout=60):
                hook.run(TABLE)
            row = {"customer": params["customer"], "ref": dag_run.run_id}
            return batches.insert(hook, row, date=dag_run.logical_date or dag_run.run_after, once_per=["ref"])

    open_batch()


order_batches()
