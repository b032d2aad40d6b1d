"""Named locks that last for one transaction, on the connection that runs it.

They need no marker and no line: if the connection ends, the transaction ends with it.
"""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple, Self

import pymysql

from airflow_provider_mysqllock._core.lock.names import LockName
from airflow_provider_mysqllock._core.lock.session import Session
from airflow_provider_mysqllock._core.lock.sql import get_lock
from airflow_provider_mysqllock.errors import LockBusyError

_LONGEST_WAIT = 10
"""Seconds for one statement. A proxy may drop a connection that is silent for much longer."""
_LOOK_AGAIN = 0.2
"""Seconds after which a waiter for a lendable lock looks whether the lock's new owner lends it."""


class Lendable(NamedTuple):
    """A lock that keeps outsiders away, without making this module's callers wait for each other.

    An outsider knows only ``lock``, and takes it with a plain ``GET_LOCK``. An owner from this module holds
    ``lent`` too, which lets others borrow the lock instead of waiting. The owner lets go only while it holds
    ``gate``, so a borrower that holds the gate can commit in safety.
    """

    lock: LockName
    lent: LockName
    gate: LockName

    @classmethod
    def of(cls, lock: LockName) -> Self:
        return cls(lock, *(LockName(lock.key, lock.companion(role), lock.text) for role in ("lent", "gate")))


class Inline(NamedTuple):
    """SQL for a request that holds its locks only while the server runs it."""

    take: str
    """A condition that is true if all were taken."""
    still_held: str
    """A condition to check before the commit."""
    release: str


def inline(names_sql: Sequence[str], lendable: Lendable | None, seconds: int) -> Inline:
    """:param names_sql: expressions for the names, in locking order."""
    take = [f"GET_LOCK({name},{seconds})" for name in names_sql]
    held, still_held = list(names_sql), "TRUE"
    if lendable:
        lock, lent, gate = (name.sql for name in lendable)
        take += [f"GET_LOCK({gate},{seconds})", f"(GET_LOCK({lock},0) OR IS_USED_LOCK({lent}))"]
        held += [gate, lock]
        still_held = f"IS_USED_LOCK({lock}) IN (CONNECTION_ID(),IS_USED_LOCK({lent}))"  # The owner may have died.
    # AND stops at the first false, but goes on after a NULL.
    condition = " AND ".join(f"{one} IS TRUE" for one in take) or "TRUE"
    return Inline(condition, still_held, f"CONCAT_WS('',{_release(reversed(held))})" if held else "")


def _release(names_sql: Iterable[str]) -> str:
    return ",".join(f"RELEASE_LOCK({name})" for name in names_sql)


class TransientLocks:
    """The locks of one transaction. A wait that reaches its deadline raises ``LockBusyError``."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._held: dict[LockName, None] = {}
        """In the order in which they were asked for. An interrupted request may or may not have got its lock."""
        self._lendables: set[Lendable] = set()

    def take(self, names: Iterable[LockName], deadline: float) -> None:
        """Take the names in the given order. Those that are free take one request together."""
        wanted = [name for name in dict.fromkeys(names) if name not in self._held]
        while wanted:
            self._session.ensure_usable()
            self._held |= dict.fromkeys(wanted)
            tries = "".join(f"WHEN GET_LOCK({name.sql},0) IS NOT TRUE THEN {at} " for at, name in enumerate(wanted))
            (taken,) = self._session.main.select(f"CASE {tries}ELSE {len(wanted)} END a")
            for name in wanted[taken:]:
                del self._held[name]
            while taken < len(wanted) and not self._wait(wanted[taken], _LONGEST_WAIT, deadline):
                pass
            wanted = wanted[taken + 1 :]

    def own_or_borrow(self, lendable: Lendable, deadline: float, *, keep_gate: bool = False) -> bool:
        """False if an outsider has the lock.

        :param keep_gate: keep the owner from letting go before our release. This stops all others, so be brief.
        """
        if self.owns(lendable):
            return True
        conn, (lock, lent, gate) = self._session.main, lendable
        self.take([gate], deadline)
        self._lendables.add(lendable)
        self._held |= dict.fromkeys([lock, lent])
        owned, borrowed = conn.select(
            f"IF(GET_LOCK({lock.sql},0),GET_LOCK({lent.sql},0),0) a,IS_USED_LOCK({lent.sql}) b"
        )
        if not owned:
            del self._held[lock], self._held[lent]
        if not (borrowed and keep_gate):
            conn.rows(f"DO {_release([gate.sql])}")
            del self._held[gate]
        return bool(borrowed)

    def owns(self, lendable: Lendable) -> bool:
        return lendable.lock in self._held

    def wait_to_own(self, lendable: Lendable, deadline: float) -> None:
        """Wait a moment for an outsider. Ask :meth:`own_or_borrow` again afterwards."""
        self._lendables.add(lendable)
        if self._wait(lendable.lock, _LOOK_AGAIN, deadline):
            self.take([lendable.lent], deadline)

    def _wait(self, name: LockName, seconds: float, deadline: float) -> bool:
        self._session.ensure_usable()
        left = deadline - time.monotonic()
        self._held[name] = None
        try:
            if get_lock(self._session.main, name, min(left, seconds)):
                return True
        except pymysql.Error:
            del self._held[name]
            raise
        del self._held[name]
        if left <= seconds:
            raise LockBusyError(f"another session still held lock {name}", name.text)
        return False

    def release(self) -> None:
        """Release all. It raises nothing: after a commit, the caller must get its result."""
        conn, held = self._session.main, self._held
        everything = _release(name.sql for name in reversed(held))
        gates = [_release([one.gate.sql]) for one in self._lendables if one.gate in held]
        owned = [
            f"GET_LOCK({one.gate.sql},{_LONGEST_WAIT}),{_release([one.lent.sql, one.lock.sql, one.gate.sql])}"
            for one in self._lendables
            if self.owns(one)
        ]
        self._held, self._lendables = {}, set()
        if held:
            try:
                timeout = len(owned) * _LONGEST_WAIT + conn.answer_timeout
                conn.rows(f"DO {','.join([*gates, *owned, everything])}", timeout)
            except pymysql.Error:
                with suppress(pymysql.Error):  # A connection that has ended holds nothing.
                    conn.rows(f"DO {everything}")
