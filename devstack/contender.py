"""A soak's contender: takes the lock again and again, and writes down all that it does."""

import ctypes
import itertools
import json
import math
import os
import random
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import pymysql

from airflow_provider_mysqllock._core.lock.claims import claims_for
from airflow_provider_mysqllock._core.lock.names import parse_name, parse_names
from airflow_provider_mysqllock._core.lock.waiting import Obstacle, Request, Verdict, Wait
from airflow_provider_mysqllock._tasks.membership import describe_hold, member_claims
from airflow_provider_mysqllock.errors import LockError
from airflow_provider_mysqllock.hooks import HeldLock, internals
from devstack.processes import make_hook
from devstack.wait import until

NAME = "soak"
DELAY_VARIABLE = "AIRFLOW__MYSQLLOCK__FAILOVER_DELAY"
STYLES = {
    "alone": 0.25,
    "with a fork": 0.2,
    "group": 0.15,
    "process pool": 0.15,
    "thread pool": 0.1,
    "holding the GIL": 0.15,
}
"""The ways to work, and how often each is chosen. The pools are reused from one hold to the next."""
SHARING = {1: 0.4, 2: 0.45, None: 0.15}
"""Likewise for `max_holders`."""

_forks_due: list[bool] = []


class _NotingWait(Wait):
    def __init__(self, write: Callable[..., None]) -> None:
        super().__init__(math.inf)
        self._write = write

    def decide(self, obstacle: Obstacle) -> Verdict:
        if obstacle.position.place is not None:
            self._write("in line")
        return super().decide(obstacle)


@contextmanager
def _our_lock(connection: str, lease: float, max_holders: int | None, write: Callable[..., None]) -> Iterator[Any]:
    request = Request(claims_for(parse_names(NAME), max_holders), _NotingWait(write))
    with make_hook(connection, lease=lease, force_stop=True) as hook, HeldLock(hook, request) as lock:
        # Not by SQL: a process's first hook.run() imports for half a second, which would look like a stuck lock.
        session = internals(hook).session()
        write("holds", [session.main_id, session.marker_id, lock.fencing_token])
        yield lock


@contextmanager
def _plain_lock(connection: str, lease: float, max_holders: int | None, write: Callable[..., None]) -> Iterator[None]:
    to = json.loads(connection)
    with closing(pymysql.connect(host=to["host"], port=to["port"], user=to["login"], password=to["password"])) as plain:
        cursor = plain.cursor()
        cursor.execute("SELECT GET_LOCK(%s, 3600)", [NAME])
        if cursor.fetchone() != (1,):
            raise TimeoutError
        try:
            write("holds", [plain.thread_id(), 0, 0])
            yield
        finally:
            with suppress(pymysql.Error):
                cursor.execute("SELECT RELEASE_LOCK(%s)", [NAME])


def contend(number: int, seed: str, connection: str, lease: float, mode: str, journal: Path) -> None:
    """:param mode: "ours", or one of the controls "plain" and "one too many"."""
    os.environ[DELAY_VARIABLE] = str(lease)
    rng = random.Random(seed)
    fd = os.open(journal, os.O_WRONLY | os.O_APPEND)
    # The work forks when it sees this. A handler could not: os.fork() deadlocks if it is entered twice.
    signal.signal(signal.SIGUSR1, lambda *_: _forks_due.append(True))
    pools = {"process pool": _process_pool(), "thread pool": ThreadPoolExecutor(1)}
    for count in itertools.count():
        write = partial(_write, fd, f"{os.getpid()}-{count}")
        (style,) = rng.choices(list(STYLES), list(STYLES.values()))
        # Some work outlasts the lease, so that a partition catches it at work. Not in a thread, which would get the
        # process killed during its next attempt.
        is_long = rng.random() < {"thread pool": 0, "holding the GIL": 0.4}.get(style, 0.15)
        seconds = lease * 1.2 if is_long else rng.uniform(0.05, 0.3)
        (max_holders,) = rng.choices(list(SHARING), list(SHARING.values()))
        said, asked = {"plain": (1, 1), "one too many": (2, 3)}.get(mode, (max_holders, max_holders))
        write("asked", [number, os.getpid(), style, said])
        try:
            with (_plain_lock if mode == "plain" else _our_lock)(connection, lease, asked, write) as lock:
                if style == "group" and lock:
                    _lead(lock, write, seconds, journal.with_name(f"group-{number}"))
                else:
                    _work(write, style, seconds, pools)
                write("done")
        except Exception as error:
            pools["thread pool"].submit(time.sleep, 0.01).result()
            write("ended", repr(error))
            time.sleep(0.05)  # The server may be down.
            try:
                pools["process pool"].submit(int).result()
            except BrokenExecutor:
                pools["process pool"] = _process_pool()
        else:
            write("ended", "success")


