"""Times a lock and its release for each order on standard input. It is run by path, with any release."""

import os
import sys
import time

from airflow_provider_mysqllock.hooks import MySqlLockHook

with MySqlLockHook("bench", force_stop=True) as open_hook:
    for kind, timeout in map(str.split, sys.stdin):
        count, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < 0.025:
            hook = open_hook if kind == "open" else MySqlLockHook("bench", force_stop=True)
            with hook.lock(f"warm.{os.getpid()}", float(timeout)):
                count += 1
            if hook is not open_hook:
                hook.close()
        print(elapsed / count, file=sys.stderr, flush=True)
