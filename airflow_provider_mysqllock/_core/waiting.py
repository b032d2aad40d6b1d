"""Wait for a lock under one deadline, saying who holds it."""

import logging
import time
from collections.abc import Callable

from airflow_provider_mysqllock._core import inspection
from airflow_provider_mysqllock._core.lease import heartbeat_interval
from airflow_provider_mysqllock._core.names import LockName
from airflow_provider_mysqllock._core.session import Session
from airflow_provider_mysqllock.errors import LockBusyError

log = logging.getLogger(__name__)

_REPORT_EVERY = 60


class Wait:
    """One deadline over all the steps of an acquire."""

    def __init__(self, timeout: float, outwait_run: bool) -> None:
        self.attempted_at = self._report_at = time.monotonic()
        self._timeout = timeout
        self._deadline: float | None = None
        self._outwait_run = outwait_run

    def until(self, session: Session, name: LockName, attempt: Callable[[float], bool]) -> None:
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
            session.fence()
            seconds = min(heartbeat_interval(session.settings.lease), self._deadline - time.monotonic())

    def _look_at_holder(self, session: Session, name: LockName, now: float, deadline: float) -> float:
        """Report the holder or give up. Returns the deadline, which a holder from our own run puts off."""
        holder_id, same_run = session.blocker(name)
        if holder_id is None:  # Freed just now, so "busy" would be untrue.
            return deadline
        if same_run and self._outwait_run:
            deadline = max(deadline, now + max(self._timeout, 1))
        if now < min(deadline, self._report_at):
            return deadline
        holder = inspection.describe_holder(session.open_marker(), holder_id)
        if now >= deadline:
            busy = LockBusyError(f"Lock {name} is held by {holder}", name.text)
            busy.holder = holder
            raise busy
        log.info("Lock %s is held by %s; waiting.", name, holder)
        self._report_at = now + _REPORT_EVERY
        return deadline