def _lead(lock: HeldLock, write: Any, seconds: float, orders: Path) -> None:
    """Hold the lock for a member, as a group's hold task does, until that has taken its orders away."""
    key = write.args[1]
    proof = parse_name(f"proof.{key}")
    with lock.hook.lock(proof.text):
        orders.with_suffix(".part").write_text(json.dumps([key, describe_hold(lock, proof), seconds]))
        orders.with_suffix(".part").rename(orders)
        while orders.exists():
            write("tick")
            time.sleep(0.01)


def serve_as_member(number: int, connection: str, lease: float, journal: Path) -> None:
    """Work under one contender's holds. No fault is aimed at this process, so it has to stop by itself."""
    os.environ[DELAY_VARIABLE] = str(lease)
    fd, orders = os.open(journal, os.O_WRONLY | os.O_APPEND), journal.with_name(f"group-{number}")
    while True:
        until(orders.exists, math.inf)
        key, hold, seconds = json.loads(orders.read_text())
        request = Request(member_claims(hold), Wait(math.inf))
        with suppress(LockError), make_hook(connection, lease=lease, force_stop=True) as hook, HeldLock(hook, request):
            _work(partial(_write, fd, key), "alone", seconds, {})
        orders.unlink()


def _write(fd: int, hold: str, event: str, value: object = None) -> None:
    os.write(fd, json.dumps([hold, event, time.monotonic(), value]).encode() + b"\n")


def _process_pool() -> Executor:
    pool = ProcessPoolExecutor(1, initializer=_become_a_worker, initargs=(os.getpid(),))
    pool.submit(int).result()
    return pool


def _become_a_worker(parent: int) -> None:
    def leave_long_after_the_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        time.sleep(10)
        os._exit(0)

    _become_a_child()
    threading.Thread(target=leave_long_after_the_parent, daemon=True).start()


def _become_a_child() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _forks_due.clear()


def _tick(write: Callable[[str], None], seconds: float) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        write("tick")
        if _forks_due:
            _forks_due.clear()
            _fork_a_bystander()
        time.sleep(0.004)


def _work(write: Callable[[str], None], style: str, seconds: float, pools: dict[str, Executor]) -> None:
    child = os.fork() if style == "with a fork" else None
    if child == 0:
        _become_a_child()
        _tick(write, seconds)
        os._exit(0)
    try:
        if style in pools:
            pools[style].submit(_tick, write, seconds).result()
        elif style == "holding the GIL":
            for _ in range(4):
                write("tick")
                ctypes.PyDLL(None).usleep(int(seconds / 4 * 1e6))
        else:
            _tick(write, seconds)
        if child:
            os.waitpid(child, 0)
    finally:
        _tick(write, 0.02)  # Clean-up is work too.


def _fork_a_bystander() -> None:
    """A child that has a copy of the connections and outlives the hold, without doing its work."""
    if not os.fork():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(random.choice([0, 5]))
        os._exit(0)
