"""The line in which waiters stand: a ring of companion locks ``line:0`` to ``line:255``, called places.

The line begins after the ring's longest stretch of free places. A waiter takes the place after the last one, and waits
for the place ahead of it to be given up. Only the first waiter asks for the name. At most one connection waits for any
place, so a wait that is cut into slices loses no order. A waiter that dies leaves nothing behind.

A hand-off wakes one waiter and moves none, so the line creeps round the ring. Whoever finds a gap ahead closes it,
taking the new place before it gives up the old one.
"""

import time
from collections.abc import Sequence

from airflow_provider_mysqllock._core.lock.claims import Claim
from airflow_provider_mysqllock._core.lock.names import LockName, literal
from airflow_provider_mysqllock._core.lock.sql import get_lock, nth_user, numbers, release_all, select_after, user
from airflow_provider_mysqllock._core.mysql.connection import Connection
from airflow_provider_mysqllock.errors import LockError

PLACES = 256
MAX_LENGTH = 200
"""Further waiters wait for a place, in no order. The rest of the ring stays free, to show where the line begins."""
CROWDED = "mysqllock:crowded"
"""A lock that is held while the members of a group get no worker slot. Waiters then give theirs up."""
OVERTAKE_AFTER = 12.0
"""How long a lock is free before the holder of another goes ahead of the line. A woken task has less time to start.

The first in line may need that other lock too, and then neither could ever go on.
"""

_CHAIN = 24
"""Every so many places, a waiter polls. The server takes a chain of over 32 blocked connections for a deadlock."""
_POLL = 0.005
_WORD = 52
"""Bits in one column. MariaDB would take the 64th for a sign."""


def places(conn: Connection, name: LockName) -> list[int]:
    """The places that are taken, from the first to the last.

    They are read from the back. Waiters close gaps in the same direction, so none slips past the look.
    """
    # They come as bits in one row, since the driver is slow to read many rows.
    starts, used = range(0, PLACES, _WORD), nth_user(name, "line:")
    columns = ",".join(f"BIT_OR(IF(n BETWEEN {at} AND {at + _WORD - 1} AND {used},1<<(n-{at}),0)) a" for at in starts)
    words = conn.select(f"{columns} FROM {numbers(PLACES, backwards=True)}")
    taken = zip(starts, words, strict=True)
    return in_order([start + n for start, word in taken for n in range(word.bit_length()) if word >> n & 1])


def in_order(taken: list[int]) -> list[int]:
    """The places from the first to the last. The lowest number is not always the first."""
    ring = sorted(taken)
    start = max(range(len(ring)), key=lambda at: (ring[at] - ring[at - 1]) % PLACES, default=0)
    return ring[start:] + ring[:start]


def _is_full(line: list[int]) -> bool:
    return bool(line) and (line[-1] - line[0]) % PLACES + 1 >= MAX_LENGTH


def writer_waits(conn: Connection, name: LockName) -> bool:
    return bool(conn.select(f"{user(name, 'writer')} a")[0])


def is_crowded(conn: Connection) -> bool:
    return bool(conn.select(f"IS_USED_LOCK('{CROWDED}') a")[0])


class Position:
    """One waiter's places. With several names, it gets to the front of one line before it joins the next.

    Everyone joins lines in the same order, so no two waiters each stand in the other's way.

    :param may_block: whether it may wait inside GET_LOCK. If its connection holds other locks, it must not: the
        server would report a deadlock where the waiter ahead needs one of them.
    """

    def __init__(self, conn: Connection, claims: Sequence[Claim], *, may_block: bool = False) -> None:
        self._conn = conn
        self._names = list({claim.name.key: claim.name for claim in claims}.values())
        self._may_block = may_block
        self._also_held: set[str] = set()
        self.passed = 0
        """How many other lines it stands at the front of."""
        self.place: int | None = None
        """Its place in the line of :attr:`name`."""
        self.is_first = False
        """Whether nobody is ahead of it in that line."""

    @property
    def name(self) -> LockName:
        """The name in whose line it stands last, or which it is to join."""
        return self._names[self.passed]

    def advance(self, until: float = 0) -> bool:
        """Join the line and wait, until this monotonic time. True once it is first for all its names."""
        while not self.is_first or self.passed + 1 < len(self._names):
            if self.is_first:
                self._also_held.add(self._place_sql(self.place))
                self.passed, self.place, self.is_first = self.passed + 1, None, False
            if not self._step(until - time.monotonic()) and time.monotonic() >= until:
                return False
        return True

    def may_advance(self, line: list[int]) -> bool:
        """Whether :meth:`advance` is worth a try, given the :func:`places` of a moment ago."""
        if self.place is None:
            return not _is_full(line)
        return self.is_first or (self.place - 1) % PLACES not in line

    def has_followers(self) -> bool:
        return self.is_first and len(places(self._conn, self.name)) > 1

    def hold_back_sharers(self, claim: Claim) -> None:
        """For the first in line: if it needs the name for itself, keep others from taking more of its seats."""
        flag = literal(claim.name.companion("writer"))
        if claim.max_holders == 1 and flag not in self._also_held and get_lock(self._conn, claim.name, 0, flag):
            self._also_held.add(flag)

    def leave(self) -> None:
        own = [] if self.place is None else [self._place_sql(self.place)]
        release_all(self._conn, [*self._also_held, *own])
        self.passed, self.place, self.is_first, self._also_held = 0, None, False, set()

    def _step(self, seconds: float) -> bool:
        """Join the line, close a gap, or wait for the place ahead. False if nothing has changed."""
        line = places(self._conn, self.name)
        if self.place is None:
            if _is_full(line):
                return seconds > 0 and self._poll(line[0], seconds)
            self._move_to((line[-1] + 1) % PLACES if line else 0)
        elif self.place not in line:
            raise LockError(f"The place in the line of lock {self.name} was released by another statement.")
        elif line[0] == self.place:
            self.is_first = True
        elif (behind := (line[line.index(self.place) - 1] + 1) % PLACES) != self.place:
            self._move_to(behind)
        else:
            return seconds > 0 and self._wait_for((self.place - 1) % PLACES, seconds)
        return True

    def _move_to(self, place: int) -> None:
        """Does nothing if another waiter was quicker."""
        if get_lock(self._conn, self.name, 0, self._place_sql(place)):
            old, self.place = self.place, place
            release_all(self._conn, [] if old is None else [self._place_sql(old)])

    def _wait_for(self, place: int, seconds: float) -> bool:
        """True if the place has been given up."""
        if place % _CHAIN == _CHAIN - 1 or place == PLACES - 1 or self.passed or not self._may_block:
            return self._poll(place, seconds)
        if freed := get_lock(self._conn, self.name, seconds, self._place_sql(place)):
            release_all(self._conn, [self._place_sql(place)])
        return freed

    def _poll(self, place: int, seconds: float) -> bool:
        taken = f"COALESCE({user(self.name, f'line:{place}')},0)"
        return not select_after(self._conn, taken, seconds, _POLL, taken)

    def _place_sql(self, place: int | None) -> str:
        return literal(self.name.companion(f"line:{place}"))
