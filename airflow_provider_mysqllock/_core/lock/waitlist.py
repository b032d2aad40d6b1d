"""Deferred waiters of one process: one thread and one connection for each server account, however many wait.

That connection holds their places in the lines. When the lock is free for the first, it is woken, and its place is
kept until its task has asked for the lock (see ``turns``).
"""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from typing import Any

import pymysql

from airflow_provider_mysqllock._core.lock import blockers, line, survey, turns
from airflow_provider_mysqllock._core.lock.claims import Claim, claims_for
from airflow_provider_mysqllock._core.lock.line import Position
from airflow_provider_mysqllock._core.lock.names import LockName
from airflow_provider_mysqllock._core.mysql.connection import Connection
from airflow_provider_mysqllock._core.mysql.endpoint import Endpoint
from airflow_provider_mysqllock.errors import LockError

TURN = 10.0
"""Seconds for a woken task to start. One that never does holds up the next waiter for this long."""
_POLL = 0.1
_ANSWER_TIMEOUT = 30
_QUIET = 1.0
"""A triggerer that restarts gets its waiters back in any order. It wakes none until none has come for this long."""
_LONGEST_START = 10.0

_mutex = threading.Lock()
_waitlists: dict[tuple[Any, ...], _Waitlist] = {}


@dataclass(eq=False)
class Waiter:
    """Times are seconds since the epoch, since they pass between machines."""

    claims: Sequence[Claim]
    run: str
    since: float
    deadline: float
    """It becomes infinite when the waiter meets a holder from its own run."""
    holds_up_others: bool = False
    """As in ``waiting.Wait``."""
    free_since: float = math.inf
    """Since when its locks have been free, while others stood ahead of it."""
    woken: Future[bool] = field(default_factory=Future)
    """True: it is this waiter's turn. False: its deadline has passed. Cancel it to leave."""


def join(endpoint: Endpoint, waiter: Waiter) -> None:
    """Add a waiter. This does no I/O."""
    key = (endpoint.conn_id, *(endpoint.driver_args[part] for part in ("host", "port", "unix_socket", "user")))
    with _mutex:
        if key not in _waitlists:
            waitlist = _Waitlist(key, endpoint)
            threading.Thread(target=waitlist.serve, name="mysqllock-waitlist", daemon=True).start()
            _waitlists[key] = waitlist
        _waitlists[key].add(waiter)


class _Waitlist:
    def __init__(self, key: tuple[Any, ...], endpoint: Endpoint) -> None:
        self.waiters: list[Waiter] = []
        self._key = key
        self._endpoint = endpoint
        self._started_at = self._awake_at = time.monotonic()
        self._positions: dict[Waiter, Position] = {}
        self._turns: dict[Waiter, float] = {}
        """The waiters that were woken, and when their turns run out."""
        self._is_of_run = lru_cache(4096)(lambda ids, run: blockers.is_of_run(self._conn, ids, run))

    def add(self, waiter: Waiter) -> None:
        self.waiters.append(waiter)
        if (now := time.monotonic()) < self._awake_at or self._awake_at == self._started_at:
            self._awake_at = min(now + _QUIET, self._started_at + _LONGEST_START)

    def serve(self) -> None:
        try:
            self._conn = Connection(self._endpoint, answer_timeout=_ANSWER_TIMEOUT, charset="utf8mb4", autocommit=True)
            try:
                # A triggerer that vanishes must not keep its places.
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
        self._end_turns()
        for gone in self._positions.keys() - self._turns.keys() - set(waiters):
            self._positions.pop(gone).leave()
        first = self._move_up(waiters)
        if time.monotonic() < self._awake_at:
            return
        impatient = {waiter for waiter in waiters if math.isfinite(waiter.deadline) or waiter.holds_up_others}
        watched = [waiter for waiter in waiters if waiter in first or waiter in impatient]
        # One cheap question finds most of the locks that are busy.
        owners = survey.owners(self._conn, {claim.name for waiter in watched for claim in waiter.claims})
        blocker_of = cache(self._blocker)
        for waiter in watched:
            if waiter in impatient or not any(owners[claim.name] for claim in waiter.claims):
                self._serve(waiter, waiter in first, blocker_of)

    def _blocker(self, name: LockName, max_holders: int | None) -> tuple[int, ...]:
        """The connections of the name's holders, if they keep such a claim out."""
        (claim,) = claims_for([name], max_holders)
        (id_,) = self._conn.select(f"{claim.blocker_sql} a")
        return (id_, *blockers.connection_ids(self._conn, name)) if id_ else ()

    def _end_turns(self) -> None:
        for waiter, runs_out in list(self._turns.items()):
            name = waiter.claims[0].name
            if turns.has_arrived(self._conn, name) or time.monotonic() >= runs_out:
                turns.end(self._conn, name)
                del self._turns[waiter]

    def _move_up(self, waiters: list[Waiter]) -> set[Waiter]:
        """Move every waiter up. Returns those that are first."""
        alike: defaultdict[object, list[Waiter]] = defaultdict(list)
        for waiter in waiters:
            self._positions.setdefault(waiter, Position(self._conn, waiter.claims))
            alike[tuple((claim.name.key, claim.max_holders) for claim in waiter.claims)].append(waiter)
        places = cache(partial(line.places, self._conn))

        def rank(position: Position) -> tuple[int, int]:
            taken = places(position.name)
            return -position.passed, taken.index(position.place) if position.place in taken else line.PLACES

        first = set()
        for group in alike.values():
            # The best of their places goes to the longest waiter, whichever reached this triggerer first.
            positions = sorted((self._positions[waiter] for waiter in group), key=rank)
            for waiter, position in zip(group, positions, strict=True):
                self._positions[waiter] = position
                if position.may_advance(places(position.name)) and position.advance():
                    first.add(waiter)
        return first

    def _serve(self, waiter: Waiter, is_first: bool, blocker_of: Callable[..., tuple[int, ...]]) -> None:
        if claim := next((claim for claim in waiter.claims if blocker_of(claim.name, claim.max_holders)), None):
            waiter.free_since = math.inf
            if is_first:
                self._positions[waiter].hold_back_sharers(claim)
            if self._is_of_run(blocker_of(claim.name, claim.max_holders), waiter.run):
                waiter.deadline = math.inf
            elif time.time() >= waiter.deadline:
                _wake(waiter, False)
        elif not is_first:
            # Its task will ask out of turn, since nobody gives up over a lock that is free.
            waiter.free_since = min(waiter.free_since, time.time())
            overtakes = waiter.holds_up_others and time.time() - waiter.free_since >= line.OVERTAKE_AFTER
            if overtakes or time.time() >= waiter.deadline:
                _wake(waiter, overtakes)
        elif turns.begin(self._conn, waiter.claims[0].name):
            self._turns[waiter] = time.monotonic() + TURN * _wake(waiter, True)


def _wake(waiter: Waiter, in_turn: bool) -> bool:
    """False if the waiter has left meanwhile."""
    try:
        waiter.woken.set_result(in_turn)
    except InvalidStateError:
        return False
    return True
