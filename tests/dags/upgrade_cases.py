"""Tasks for tests/test_upgrade.py. They use only what both the released code and today's have."""

from airflow.sdk import DAG, task

from airflow_provider_mysqllock import hooks
from airflow_provider_mysqllock.groups import MySqlLockTaskGroup
from airflow_provider_mysqllock.operators import locked


def report():
    """Which code runs the task, and under which names."""
    return [hooks.__file__, *hooks.get_current_lock().names]


NAME = "{{ params.lock }}"

with DAG("upgrade_waiters", params={"lock": ""}, default_args={"deferrable": True}):
    task.mysql_lock(report, task_id="decorator", lock_name=NAME, lock_timeout=3600)()
    locked(task(report, task_id="locked"), lock_name=[NAME, NAME + ".second"], lock_timeout=None)()

with DAG("upgrade_group"), MySqlLockTaskGroup("group", lock_name="upgrade.group"):
    task.mysql_lock(report, task_id="member", lock_name="upgrade.group")()
