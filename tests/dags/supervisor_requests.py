"""Tasks that lose their lock in the middle of a request to their supervisor, and then clean up."""

import asyncio
import json
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from airflow.sdk import DAG, Variable, get_current_context, task
from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import GetVariable

from airflow_provider_mysqllock.hooks import MySqlLockHook, get_current_lock


def note(key, value, context=None):
    ti = (context or get_current_context())["ti"]
    with Path(os.environ["SCRATCH_DIR"], f"{ti.run_id}.{ti.task_id}").open("a") as file:
        print(json.dumps([key, value]), file=file)


def lose_lock_during_next_request():
    """Freeze the supervisor, so that it answers only after the lock's session has been killed."""
    (session,) = get_current_lock().hook.get_first("SELECT CONNECTION_ID()")
    killer = MySqlLockHook()
    killer.get_first("SELECT 1")
    time.sleep(0.5)  # The task's report to the Locks page is a request too.

    def kill_and_thaw():
        try:
            time.sleep(0.5)
            with killer:
                killer.run(f"KILL {session}")
            time.sleep(0.5)
        finally:
            os.kill(os.getppid(), signal.SIGCONT)

    os.kill(os.getppid(), signal.SIGSTOP)
    threading.Thread(target=kill_and_thaw).start()


async def ask(key):
    return (await task_runner.SUPERVISOR_COMMS.asend(GetVariable(key=key))).value  # Airflow 3.2 has no Variable.aget.


def on_failure(context):
    note("callback", [type(context["exception"]).__name__, Variable.get("requests.b")], context)


LOCK = {"lock_name": "{{ params.lock }}.{{ task.task_id }}", "lease": 100}

with DAG("supervisor_requests", params={"lock": ""}, default_args={"on_failure_callback": on_failure}):

    @task.mysql_lock(**LOCK)
    def plain():
        try:
            lose_lock_during_next_request()
            Variable.get("requests.a")
            time.sleep(60)
        finally:
            note("clean-up", Variable.get("requests.b"))

    @task.mysql_lock(**LOCK)
    def one_after_another():
        try:
            lose_lock_during_next_request()
            while True:
                task_runner.SUPERVISOR_COMMS.send(GetVariable(key="requests.a"))
        finally:
            note("clean-up", Variable.get("requests.b"))

    @task.mysql_lock(**LOCK)
    async def awaited():
        try:
            lose_lock_during_next_request()
            # One request waits for its answer, and the other for its turn on the socket.
            first = asyncio.create_task(asyncio.to_thread(Variable.get, "requests.a"))
            await asyncio.sleep(0.2)
            await asyncio.gather(first, ask("requests.a"))
            await asyncio.sleep(60)
        finally:
            note("clean-up", await ask("requests.b"))

    @task
    def in_a_thread(params):
        def work():
            with MySqlLockHook(lease=100) as hook, hook.lock(f"{params['lock']}.thread"):
                try:
                    lose_lock_during_next_request()
                    while True:
                        Variable.get("requests.a")
                finally:
                    note("clean-up", Variable.get("requests.b"))

        with ThreadPoolExecutor(1) as pool:
            pool.submit(work).result()

    plain()
    one_after_another()
    awaited()
    in_a_thread()
