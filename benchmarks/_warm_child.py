"""Times a warm lock and release for each timeout on standard input. It is run by path, with any release."""

import os
import sys
import time

from airflow_provider_mysqllock.hooks import MySqlLockHook

with MySqlLockHook("bench", force_stop=True) as hook:
    for line in sys.stdin:
        count, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < 0.025:
            with hook.lock(f"warm.{os.getpid()}", float(line)):
                count += 1
        print(elapsed / count, file=sys.stderr, flush=True)
