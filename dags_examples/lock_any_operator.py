"""Lock a Bash task, a SQL task and a branch. The SQL runs on the session that holds the lock."""

from airflow.providers.common.sql.operators.sql import SQLExecuteQueryOperator
from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG, task

from airflow_provider_mysqllock.operators import locked

with DAG("lock_any_operator", doc_md=__doc__):

    @locked(lock_name="exports", lock_timeout=600)
    @task.branch
    def choose():
        return "export"

    export = locked(BashOperator(task_id="export", bash_command="echo exported"), lock_name="exports", lock_timeout=600)
    count = SQLExecuteQueryOperator(task_id="count", conn_id="mysql_default", sql="SELECT 42")

    choose() >> export >> locked(count, lock_name="exports", lock_timeout=600)
