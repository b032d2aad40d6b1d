"""The time from sending KILL for the holder's session to the interrupt of its work."""

import statistics
import time
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from airflow_provider_mysqllock.errors import LockLostError
from benchmarks._libraries import Address
from benchmarks._measure import against, both_servers, ms, print_table, sample, scale
from benchmarks._workers import Worker, worker

ROUNDS = scale(15, 2)
TARGET = 0.010
LONG = 20
SETTLE = 0.06
"""Long enough for the work to be under way, and the sentinel to have started."""


def compute(hook: Any) -> None:
    end = time.monotonic() + LONG
    while time.monotonic() < end:
        pass


WORK = {
    "Sleeps": lambda hook: time.sleep(LONG),
    "Computes in Python": compute,
    "Runs SQL on the lock's session": lambda hook: hook.run(f"DO SLEEP({LONG})"),
}


def hold(pipe: Connection, address: Address) -> None:
    while kind := pipe.recv():
        try:
            with address.hook() as hook, hook.lock("loss", timeout=LONG):
                session = hook.get_first("SELECT CONNECTION_ID()")[0]
                try:
                    pipe.send(session)
                    WORK[kind](hook)
                finally:
                    stopped = time.monotonic()
        except LockLostError:
            pipe.send(stopped)
        else:
            raise AssertionError("The loss went unnoticed.")


def kill(holder: Worker, admin: Any, kind: str) -> float:
    holder.pipe.send(kind)
    session = holder.receive()
    time.sleep(SETTLE)
    sent = time.monotonic()
    admin.query(f"KILL {session}")
    return holder.receive() - sent


def main() -> None:
    rows = []
    for label, server in both_servers():
        with worker(hold, Address.of(server, tls=True)) as holder, server.connect() as admin:
            samples = sample({kind: partial(kill, holder, admin, kind) for kind in WORK}, ROUNDS)
        for kind, times in samples.items():
            median = statistics.median(times)
            rows.append([label, kind, ms(median), ms(max(times)), against("median under 10 ms", median < TARGET)])
    print_table(
        f"Milliseconds from sending `KILL` to the work's interrupt, with TLS, {ROUNDS} kills each.",
        ["Server", "The work", "Median", "Slowest", "Target"],
        rows,
    )


if __name__ == "__main__":
    main()
