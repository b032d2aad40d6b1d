"""A soak's contender: takes the lock again and again, and writes down all that it does."""

import itertools
import json
import os
import random
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pymysql

from devstack.processes import make_hook

NAME = "soak"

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
    for count in itertools.count():

        def write(event: str, value: object = None, hold: str = f"{os.getpid()}-{count}") -> None:
            os.write(fd, json.dumps([hold, event, time.monotonic(), value]).encode() + b"\n")

        write("asked", [number, os.getpid()])
        try:
            with (_plain_lock if plain else _our_lock)(connection, lease) as session:
                write("holds", session)
                # Some work outlasts the lease, so that a partition catches it at work.
                _work(write, lease * 1.2 if rng.random() < 0.15 else rng.uniform(0.05, 0.3), rng)
                write("done")
        except Exception as error:
            write("ended", repr(error))
            time.sleep(0.01)
        else:
            write("ended", "success")


def _work(write: Callable[[str], None], seconds: float, rng: random.Random) -> None:
    def tick(seconds: float) -> None:
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            write("tick")
            if _forks_due:
                _forks_due.clear()
                _fork_a_bystander()
            time.sleep(0.004)

    child = os.fork() if rng.random() < 0.4 else None
    if child == 0:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        _forks_due.clear()
        tick(seconds)
        os._exit(0)
    try:
        tick(seconds)
        if child:
            os.waitpid(child, 0)
    finally:
        tick(0.02)  # Clean-up is work too.


def _fork_a_bystander() -> None:
    """A child that has a copy of the sessions and outlives the hold, without doing its work."""
    if not os.fork():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(random.choice([0, 5]))
        os._exit(0)
