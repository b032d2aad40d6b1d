"""A soak's contender: takes the lock again and again, and writes down all that it does."""

import ctypes
import itertools
import json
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

import pymysql

from devstack.processes import make_hook

NAME = "soak"
STYLES = {"alone": 0.35, "with a fork": 0.25, "process pool": 0.15, "thread pool": 0.1, "holding the GIL": 0.15}
"""The ways to work, and how often each is chosen. The pools are reused from one hold to the next."""

_forks_due: list[bool] = []


@contextmanager
def _our_lock(connection: str, lease: float) -> Iterator[int]:
    with make_hook(connection, lease=lease, force_stop=True) as hook, hook.lock(NAME, timeout=None):
        # Not by SQL: a process's first hook.run() imports for half a second, which would look like a stuck lock.
        yield hook._session().main_id


@contextmanager
def _plain_lock(connection: str, lease: float) -> Iterator[int]:
    to = json.loads(connection)
    with closing(pymysql.connect(host=to["host"], port=to["port"], user=to["login"], password=to["password"])) as plain:
        cursor = plain.cursor()
        cursor.execute("SELECT GET_LOCK(%s, 3600)", [NAME])
        if cursor.fetchone() != (1,):
            raise TimeoutError
        try:
            yield plain.thread_id()
        finally:
            with suppress(pymysql.Error):
                cursor.execute("SELECT RELEASE_LOCK(%s)", [NAME])


def contend(number: int, seed: str, connection: str, lease: float, plain: bool, journal: Path) -> None:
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
        write("asked", [number, os.getpid(), style])
        try:
            with (_plain_lock if plain else _our_lock)(connection, lease) as session:
                write("holds", session)
                _work(write, style, seconds, pools)
                write("done")
        except Exception as error:
            pools["thread pool"].submit(time.sleep, 0.01).result()
            write("ended", repr(error))
            try:
                pools["process pool"].submit(int).result()
            except BrokenExecutor:
                pools["process pool"] = _process_pool()
        else:
            write("ended", "success")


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
    until = time.monotonic() + seconds
    while time.monotonic() < until:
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
