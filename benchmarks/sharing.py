"""The hand-off of a seat beside that of a lock, and what seats and the line cost an exclusive lock."""

import os
import random
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection

from benchmarks._libraries import Address
from benchmarks._measure import against, both_servers, medians, ms, print_table, scale
from benchmarks._workers import Worker, worker
from devstack import ROOT, released
from devstack.servers import Server

ROUNDS = scale(41, 3)
KINDS = {"lock": (1, 1), "seat": (3, 3), "writer to reader": (1, None), "reader to writer": (None, 1)}
"""The `max_holders` of the holder and of the waiter."""


def wait(pipe: Connection, address: Address) -> None:
    with address.hook() as hook:
        while True:
            name, max_holders = pipe.recv()
            with hook.lock(name, None, max_holders=max_holders):
                held_at = time.monotonic()
            pipe.send(held_at)


def hand_offs(address: Address) -> dict[str, float]:
    rng = random.Random(0)

    def hand_off(waiter: Worker, kind: str) -> float:
        ours, theirs = KINDS[kind]
        with hook.lock(kind, None, max_holders=ours):
            waiter.pipe.send((kind, theirs))
            time.sleep(rng.uniform(0.03, 0.06))
            released_at = time.monotonic()
        return waiter.receive() - released_at

    with worker(wait, address) as waiter, address.hook() as hook, address.hook() as one, address.hook() as two:
        assert all(other.acquire("seat", max_holders=3) for other in (one, two))
        return medians({kind: partial(hand_off, waiter, kind) for kind in KINDS}, ROUNDS)


def warm(server: Server) -> dict[tuple[str, int], float]:
    def measure(child: subprocess.Popen[str], timeout: int) -> float:
        print(timeout, file=child.stdin, flush=True)
        return float(child.stderr.readline())

    command = [sys.executable, ROOT / "benchmarks" / "_warm_child.py"]
    env = os.environ | {"AIRFLOW_CONN_BENCH": server.connection_json(ssl_mode="DISABLED")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        children = {
            release: stack.enter_context(subprocess.Popen(command, env=env | {"PYTHONPATH": str(tree)}, **pipes))
            for release, tree in (("0.1.0", released.tree()), ("now", ROOT))
        }
        sides = {
            (release, timeout): partial(measure, children[release], timeout)
            for release in children
            for timeout in (0, 60)
        }
        return medians(sides, ROUNDS)


def main() -> None:
    seats, costs = [], []
    for label, server in both_servers():
        times = hand_offs(Address.of(server))
        ratio = times["seat"] / times["lock"]
        seats.append([label, *map(ms, times.values()), f"{ratio:.1f}x", against("at most 2x", ratio <= 2)])
        cost = warm(server)
        for timeout in (0, 60):
            before, now = cost["0.1.0", timeout], cost["now", timeout]
            costs.append([label, timeout, ms(before), ms(now), f"{now / before:.2f}x"])
    print_table(
        f"Milliseconds from the end of a holder's work to the start of the waiter's, without TLS, median of {ROUNDS}.",
        ["Server", *map(str.capitalize, KINDS), "Seat / lock", "Target"],
        seats,
    )
    print_table(
        f"Milliseconds to take and release a free exclusive lock on an open hook, median of {ROUNDS} rounds.",
        ["Server", "Timeout", "Release 0.1.0", "Now", "Ratio"],
        costs,
    )


if __name__ == "__main__":
    main()
