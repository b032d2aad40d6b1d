"""The line in which waiters stand: companion locks ``line:0``, ``line:1`` and so on, called places.

A waiter takes the place after the last one that is taken, and waits for the place ahead of it to be given up. It is
first when no place before its own is taken, and only then asks for the name. At most one connection waits for any
place, so a wait that is cut into slices loses no order. A waiter that dies leaves nothing behind.

A hand-off moves nobody, so the line creeps towards the last place. Now and then the first waiter goes back to place 0.
Whoever finds a gap ahead closes it, taking the new place before it gives up the old one.
"""

import time
from collections.abc import Sequence

from airflow_provider_mysqllock._core.lock.claims import Claim
from airflow_provider_mysqllock._core.lock.names import LockName, literal
from airflow_provider_mysqllock._core.lock.sql import get_lock, nth_user, numbers, release_all, select_after, user
from airflow_provider_mysqllock._core.mysql.connection import Connection

MAX_PLACES = 256
"""When the last is taken, further waiters wait for a place in no order."""
CROWDED = "mysqllock:crowded"
"""A lock that is held while the members of a group get no worker slot. Waiters then give theirs up."""

_CREEP = 0.25
"""The share of the places that the line creeps past before it goes back."""
_CHAIN = 24
"""Every so many places, a waiter polls. The server takes a chain of over 32 blocked connections for a deadlock."""
_POLL = 0.005


def last_place(conn: Connection, name: LockName, before: int | None = None) -> int:
    """The last of the places before this one that is taken, or -1.

    They are read from the back. Waiters move the same way, so none slips past the look.
    """
    last = f"(SELECT MAX(IF({nth_user(name, 'line:')},n,-1)) FROM {numbers(before or MAX_PLACES, backwards=True)})"
    return int(conn.select(f"{last} a")[0])


def standing(conn: Connection, name: LockName) -> list[int]:
    """The ids of the connections in the line, from the first to the last. A triggerer's is there once for each."""
    rows = conn.rows(f"SELECT {nth_user(name, 'line:')} a FROM {numbers(MAX_PLACES)} LIMIT {MAX_PLACES}")
    return [id_ for (id_,) in rows if id_]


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
        self._passed = 0
        """How many lines it stands at the front of."""
        self._also_held: set[str] = set()
        self.place: int | None = None
        """Its place in the line of :attr:`name`."""
        self.is_first = False
        """Whether nobody is ahead of it in that line."""

    @property
    def name(self) -> LockName:
        """The name in whose line it joined last, or is to join."""
        return self._names[self._passed]

    @property
    def rank(self) -> tuple[int, int]:
        """Lower for one that is further on, among positions for the same names."""
        return -self._passed, MAX_PLACES if self.place is None else self.place

    def advance(self, until: float = 0) -> bool:
        """Join the line and move up, waiting until this monotonic time. True once it is first for all its names."""
        while not self.is_first or self._passed + 1 < len(self._names):
            if self.is_first:
                self._also_held.add(self._place_sql(self.place))
                self._passed, self.place, self.is_first = self._passed + 1, None, False
            if not self._step(until - time.monotonic()) and time.monotonic() >= until:
                return False
        return True

    def is_right_behind(self, other: "Position") -> bool:
        return self.place is not None and self.rank == (other.rank[0], other.rank[1] + 1)

    def has_followers(self) -> bool:
        return self.place is not None and last_place(self._conn, self.name) > self.place

    def hold_back_sharers(self, claim: Claim) -> None:
        """For the first in line: if it needs the name for itself, keep others from taking more of its seats."""
        flag = literal(claim.name.companion("writer"))
        if claim.max_holders == 1 and flag not in self._also_held and get_lock(self._conn, claim.name, 0, flag):
            self._also_held.add(flag)

    def leave(self) -> None:
        places = [] if self.place is None else [self._place_sql(self.place)]
        release_all(self._conn, [*self._also_held, *places])
        self._passed, self.place, self.is_first, self._also_held = 0, None, False, set()

    def _step(self, seconds: float) -> bool:
        """Join the line, close a gap, or wait for the place ahead. False if it is where it was."""
        before = MAX_PLACES if self.place is None else self.place
        ahead = last_place(self._conn, self.name, before) if before else -1
        if ahead < 0 and self.place is not None and self.place <= _CREEP * MAX_PLACES:
            self.is_first = True
        elif ahead + 1 < before:
            self._move_to(ahead + 1)
        else:
            return seconds > 0 and self._wait_for(ahead, seconds)
        return True

    def _move_to(self, place: int) -> None:
        """Does nothing if a newcomer was quicker."""
        if get_lock(self._conn, self.name, 0, self._place_sql(place)):
            old, self.place = self.place, place
            release_all(self._conn, [] if old is None else [self._place_sql(old)])

    def _wait_for(self, place: int, seconds: float) -> bool:
        """True if the place has been given up."""
        if self.place is None or self.place % _CHAIN == 0 or self._passed or not self._may_block:
            taken = f"COALESCE({user(self.name, f'line:{place}')},0)"
            return not select_after(self._conn, taken, seconds, _POLL, taken)
        if freed := get_lock(self._conn, self.name, seconds, self._place_sql(place)):
            release_all(self._conn, [self._place_sql(place)])
        return freed

    def _place_sql(self, place: int | None) -> str:
        return literal(self.name.companion(f"line:{place}"))
