"""Locked tasks that leave timestamps. Each run's conf says which lock, on which server, and where to write."""

import asyncio
import os
import subprocess
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from airflow.sdk import DAG, Variable, task

from airflow_provider_mysqllock.operators import MySqlLockOperator

LOCK = {"lock_name": "{{ dag_run.conf.lock }}", "mysql_conn_id": "{{ dag_run.conf.conn }}"}
WIDE = {"max_active_runs": 64, "max_active_tasks": 64}
TICK = 'for n in $(seq 6000); do date +%s.%N >> "$0"; sleep 0.02; done'


def work(dag_run, ti, task_reschedule_count=None):
    """Leave timestamps for `seconds`, or until the test says to finish."""
    conf = dag_run.conf
    folder = Path(os.environ["SCRATCH_DIR"], conf["lock"])
    ticks = folder / f"{conf['who']}.{ti.map_index}.{ti.try_number}.ticks"

    def tick(seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not (folder / f"{conf['who']}.finish").exists():
            with ticks.open("a") as file:
                file.write(f"{time.time()}\n")
            time.sleep(0.02)

    if conf.get("orphan"):
        subprocess.run(["/bin/sh", "-c", f"({TICK}) >/dev/null 2>&1 &", ticks], start_new_session=True, env={})
    if conf.get("deaf"):
        try:
            (folder / "deaf").touch()
            tick(120)
        except BaseException:
            tick(120)
    try:
        tick(conf.get("seconds", 120))
    except BaseException:
        tick(0.5)  # Clean-up is work too.
        raise
    if conf.get("fail_first") and ti.try_number == 1 and not task_reschedule_count:
        raise ValueError("The first try fails.")
    return "worked"


class Remote(MySqlLockOperator):
    def on_kill(self):
        self.log.info("on_kill was called")


with DAG("lock_skips", **WIDE):
    task.mysql_lock(work, **LOCK, on_busy="skip", lease=10)() >> task(lambda: None, task_id="after")()

with DAG("lock_waits", **WIDE):
    Remote(task_id="work", python_callable=work, lock_timeout=None, lease=10, **LOCK)

with DAG("lock_waits_too", **WIDE, default_args={"lock_timeout": timedelta(minutes=5), **LOCK}):
    task.mysql_lock(work)()

with DAG("lock_fails", **WIDE):
    task.mysql_lock(work, on_busy=" Fail ", lease=5, retries=1, retry_delay=0, **LOCK)()

with DAG("lock_retries", **WIDE):
    task.mysql_lock(work, on_busy="skip", retries=1, retry_delay=5, **LOCK)()

with suppress(ImportError):  # Airflow 3.2 has no retry policies.
    from airflow.sdk import ExceptionRetryPolicy, RetryAction, RetryRule

    with DAG("lock_reschedules", **WIDE):
        policy = ExceptionRetryPolicy([RetryRule(ValueError, RetryAction.RESCHEDULE, max_reschedules=1)])
        task.mysql_lock(work, on_busy="skip", retry_policy=policy, retry_delay=10, **LOCK)()

with DAG("lock_times_out", **WIDE):
    Remote(task_id="work", python_callable=work, lock_timeout=None, execution_timeout=timedelta(seconds=15), **LOCK)

with DAG("lock_siblings", **WIDE):

    @task.mysql_lock(task_id="work", on_busy="skip", **LOCK)
    def sibling(n, dag_run=None, ti=None):
        return work(dag_run, ti)

    sibling.expand(n=[0, 1, 2])

with DAG("lock_features", **WIDE, default_args={"mysql_conn_id": "{{ dag_run.conf.conn }}"}):

    @task
    def choose(dag_run=None):
        return [dag_run.conf["lock"], 7]

    @task.mysql_lock(lock_name="replaced")
    async def describe(prefix, ti=None) -> dict:
        from airflow_provider_mysqllock.hooks import get_current_lock

        # After one awaited call, Airflow fails a plain one that finds another thread talking to it.
        await (Variable.aget("none", None) if hasattr(Variable, "aget") else asyncio.sleep(0))
        end = time.monotonic() + 1
        while time.monotonic() < end:
            ti.xcom_pull("choose")
        lock = get_current_lock()
        (ours,) = lock.hook.get_first("SELECT IS_USED_LOCK('7') = CONNECTION_ID()")
        return {"label": prefix + ti.task_id, "names": lock.names, "ours": ours, "force": lock.hook.force_stop}

    @task.mysql_lock(lock_name="{{ dag_run.conf.lock }}.{{ task.op_kwargs.customer }}")
    def per_customer(customer):
        from airflow_provider_mysqllock.hooks import get_current_lock

        return get_current_lock().names[0]

    @task.mysql_lock(lock_name="{{ dag_run.conf.lock }}.busy")
    def finds_another_busy():
        from airflow_provider_mysqllock.hooks import MySqlLockHook, get_current_lock

        lock = get_current_lock()
        with MySqlLockHook(lock.hook.mysql_conn_id) as second, second.lock(lock.names):
            pass

    describe.override(lock_name=choose())("task ")
    per_customer.expand(customer=["a", "b"])
    finds_another_busy()
