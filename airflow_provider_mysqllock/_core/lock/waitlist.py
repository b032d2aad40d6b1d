"""Deferred waiters of one process: one thread and one session for each server account, however many wait.

When a lock is free, one waiter is woken. Its "turn", a companion lock, keeps every triggerer from waking
another until the name has been taken or the turn has run out. A turn only saves task starts: the woken task
asks for the lock like any other.
"""

import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import pymysql

from airflow_provider_mysqllock._core.lock.holders import holder_id_sql
from airflow_provider_mysqllock._core.lock.names import LockName, literal
from airflow_provider_mysqllock._core.lock.sql import release_lock, taken
from airflow_provider_mysqllock._core.lock.waiting import blocker, put_off
from airflow_provider_mysqllock._core.mysql.connection import Connection
from airflow_provider_mysqllock._core.mysql.endpoint import Endpoint
from airflow_provider_mysqllock.errors import LockError

TURN = 10.0
"""Seconds for a woken task to start. One that never does holds up the next waiter for this long."""
_POLL = 0.1
_ANSWER_TIMEOUT = 30
_COLUMNS = 500

_mutex = threading.Lock()
_waitlists: dict[tuple[Any, ...], "_Waitlist"] = {}


@dataclass(eq=False)
class Waiter:
    """Times are seconds since the epoch, since they pass between machines."""

    names: Sequence[LockName]
    run: str
    since: float
    deadline: float
    timeout: float
    woken: Future[bool] = field(default_factory=Future)
    """True: try now. False: a holder from another run has outlasted the deadline. Cancel it to leave."""

    def outwait_sibling(self) -> None:
        self.deadline = put_off(self.deadline, time.time(), self.timeout)


def join(endpoint: Endpoint, waiter: Waiter) -> None:
    """Add a waiter. This does no I/O."""
    key = (endpoint.conn_id, *(endpoint.driver_args[part] for part in ("host", "port", "unix_socket", "user")))
    with _mutex:
        if key not in _waitlists:
            waitlist = _Waitlist(key, endpoint)
            threading.Thread(target=waitlist.serve, name="mysqllock-waitlist", daemon=True).start()
            _waitlists[key] = waitlist
        _waitlists[key].waiters.append(waiter)


def end_turn(conn: Connection, name: LockName) -> None:
    """With the name taken, let the triggerer see that. It would miss a short task, and sit out the whole turn."""
    give_up = time.monotonic() + 5 * _POLL
    while conn.select(f"IS_USED_LOCK({_turn_sql(name)}) a")[0] and time.monotonic() < give_up:
        time.sleep(_POLL / 5)


def _turn_sql(name: LockName) -> str:
    return literal(name.companion("turn"))


class _Waitlist:
    def __init__(self, key: tuple[Any, ...], endpoint: Endpoint) -> None:
        self.waiters: list[Waiter] = []
        self._key = key
        self._endpoint = endpoint
        self._turns: dict[str, tuple[LockName, float]] = {}
        """By the name's key: the name, and when its turn runs out."""

    def serve(self) -> None:
        try:
            self._conn = Connection(self._endpoint, answer_timeout=_ANSWER_TIMEOUT, charset="utf8mb4", autocommit=True)
            try:
                # A triggerer that vanishes must not keep its turns.
                self._conn.rows(f"SET SESSION wait_timeout={_ANSWER_TIMEOUT}")
                while (waiters := self._still_waiting()) is not None:
                    self._look(waiters)
                    time.sleep(_POLL)
            finally:
                self._conn.hang_up()
        except Exception as error:
            if isinstance(error, pymysql.Error):
                error = LockError(f"The session of connection {self._endpoint.conn_id!r} failed: {error}")
            self._fail(error)

    def _still_waiting(self) -> list[Waiter] | None:
        """The waiters, longest first; or ``None``, and the list is closed, when there is nothing left to do."""
        with _mutex:
            self.waiters = [waiter for waiter in self.waiters if not waiter.woken.done()]
            if self.waiters or self._turns:
                return sorted(self.waiters, key=lambda waiter: waiter.since)
            del _waitlists[self._key]
            return None

    def _fail(self, error: Exception) -> None:
        with _mutex:
            if _waitlists.get(self._key) is self:
                del _waitlists[self._key]
        for waiter in self.waiters:
            with suppress(InvalidStateError):
                waiter.woken.set_exception(error)

    def _look(self, waiters: list[Waiter]) -> None:
        names = {name for waiter in waiters for name in waiter.names} | {name for name, _ in self._turns.values()}
        busy = self._busy(names)
        for name, runs_out in list(self._turns.values()):
            if name in busy or time.monotonic() >= runs_out:
                self._release_turn(name)
        elsewhere: set[str] = set()
        blocker_of = cache(partial(blocker, self._conn))
        for waiter in waiters:
            blocked = next((name for name in waiter.names if name in busy), None)
            if blocked is None:
                if self._take_turns(waiter.names, elsewhere) and not _wake(waiter, True):
                    for name in waiter.names:
                        self._release_turn(name)
            elif time.time() >= waiter.deadline:
                holder_id, same_run = blocker_of(blocked, waiter.run)
                if same_run:
                    waiter.outwait_sibling()
                elif holder_id is not None:
                    _wake(waiter, False)

    def _busy(self, names: set[LockName]) -> set[LockName]:
        """The names that are held, or one of whose markers is."""
        held = self._ask((name, f"IS_USED_LOCK({name.sql})") for name in names)
        return held | self._ask((name, holder_id_sql(name)) for name in names - held)

    def _ask(self, questions: Iterable[tuple[LockName, str]]) -> set[LockName]:
        """The names whose expression is not NULL."""
        pending = list(questions)
        answers: set[LockName] = set()
        for start in range(0, len(pending), _COLUMNS):
            batch = pending[start : start + _COLUMNS]
            row = self._conn.select(",".join(f"{sql} a" for _, sql in batch))
            answers |= {name for (name, _), answer in zip(batch, row, strict=True) if answer is not None}
        return answers

    def _take_turns(self, names: Sequence[LockName], elsewhere: set[str]) -> bool:
        """Take the turns of all the names or none. ``elsewhere`` collects those that another triggerer has."""
        if any(name.key in self._turns or name.key in elsewhere for name in names):
            return False
        for name in {name.key: name for name in names}.values():
            if not taken(self._conn.select(f"GET_LOCK({_turn_sql(name)},0) a")[0], name):
                elsewhere.add(name.key)
                for other in names:
                    self._release_turn(other)
                return False
            self._turns[name.key] = (name, time.monotonic() + TURN)
        return True

    def _release_turn(self, name: LockName) -> None:
        if self._turns.pop(name.key, None):
            release_lock(self._conn, name, _turn_sql(name))


def _wake(waiter: Waiter, in_turn: bool) -> bool:
    """False if the waiter has left meanwhile."""
    try:
        waiter.woken.set_result(in_turn)
    except InvalidStateError:
        return False
    return True
