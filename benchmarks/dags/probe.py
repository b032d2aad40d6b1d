"""What the benchmark's Airflow tasks do, and the times that they note. Each DAG file imports this first.

A run's conf has `label`, the name of its notes, and `mode`: "cold", "warm", "hand-off" or "hold".
"""

import json
import os
import sys
import time
from pathlib import Path

CONN_ID = "stored"

notes = {"file_began": time.monotonic(), "preloaded": "airflow_provider_mysqllock.hooks" in sys.modules}
modules = set()
scratch = Path(os.environ["SCRATCH_DIR"])


def note(event):
    notes[event] = time.monotonic()


def before(context):
    if context["dag_run"].conf["mode"] == "warm":
        from airflow.sdk import Connection

        import airflow_provider_mysqllock._tasks.locking  # noqa: F401

        os.environ[f"AIRFLOW_CONN_{CONN_ID.upper()}"] = Connection.get(CONN_ID).as_json()
    modules.update(sys.modules)
    note("execute_began")


def after(context, result):
    note("execute_ended")
    notes["imported"] = sorted(sys.modules.keys() - modules)


def write_notes(context):
    note("task_ended")
    path = scratch / f"{context['dag_run'].conf['label']}.part"
    path.write_text(json.dumps(notes))
    path.rename(path.with_suffix(".json"))


TASK = {"task_id": "work", "pre_execute": before, "post_execute": after, "on_success_callback": write_notes}
LOCK = {"mysql_conn_id": CONN_ID, "lock_timeout": 600}


def work(dag_run=None):
    note("work_began")
    conf = dag_run.conf
    if "gate" in conf:
        (scratch / f"{conf['label']}.began").touch()
        while not (scratch / conf["gate"]).exists():
            time.sleep(0.02)
        (hold if conf["mode"] == "hold" else time.sleep)(conf["seconds"])
    note("work_ended")


def hold(seconds):
    import psutil

    processes = [psutil.Process()]
    if hooks := sys.modules.get("airflow_provider_mysqllock.hooks"):
        processes.append(psutil.Process(hooks.get_current_lock().hook._session().sentinel.pid))

    def cpu():
        return time.process_time() + sum(sum(other.cpu_times()[:2]) for other in processes[1:])

    notes["memory"] = [process.memory_full_info().pss for process in processes]
    used = cpu()
    time.sleep(seconds)
    notes["cpu"] = (cpu() - used) / seconds
