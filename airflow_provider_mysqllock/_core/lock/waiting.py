"""Wait for a lock under one deadline, saying who holds it."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial

import pymysql

from airflow_provider_mysqllock._core.lock import holders
from airflow_provider_mysqllock._core.lock.claims import Claim
from airflow_provider_mysqllock._core.lock.lease import heartbeat_interval
from airflow_provider_mysqllock._core.lock.names import LockName, run_tag_prefix
from airflow_provider_mysqllock._core.lock.session import Session
from airflow_provider_mysqllock._core.mysql.connection import Connection
from airflow_provider_mysqllock.errors import LockBusyError, LockError

log = logging.getLogger(__name__)

_REPORT_EVERY = 60
_MARKER_POLL = 0.01


def blocker(conn: Connection, name: LockName, run: str, ours: tuple[int, int] = (0, 0)) -> tuple[int | None, bool]:
    """The session that keeps a waiter from a lock, and whether it belongs to the waiter's DAG run.

    :param ours: the waiter's own two sessions.
    """
    holder = holders.holder_id_sql(name, ours)
    (holder_id,) = conn.select(f"{holder} a")
    if holder_id is None:
        return None, False
    # A sibling that has just ended has no tag either, so a stranger counts only if it is still there.
    tagged, still = conn.select(f"IS_USED_LOCK('{run_tag_prefix(run)}{holder_id:d}') a,{holder} b")
    return (holder_id, tagged is not None) if tagged or still == holder_id else (None, False)


def blocker_of(session: Session, name: LockName) -> tuple[int | None, bool]:
    return blocker(session.open_marker(), name, session.settings.run or "", (session.main_id, session.marker_id))


def put_off(deadline: float, now: float, timeout: float) -> float:
    """The deadline of a waiter that finds a holder from its own DAG run."""
    return max(deadline, now + max(timeout, 1))


class Request:
    """Claims that are to be taken together, under one deadline.

    :param outwait_run: keep waiting, past the timeout, while the holder belongs to the same DAG run.
    """

    def __init__(self, claims: Sequence[Claim], timeout: float, outwait_run: bool = False) -> None:
        self.claims = claims
        self.names = [claim.name for claim in claims]
        self.attempted_at = self._report_at = time.monotonic()
        self._timeout = timeout
        self._deadline: float | None = None
        self._outwait_run = outwait_run

    def take(self, session: Session) -> None:
        """Take those of the claims that the session does not have yet, or none."""
        self._deadline = None
        reserved: list[Claim] = []
        try:
            for claim in self.claims:
                if claim.name not in session.claims:
                    self._until(session, claim.name, partial(claim.reserve, session))
                    reserved.append(claim)
            for claim in reserved:
                self._until(session, claim.name, partial(_confirm_after, claim, session))
        except (LockError, pymysql.Error):
            for claim in () if session.ended or session.main.fault else reserved:
                claim.release(session)
            raise

    def _until(self, session: Session, name: LockName, attempt: Callable[[float], bool]) -> None:
        """Call ``attempt(seconds)`` until it gives true. Slices are short, so the session never looks idle."""
        seconds = 0.0
        while True:
            self.attempted_at = time.monotonic()
            if attempt(seconds):
                return
            now = time.monotonic()
            if self._deadline is None:
                self._deadline = self.attempted_at + self._timeout
            if now >= min(self._deadline, self._report_at):
                self._deadline = self._look_at_holder(session, name, now, self._deadline)
            session.ensure_usable()
            seconds = min(heartbeat_interval(session.settings.lease), self._deadline - time.monotonic())

    def _look_at_holder(self, session: Session, name: LockName, now: float, deadline: float) -> float:
        """Report the holder or give up. Returns the deadline, which a holder from our own run puts off."""
        holder_id, same_run = blocker_of(session, name)
        if holder_id is None:  # Freed just now, so "busy" would be untrue.
            return deadline
        if same_run and self._outwait_run:
            deadline = put_off(deadline, now, self._timeout)
        if now < min(deadline, self._report_at):
            return deadline
        holder = holders.describe_holder(session.open_marker(), holder_id)
        if now >= deadline:
            busy = LockBusyError(f"Lock {name} is held by {holder}", name.text)
            busy.holder = holder
            raise busy
        log.info("Lock %s is held by %s; waiting.", name, holder)
        self._report_at = now + _REPORT_EVERY
        return deadline


def _confirm_after(claim: Claim, session: Session, seconds: float) -> bool:
    time.sleep(max(0, min(seconds, _MARKER_POLL)))
    return claim.confirm(session)
