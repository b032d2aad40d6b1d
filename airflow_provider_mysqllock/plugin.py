"""The Airflow plugin that serves the Locks page."""

from airflow.plugins_manager import AirflowPlugin


class MySqlLockPlugin(AirflowPlugin):
    name = "mysqllock"
