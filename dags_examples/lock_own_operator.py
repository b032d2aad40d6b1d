"""An operator class of your own that always runs under a lock."""

from airflow.sdk import DAG, BaseOperator

from airflow_provider_mysqllock.operators import MySqlLockMixin


class RebuildIndexOperator(MySqlLockMixin, BaseOperator):
    def __init__(self, *, index, **kwargs):
        super().__init__(lock_name=f"search.{index}", **kwargs)
        self.index = index

    def execute(self, context):
        return f"rebuilt {self.index}"


with DAG("lock_own_operator", doc_md=__doc__):
    RebuildIndexOperator(task_id="rebuild", index="products", lock_timeout=60)
