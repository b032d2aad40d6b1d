"""Take claims together or not at all, standing in line while they are busy. This knows no kind of claim."""

import enum
import logging
import math
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakSet

import pymysql

from airflow_provider_mysqllock._core.lock import blockers, failover, holders, line, turns
from airflow_provider_mysqllock._core.lock.blockers import Blocker
from airflow_provider_mysqllock._core.lock.claims import Claim
from airflow_provider_mysqllock._core.lock.lease import heartbeat_interval
from airflow_provider_mysqllock._core.lock.names import LockName
from airflow_provider_mysqllock._core.lock.session import Session
from airflow_provider_mysqllock._core.mysql.connection import Connection
from airflow_provider_mysqllock._values.holder import Holder
from airflow_provider_mysqllock.errors import LockBusyError, LockError

log = logging.getLogger(__name__)

_LOOK_EVERY = 1.0
_REPORT_EVERY = 60
_POLL = 0.01
_SECOND_CHANCE = 0.05
"""How long to wait for a holder that shows no work. It may be a rival that is about to give the name back."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.sessions: WeakSet[Session] = WeakSet()
        """Those on which this thread has asked for locks."""


_thread = _Thread()


class Verdict(enum.Enum):
    STAY = enum.auto()
    LEAVE = enum.auto()
    """Stop waiting here, to go on elsewhere."""
    GIVE_UP = enum.auto()


@dataclass(frozen=True)
class Obstacle:
    """What a waiter sees when it looks up."""

    name: LockName
    blocker: Blocker | None
    """``None``: the lock is free, and others are ahead in the line."""
    position: line.Position
    conn: Connection
    """For further questions."""


class Wait:
    """For how long to wait. Locked tasks extend this with their own rules."""

    in_turn = False
    """Whether a triggerer keeps the first place in the line for this waiter."""
    holds_up_others = False
    """Whether the holder of another lock may be waiting for this waiter to end."""
    reason = ""
    """Why it waits without a limit, for the log."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self.deadline = math.inf

    def start(self) -> None:
        self.deadline = time.monotonic() + self._timeout

    @property
    def seconds_left(self) -> float:
        return math.inf if self.reason else max(0, self.deadline - time.monotonic())

    def decide(self, obstacle: Obstacle) -> Verdict:
        return Verdict.STAY if self.seconds_left else Verdict.GIVE_UP


class Request:
    """Claims that are to be taken together."""

    def __init__(self, claims: Sequence[Claim], wait: Wait) -> None:
        self.claims = claims
        self.names = [claim.name for claim in claims]
        self.wait = wait
        self.attempted_at = 0.0
        """When the last attempt began, in monotonic time. The lease counts from then."""
        self.held: list[Claim] = []
        """Once taken, the claims that stand for the names. A name that was held already keeps its own."""

    def take(self, session: Session) -> None:
        """Take those of the claims that the session does not have yet, or none.

        :raises LockBusyError: the wait gave up, or left.
        """
        _thread.sessions.add(session)
        keys = {name.key for name in self.names}
        for held in _held(session):
            if held.name.key in keys:
                refuse_narrower(held, self.claims[0].max_holders)
        if new := [claim for claim in self.claims if claim.name not in session.claims]:
            take_in_line(self, session, new)
        standing = {claim.name: claim for claim in _held(session)}
        self.held = [standing[name] for name in self.names]


def take_in_line(request: Request, session: Session, claims: list[Claim]) -> None:
    _Taking(request, session, claims).run()


