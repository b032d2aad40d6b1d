"""Steps for DAGs with groups. A run's conf names the lock, and lists the steps that `block`, `fail` or `skip`."""

import json
import os
import time
from datetime import timedelta
from pathlib import Path

from airflow.sdk import get_current_context, task
from airflow.sdk.exceptions import AirflowSkipException

from airflow_provider_mysqllock.groups import MySqlLockTaskGroup
from airflow_provider_mysqllock.hooks import MySqlLockHook

LOCK = {"lock_name": "{{ dag_run.conf.lock }}", "mysql_conn_id": "{{ dag_run.conf.get('conn', 'mysql') }}", "lease": 60}
SCRATCH = Path(os.environ["SCRATCH_DIR"])
RETRY = {"retries": 1, "retry_delay": timedelta(seconds=1)}


def conf():
    context = get_current_context()
    return {**context["params"], **context["dag_run"].conf}


def record(event):
    """Add a line to the lock's diary, with the session that the server says has the lock."""
    ti = get_current_context()["ti"]
    with MySqlLockHook(conf().get("conn", "mysql")) as hook:
        (holder,) = hook.get_first("SELECT IS_USED_LOCK(%s)", [conf()["lock"]])
    line = {"run": ti.run_id, "step": ti.task_id.split(".")[-1], "event": event, "holder": holder, "at": time.time()}
    with (SCRATCH / conf()["lock"]).open("a") as diary:
        diary.write(json.dumps({**line, "pid": os.getpid()}) + "\n")


def go_file(name):
    return SCRATCH / f"{conf()['lock']}.{name}"


def work(item=None):
    ti = get_current_context()["ti"]
    name = ti.task_id.split(".")[-1]
    record("start")
    try:
        while name in conf().get("block", ()) and not go_file(name).exists():
            time.sleep(0.05)
    except BaseException:
        record("interrupted")
        time.sleep(2)  # Slow to stop, so that a lock which is freed too soon shows.
        raise
    finally:
        record("end")
    if name in conf().get("fail", ()) and ti.try_number == 1:
        raise RuntimeError("as asked")
    if name in conf().get("skip", ()):
        raise AirflowSkipException("as asked")


def step(name, **kwargs):
    return task(work, task_id=name, **kwargs)()


def group(group_id="g", **options):
    return MySqlLockTaskGroup(group_id, **{**LOCK, **options})
