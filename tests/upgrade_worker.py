"""A worker for tests/test_upgrade.py. It uses only the public API, so it runs on the released code and on today's.

It reads one job from each line of its input, and does it in a process of its own.
"""

import json
import os
import sys
import time
from pathlib import Path

from airflow.sdk import Connection

from airflow_provider_mysqllock import hooks


def tick(folder, goes_on):
    while goes_on():
        with (folder / "ticks").open("a") as file:
            print(time.time(), file=file)
        time.sleep(0.01)


def say(folder, key, value):
    (folder / "draft").write_text(str(value))
    (folder / "draft").rename(folder / key)


def hold(folder, connection, name, options):
    connection = Connection.from_json(connection, "direct")
    with hooks.MySqlLockHook("direct", connection=connection, lease=100, force_stop=True) as hook:
        say(folder, "code", hooks.__file__)
        with hook.lock(name, **options):
            say(folder, "session", hook.get_first("SELECT CONNECTION_ID()")[0])
            deadline = time.monotonic() + 120
            try:
                tick(folder, lambda: time.monotonic() < deadline and not (folder / "finish").exists())
            finally:  # A next holder who did not wait for this clean-up would overlap with it.
                deadline = time.monotonic() + 0.3
                tick(folder, lambda: time.monotonic() < deadline)


def do(folder, *job):
    try:
        hold(folder, *job)
    except Exception as error:
        say(folder, "outcome", type(error).__name__)
    else:
        say(folder, "outcome", "success")


if __name__ == "__main__":
    Connection.from_json("{}", "warm-up")  # Its imports are then done once, and not in every job.
    for line in sys.stdin:
        if not os.fork():
            folder, *job = json.loads(line)
            try:
                do(Path(folder), *job)
            finally:
                os._exit(0)