class _Taking:
    def __init__(self, request: Request, session: Session, claims: list[Claim]) -> None:
        self._request, self._wait, self._session, self._claims = request, request.wait, session, claims
        self._queues = not claims[0].follows_another
        self._position = line.Position(session.main, claims, may_block=not session.claims)
        self._blocked = claims[0]
        """The claim that was last found busy. It is asked for first, so that no other is held meanwhile."""
        self._report_at = 0.0
        self._free_since: float | None = None
        self._had_second_chance = False

    def run(self) -> None:
        session, wait = self._session, self._wait
        failover.outwait(session)
        wait.start()
        queues = self._queues and wait.seconds_left and not wait.in_turn
        behind_others = queues and any(line.places(session.main, claim.name) for claim in self._claims)
        taken = not behind_others and self._attempt(0)
        if wait.in_turn:
            turns.arrive(session.main, self._request.names[0])
        if taken:
            return
        try:
            self._stand_in_line()
        except LockError, pymysql.Error:
            if not (session.ended or session.main.fault):
                self._position.leave()
            raise
        self._position.leave()

    def _stand_in_line(self) -> None:
        session, wait = self._session, self._wait
        # The first pass does not wait, so that the log and the outcome come at once.
        until = 0.0
        while not self._try_until(until):
            if time.monotonic() >= until:
                if self._look_up():
                    return
                session.ensure_usable()
                wait.deadline += failover.outwait(session)
                pause = min(_LOOK_EVERY, heartbeat_interval(session.settings.lease), wait.seconds_left)
                until = time.monotonic() + pause

    def _try_until(self, until: float) -> bool:
        # Nobody gives up over a lock that is free, so one whose time is up asks out of turn.
        if not (self._queues and self._wait.seconds_left):
            return self._attempt(until)
        if not self._position.advance(until):
            return False
        if not (taken := self._attempt(until)):
            self._position.hold_back_sharers(self._blocked)
        return taken

    def _attempt(self, until: float) -> bool:
        """Take every claim or none, waiting until this monotonic time for the one that was busy."""
        session, first = self._session, self._blocked
        self._request.attempted_at = time.monotonic()
        reserved: list[Claim] = []
        try:
            for claim in [first, *(other for other in self._claims if other is not first)]:
                if not claim.reserve(session, until - time.monotonic() if claim is first else 0):
                    self._blocked = claim
                    break
                reserved.append(claim)
            else:
                if not (unconfirmed := next((claim for claim in reserved if not claim.confirm(session)), None)):
                    return True
                self._blocked = unconfirmed
        except LockError, pymysql.Error:
            if not (session.ended or session.main.fault):
                self._give_back(reserved)
            raise
        self._give_back(reserved)
        if self._blocked in reserved:
            self._outwait_markers(until)
        return False

    def _give_back(self, claims: list[Claim]) -> None:
        for claim in reversed(claims):
            claim.release(self._session)

    def _outwait_markers(self, until: float) -> None:
        """Markers are polled, because the heartbeat needs their connection too."""
        if self._position.is_first:
            self._position.hold_back_sharers(self._blocked)
        while (left := until - time.monotonic()) > 0:
            time.sleep(min(left, _POLL))
            if not self._session.open_marker().select(f"{self._blocked.blocker_sql} a")[0]:
                return

    def _look_up(self) -> bool:
        """See who is in the way, and do as the wait decides. True if the claims were taken after all."""
        session, wait, position = self._session, self._wait, self._position
        in_line = wait.seconds_left and self._queues and not position.is_first
        claim = next(one for one in self._claims if one.name == position.name) if in_line else self._blocked
        marker = session.open_marker()
        blocker = blockers.blocker(marker, claim, session.settings.run)
        if blocker:
            self._free_since = None
            if math.isinf(wait.seconds_left):
                _refuse_to_wait_for_oneself(marker, claim)
        elif not in_line:  # It was freed just now, so "busy" would be untrue.
            return False
        elif self._may_overtake() and self._attempt(0):
            return True
        verdict = wait.decide(Obstacle(claim.name, blocker, position, marker))
        if verdict is Verdict.GIVE_UP and not (blocker and (blocker.works or self._had_second_chance)):
            self._had_second_chance = True
            return self._attempt(time.monotonic() + _SECOND_CHANCE)
        if verdict is not Verdict.STAY:
            raise _busy(marker, claim.name, blocker)
        if blocker and time.monotonic() >= self._report_at and log.isEnabledFor(logging.INFO):
            log.info("%s; waiting%s.", _busy(marker, claim.name, blocker), wait.reason and f", since {wait.reason}")
            self._report_at = time.monotonic() + _REPORT_EVERY
        return False

    def _may_overtake(self) -> bool:
        self._free_since = self._free_since or time.monotonic()
        holds_a_lock = any(session.claims and not session.ended for session in _thread.sessions)
        return (
            holds_a_lock or self._wait.holds_up_others
        ) and time.monotonic() - self._free_since >= line.OVERTAKE_AFTER


def _busy(conn: Connection, name: LockName, blocker: Blocker | None) -> LockBusyError:
    if not blocker:
        return LockBusyError(f"Lock {name} is kept for a waiter that came earlier", name.text)
    ids = blockers.holder_ids(conn, name) or [blocker.connection_id]
    return busy_error(name, list(holders.describe_holders(conn, ids).values()))


def busy_error(name: LockName, found: list[Holder]) -> LockBusyError:
    busy = LockBusyError(f"Lock {name} is held by {' and '.join(map(str, found))}", name.text)
    busy.holder, busy.holders = found[0], found
    return busy


def _held(session: Session) -> list[Claim]:
    return [claim for claim in list(session.claims.values()) if isinstance(claim, Claim)]


def _refuse_to_wait_for_oneself(conn: Connection, wanted: Claim) -> None:
    """Raise if this thread holds the name on this server through another hook, and that is what it waits for."""
    for session in (one for one in _thread.sessions if not one.ended):
        for held in _held(session):
            if held.name.key == wanted.name.key and conn.select(f"{held.check_sql(session)} a")[0]:
                refuse_narrower(held, wanted.max_holders)
                if held.max_holders == 1 or line.writer_waits(conn, held.name):
                    raise LockError(
                        f"This thread holds lock {held.name} through another hook, so this one would wait for itself. "
                        "Take it again through the same hook, such as get_current_lock().hook.",
                        held.name.text,
                    )


def refuse_narrower(held: Claim, max_holders: int | None) -> None:
    """A holder may take its name again only as it has it, or shared more widely."""
    if (max_holders or math.inf) < (held.max_holders or math.inf):
        raise LockError(
            f"Lock {held.name} is held here with max_holders={held.max_holders}, so it cannot be taken with "
            f"max_holders={max_holders} too: that would wait for itself. Take it with max_holders={max_holders} "
            "from the start, or release it first.",
            held.name.text,
        )
