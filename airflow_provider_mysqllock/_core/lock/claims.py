"""The ways to hold a name. Each says which server locks it takes, how they are checked, and who keeps it out.

A claim is taken in two steps. ``reserve`` takes its lock on the main connection. ``confirm`` takes its marker on the
other, and only then looks for work that conflicts. Since everyone takes first and looks second, one of two rivals
always sees the other. Whichever connection is killed, the other keeps rivals out until the work has stopped.

The names of these locks are a stored format, which ``docs/architecture.md`` lists.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property

from airflow_provider_mysqllock._core.lock.names import MEMBER_MARKERS, LockName, literal
from airflow_provider_mysqllock._core.lock.options import MAX_HOLDERS
from airflow_provider_mysqllock._core.lock.session import Session
from airflow_provider_mysqllock._core.lock.sql import (
    any_of,
    get_lock,
    nth_user,
    numbers,
    release_all,
    release_lock,
    released,
    select_after,
    user,
)
from airflow_provider_mysqllock.errors import LockError, LockLostError

CREW_MARKERS = 64
"""How many members of all the groups that share a name work at once."""

_SEAT_POLL = 0.0005
# The marker's connection is on UTC. Unlike NOW(), SYSDATE() is read when it is reached, which is after the grant.
_FENCING_TOKEN = "TIMESTAMPDIFF(MICROSECOND,'1970-01-01',SYSDATE(6))"


class HolderGoneError(LockLostError):
    """A member came too late: the holder that it meant to work under no longer has the lock."""


def claims_for(names: Iterable[LockName], max_holders: int | None) -> list[Claim]:
    if max_holders == 1:
        return [Exclusive(name) for name in names]
    # Spellings of one name share its seats, and one seat is enough.
    return [Seat(name, max_holders) for name in {name.key: name for name in names}.values()]


class Claim(ABC):
    """One name, held in one way. Until it is taken, it needs no session."""

    max_holders: int | None = 1
    follows_another = False
    """Whether it works under another process's claim. Then it stands in no line, and a loss shows on no socket."""
    fencing_token = 0
    seat: int | None = None

    def __init__(self, name: LockName) -> None:
        self.name = name

    @property
    @abstractmethod
    def blocker_sql(self) -> str:
        """An expression for the id of a connection that keeps this claim out, or NULL."""

    @abstractmethod
    def reserve(self, session: Session, seconds: float) -> bool:
        """Take the main connection's part, waiting up to this long."""

    @abstractmethod
    def confirm(self, session: Session) -> bool:
        """Take the marker, unless other work is in the way. This never waits."""

    @abstractmethod
    def release(self, session: Session) -> None:
        """Give back what was reserved or confirmed. Raises ``LockLostError`` if it was gone."""

    @abstractmethod
    def check_sql(self, session: Session) -> str:
        """A condition that is true, on any connection, while the claim stands."""

    @property
    def loss(self) -> str:
        """What it means when that condition is false."""
        return f"its MySQL session no longer holds {self.name}"

    def refusal(self) -> LockError:
        """The error for a condition that is false from the start."""
        return LockError(f"Lock {self.name} was not taken: {self.loss}.", self.name.text)

    @property
    def member_sql(self) -> str:
        """An expression for the id of a connection that works under this claim as a member, or NULL."""
        if self.seat is None:
            return any_of(MEMBER_MARKERS, nth_user(self.name, ""))
        return _crew_sql(self.name, self.seat)

    def _take_markers(self, session: Session, markers: list[str], conflict_sql: str) -> bool:
        takes = "".join(f"GET_LOCK({marker},0) AND " for marker in markers)
        self.fencing_token = session.admit(self, f"IF({takes}COALESCE({conflict_sql},0)=0,{_FENCING_TOKEN},0)") or 0
        if not self.fencing_token:
            release_all(session.open_marker(), markers[::-1])
        return bool(self.fencing_token)


