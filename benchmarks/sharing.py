"""The hand-off of a seat beside that of a lock, and what seats and the line cost an exclusive lock."""

import os
import random
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection

from airflow_provider_mysqllock._core.lock.claims import other_work_sql
from airflow_provider_mysqllock._core.lock.line import places
from airflow_provider_mysqllock._core.lock.names import parse_name
from airflow_provider_mysqllock.hooks import internals
from benchmarks._libraries import Address
from benchmarks._measure import against, both_servers, medians, ms, print_table, scale
from benchmarks._workers import Worker, worker
from devstack import ROOT, released
from devstack.servers import Server

ROUNDS = scale(41, 3)
KINDS = {"lock": (1, 1), "seat": (3, 3), "writer to reader": (1, None), "reader to writer": (None, 1)}
"""The `max_holders` of the holder and of the waiter."""
CASES = (("open", 0), ("open", 60), ("new", 60))
"""The hook, which is new in a task, and the timeout."""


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


def against_the_release(server: Server) -> dict[tuple[str, tuple[str, int]], float]:
    def measure(child: subprocess.Popen[str], case: tuple[str, int]) -> float:
        print(*case, file=child.stdin, flush=True)
        return float(child.stderr.readline())

    command = [sys.executable, ROOT / "benchmarks" / "_warm_child.py"]
    env = os.environ | {"AIRFLOW_CONN_BENCH": server.connection_json(ssl_mode="DISABLED")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        children = {
            release: stack.enter_context(subprocess.Popen(command, env=env | {"PYTHONPATH": str(tree)}, **pipes))
            for release, tree in (("0.1.0", released.tree()), ("now", ROOT))
        }
        sides = {(release, case): partial(measure, children[release], case) for release in children for case in CASES}
        return medians(sides, ROUNDS)


def looks(server: Server) -> tuple[float, float]:
    """The server's look at every seat, less a round trip, and its look at the line, which only a waiter needs."""

    def repeat(ask: Callable[[], object]) -> float:
        began = time.perf_counter()
        for _ in range(50):
            ask()
        return (time.perf_counter() - began) / 50

    with Address.of(server).hook() as hook:
        conn, name = internals(hook).session().main, parse_name("a")
        asks = (partial(conn.select, other_work_sql(name)), partial(conn.select, "1"), partial(places, conn, name))
        seats, round_trip, line = medians({ask: partial(repeat, ask) for ask in asks}, 11).values()
    return seats - round_trip, line


def main() -> None:
    seats, costs = [], []
    for label, server in both_servers():
        times = hand_offs(Address.of(server))
        ratio = times["seat"] / times["lock"]
        seats.append([label, *map(ms, times.values()), f"{ratio:.1f}x", against("at most 2x", ratio <= 2)])
        cost, (seat_look, line_look) = against_the_release(server), looks(server)
        for case in CASES:
            before, now = cost["0.1.0", case], cost["now", case]
            look = seat_look + (line_look if case[1] else 0)
            costs.append([label, *case, ms(before), ms(now), f"{now / before:.2f}x", f"{1 + look / before:.2f}x"])
    print_table(
        f"Milliseconds from the end of a holder's work to the start of the waiter's, without TLS, median of {ROUNDS}.",
        ["Server", *map(str.capitalize, KINDS), "Seat / lock", "Target"],
        seats,
    )
    print_table(
        f"Milliseconds to take and release a free exclusive lock, median of {ROUNDS} rounds. The floor adds "
        "to release 0.1.0 only the server's look at the seats and, with a timeout, at the line.",
        ["Server", "Hook", "Timeout", "Release 0.1.0", "Now", "Ratio", "Floor"],
        costs,
    )


if __name__ == "__main__":
    main()
