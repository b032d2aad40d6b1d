"""Keep work off a server that has only just taken over.

No server knows of another's locks, nor of its own from before a restart. Their holders stop within
``failover_delay``, so work that starts no sooner than that after the take-over cannot overlap theirs.
"""

import logging
import time

from airflow_provider_mysqllock._core.lock.session import Session
from airflow_provider_mysqllock._core.mysql.age import age

log = logging.getLogger(__name__)

_TRUSTED = 1 / 3
"""The share of the delay for which the server's age is not asked again. No failover is complete in that time."""


def outwait(session: Session) -> float:
    """Wait until the server has been up and writable for ``failover_delay``. Returns how long that took."""
    delay, began = session.settings.failover_delay, time.monotonic()
    if not delay or began < session.memo.get(outwait, 0):
        return 0
    while (server := age(session.open_marker())).seconds < delay:
        until = time.monotonic() + delay - server.seconds
        log.info(
            "The MySQL server %s %.0f s ago, so work from before a failover or a restart may still be stopping. "
            "Waiting %.0f s. [mysqllock] failover_delay sets this time; 0 turns it off, and with it the quick stop "
            "of work whose server is silent.",
            server.event,
            server.seconds,
            delay - server.seconds,
        )
        while (left := until - time.monotonic()) > 0:
            time.sleep(min(left, 0.5))
            session.ensure_usable()
    session.memo[outwait] = time.monotonic() + _TRUSTED * delay
    return time.monotonic() - began