class Exclusive(Claim):
    """The name itself, and a marker that stays for as long as the work runs. It waits for every seat and member."""

    @property
    def blocker_sql(self) -> str:
        return f"COALESCE({_exclusive_holder_sql(self.name)},{other_work_sql(self.name)})"

    def reserve(self, session: Session, seconds: float) -> bool:
        return get_lock(session.main, self.name, seconds)

    def confirm(self, session: Session) -> bool:
        return self._take_markers(session, [self.name.marker_sql], other_work_sql(self.name))

    def release(self, session: Session) -> None:
        # The marker goes first, so that the next holder finds both free.
        if self.name in session.claims:
            released(session.withdraw(self, f"RELEASE_LOCK({self.name.marker_sql})"), self.name)
        release_lock(session.main, self.name)

    def check_sql(self, session: Session) -> str:
        return f"IS_USED_LOCK({self.name.sql})={session.main_id}"


class Seat(Claim):
    """One of the name's first ``max_holders`` seats, or any of them. It does not take the name, which must be free.

    The main connection holds ``seat:<k>``. The other holds the marker ``<k>``, which a member of an exclusive group
    would hold too, and ``seated:<k>``, which tells the two apart.
    """

    def __init__(self, name: LockName, max_holders: int | None) -> None:
        super().__init__(name)
        self.max_holders = max_holders
        self._count = max_holders or MAX_HOLDERS
        self._refused: set[int] = set()
        """Seats that looked free and were not. The members of a group that has lost one may still be at work."""

    @property
    def blocker_sql(self) -> str:
        name = self.name
        occupant = f"COALESCE({nth_user(name, 'seat:')},{nth_user(name, '')},CASE n {self._crews()} END)"
        full = f"(SELECT IF(COUNT({occupant})={self._count},MAX({occupant}),NULL) FROM {numbers(self._count)})"
        return f"COALESCE({_exclusive_holder_sql(name)},{self._held_back_sql},{full},{self._stray_member_sql})"

    def reserve(self, session: Session, seconds: float) -> bool:
        name, until = self.name, time.monotonic() + seconds
        occupants = [self._occupant_sql(seat) for seat in range(self._count)]
        closed = f"COALESCE({_exclusive_holder_sql(name)},{user(name, 'writer')},{' AND '.join(occupants)},0)"
        first_free = " ".join(
            f"WHEN IF({occupant},0,GET_LOCK({self._lock_sql(seat)},0)) THEN {seat}"
            for seat, occupant in enumerate(occupants)
        )
        take = f"CASE WHEN COALESCE({_exclusive_holder_sql(name)},{self._held_back_sql},0) THEN NULL {first_free} END"
        while True:
            # No statement waits for the first of several locks, so the server looks again and again.
            self.seat = select_after(session.main, closed, until - time.monotonic(), _SEAT_POLL, take)
            if self.seat is not None or time.monotonic() >= until:
                return self.seat is not None

    def confirm(self, session: Session) -> bool:
        assert self.seat is not None
        conflict = f"{_exclusive_holder_sql(self.name)},{self._stray_member_sql},{self.member_sql}"
        if not (confirmed := self._take_markers(session, self._markers, conflict)):
            self._refused.add(self.seat)
        return confirmed

    def release(self, session: Session) -> None:
        if self.name in session.claims:
            seated, marker = self._markers
            released(session.withdraw(self, f"RELEASE_LOCK({marker}) AND RELEASE_LOCK({seated})"), self.name)
        release_lock(session.main, self.name, self._lock_sql(self.seat))

    def check_sql(self, session: Session) -> str:
        return f"IS_USED_LOCK({self._lock_sql(self.seat)})={session.main_id}"

    def _lock_sql(self, seat: int | None) -> str:
        return literal(self.name.companion(f"seat:{seat}"))

    @property
    def _markers(self) -> list[str]:
        return [literal(self.name.companion(f"{role}{self.seat}")) for role in ("seated:", "")]

    def _occupant_sql(self, seat: int) -> str:
        crew = f",{_crew_sql(self.name, seat)}" if seat in self._refused else ""
        return f"COALESCE({user(self.name, f'seat:{seat}')},{user(self.name, str(seat))}{crew},0)"

    def _crews(self) -> str:
        return (
            " ".join(f"WHEN {seat} THEN {_crew_sql(self.name, seat)}" for seat in self._refused) or "WHEN 0 THEN NULL"
        )

    @cached_property
    def _held_back_sql(self) -> str:
        """While a writer is first in line, nobody joins those at work, or a stream of them would starve it."""
        return f"IF({user(self.name, 'writer')},{other_work_sql(self.name)},NULL)"

    @cached_property
    def _stray_member_sql(self) -> str:
        """A member of an exclusive group that has lost the name."""
        return any_of(MEMBER_MARKERS, f"IF({nth_user(self.name, 'seated:')},NULL,{nth_user(self.name, '')})")


class Member(Claim):
    """Work under a claim that another process has.

    :param proof: a lock that the holder took after its claim, and that no later holder has.
    :param seat: the holder's seat, if it has one. Its members use up no seat, and keep that one from being given away.
    """

    follows_another = True

    def __init__(
        self,
        name: LockName,
        proof: LockName,
        fencing_token: int = 0,
        seat: int | None = None,
        max_holders: int | None = 1,
    ) -> None:
        super().__init__(name)
        self.fencing_token, self.seat, self.max_holders = fencing_token, seat, max_holders
        self.proof = proof
        self._role, self._count = ("", MEMBER_MARKERS) if seat is None else ("crew:", CREW_MARKERS)
        self._number = 0

    @property
    def blocker_sql(self) -> str:
        other = nth_user(self.name, self._role)
        return f"(SELECT IF(COUNT({other})={self._count},MAX({other}),NULL) FROM {numbers(self._count)})"

    def reserve(self, session: Session, seconds: float) -> bool:
        return True

    def confirm(self, session: Session) -> bool:
        first_free = " ".join(
            f"WHEN {' AND '.join(f'GET_LOCK({marker},0)' for marker in self._markers(number))} THEN {number + 1}"
            for number in range(self._count)
        )
        self._number = (session.admit(self, f"CASE {first_free} ELSE 0 END") or 0) - 1
        return self._number >= 0

    def release(self, session: Session) -> None:
        if self.name in session.claims:
            releases = " AND ".join(f"RELEASE_LOCK({marker})" for marker in self._markers(self._number)[::-1])
            if not session.withdraw(self, f"IF({self.check_sql(session)},{releases},0)"):
                raise LockLostError(self.loss, self.name.text)

    def check_sql(self, session: Session) -> str:
        held = f"IS_USED_LOCK({self.name.sql})" if self.seat is None else user(self.name, f"seat:{self.seat}")
        return f"{held}=IS_USED_LOCK({self.proof.sql})"

    @property
    def loss(self) -> str:
        return "the task that held it for the group no longer does"

    def refusal(self) -> LockError:
        return HolderGoneError(f"Lock {self.name} is no longer held for this task's group.", self.name.text)

    def _markers(self, number: int) -> list[str]:
        roles = [self._role] if self.seat is None else [self._role, f"crew:{self.seat}:"]
        return [literal(self.name.companion(f"{role}{number}")) for role in roles]


def _exclusive_holder_sql(name: LockName) -> str:
    return f"IS_USED_LOCK({name.sql}),IS_USED_LOCK({name.marker_sql})"


def other_work_sql(name: LockName) -> str:
    """Any seat's holder or any member. A seat is read before its marker, as its holder takes them in that order."""
    crew = f"IF(n<{CREW_MARKERS},{nth_user(name, 'crew:')},NULL)"
    return any_of(MAX_HOLDERS, f"COALESCE({nth_user(name, 'seat:')},{nth_user(name, '')},{crew})")


def _crew_sql(name: LockName, seat: int) -> str:
    return any_of(CREW_MARKERS, nth_user(name, f"crew:{seat}:"))
