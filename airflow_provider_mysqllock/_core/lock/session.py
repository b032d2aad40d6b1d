"""A session keeps two connections alive, and stops the work when it cannot. It knows no kind of lock.

The main connection holds the names and runs the user's SQL. The other holds the markers.
"""

import math
import secrets
import threading
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

import pymysql

from airflow_provider_mysqllock._core.lock import holders
from airflow_provider_mysqllock._core.lock.lease import GIVE_UP, Lease
from airflow_provider_mysqllock._core.lock.names import LockName, describe, run_badge_prefix
from airflow_provider_mysqllock._core.mysql import topology
from airflow_provider_mysqllock._core.mysql.connection import Connection
from airflow_provider_mysqllock._core.mysql.endpoint import Endpoint
from airflow_provider_mysqllock._core.mysql.transactions import Transactions
from airflow_provider_mysqllock._core.process import forks
from airflow_provider_mysqllock._core.process.mutex import Mutex
from airflow_provider_mysqllock._core.process.sentinel import Sentinel
from airflow_provider_mysqllock._core.process.work import Work
from airflow_provider_mysqllock._values.holder import TaskIdentity
from airflow_provider_mysqllock.errors import LockError, LockLostError

_BRIEFLY = 2
"""Seconds to wait in clean-up that is only worth a try."""
_MARKER_ARGS = {"charset": "utf8mb4", "autocommit": True}
_READ_ONLY = "CONCAT(@@read_only) NOT IN ('0','OFF')"  # MariaDB 12 gives 'ON' or 'OFF', not a number.
_TURNED_READ_ONLY = "the server turned read-only, so another may be the primary now"
_MARKER_SETUP = f",sql_select_limit={2**63},time_zone='+00:00'"


class Watched(Protocol):
    """What a session needs of a claim. ``claims.Claim`` describes each part."""

    name: LockName
    follows_another: bool

    @property
    def loss(self) -> str: ...

    def check_sql(self, session: Session) -> str: ...

    def refusal(self) -> LockError: ...

    def release(self, session: Session) -> None: ...


@dataclass(frozen=True)
class Settings:
    endpoint: Endpoint
    fresh_endpoint: Callable[[], Endpoint]
    """For a connection that is opened later: a password may be an IAM credential that expires."""
    lease: float
    failover_delay: float
    """Seconds that separate work on one server from work on the next. 0 turns the failover rules off."""
    task: TaskIdentity | None = None
    run: str | None = None
    """Equal for the tasks of one DAG run, and for no others."""
    main_args: Mapping[str, Any] = field(default_factory=dict)
    """Driver arguments that concern only the user's SQL."""


class Session:
    """Each connection is opened once: the main one now, and the marker's when a lock is first asked about.

    :param locking: a lock is next, so the endpoint will still be fresh for the second connection.
    """

    def __init__(self, settings: Settings, *, locking: bool = False) -> None:
        self._reset(settings)
        self._endpoint_is_fresh = locking
        self.main = self._connect(settings.endpoint, **settings.main_args)
        self.main_id = self._set_up(self.main, f"GET_LOCK({self._proof},0)")
        self.lease = Lease(self, settings.lease, settings.failover_delay)
        self.transactions = Transactions(self.main, self.ensure_usable, self.lease.wake)
        forks.on_fork(self, Session._disown)
        self.lease.start()

    def _reset(self, settings: Settings) -> None:
        """Set all that needs no connection."""
        self.settings = settings
        self.marker: Connection | None = None
        self.sentinel: Sentinel | None = None
        self.work: Work | None = None
        self.claims: dict[LockName, Watched] = {}
        """The claims that stand. It changes only under the mutex of the marker's connection."""
        self.ended: str | None = None
        """Why the session may no longer be used."""
        self.forked = False
        self.lingering = False
        """Released, but kept open for threads of the work that still run."""
        self.memo: dict[object, Any] = {}
        """What higher layers have learnt on this session, and must forget with it."""
        self._closing = threading.Lock()
        self._opening = Mutex()
        self.marker_id = 0
        self._was_read_only = False
        self._proof = f"'mysqllock:session:{secrets.token_hex(12)}'"

    def _connect(self, endpoint: Endpoint, **args: Any) -> Connection:
        timeout, labels = GIVE_UP * self.settings.lease, holders.labels(self.settings.task)
        return Connection(endpoint, answer_timeout=timeout, labels=labels, **args)

    def _set_up(self, conn: Connection, first_column: str, setup: str = "") -> int:
        """Put a connection under the lease. Returns its id, or 0 unless ``first_column`` is true."""
        settings = self.settings
        try:
            seconds = math.ceil(settings.lease)
            # A streaming cursor that pauses makes the server wait to write, and the lease must cover that too.
            write_timeout = f"CAST(GREATEST(@@net_write_timeout,{seconds}) AS UNSIGNED)"
            conn.rows(f"SET SESSION wait_timeout={seconds},net_write_timeout={write_timeout}{setup}")
            badge = f"GET_LOCK(CONCAT('{run_badge_prefix(settings.run)}',CONNECTION_ID()),0)" if settings.run else "1"
            proved, connection_id, _ = conn.select(f"{first_column} a,CONNECTION_ID() b,{badge} c")
        except BaseException:
            conn.hang_up()
            raise
        return connection_id if proved else 0

    def open_marker(self) -> Connection:
        """Open the second connection, and refuse a server on which a lock would not exclude."""
        self.ensure_usable()
        with self._opening:
            if self.marker:
                return self.marker
            is_fresh, self._endpoint_is_fresh = self._endpoint_is_fresh, False
            endpoint = self.settings.endpoint if is_fresh else self.settings.fresh_endpoint()
            marker = self._connect(endpoint, **_MARKER_ARGS)
            self.marker_id = self._set_up(marker, f"IS_USED_LOCK({self._proof})", _MARKER_SETUP)
            try:
                self._refuse_hazards(marker)
            except BaseException:
                marker.hang_up()
                raise
            self.marker = marker
        self.lease.wake()
        return marker

    def _refuse_hazards(self, marker: Connection) -> None:
        endpoint = self.settings.endpoint
        if not self.marker_id:
            self.main.heartbeat(self.main.answer_timeout)  # It raises if the true cause is that this one has ended.
            raise LockError(
                f"Two sessions of connection {endpoint.conn_id!r} reached different servers, so a lock would not "
                "exclude. Point the connection at one server, not at a load balancer."
            )
        if endpoint.single_node:
            self._was_read_only = bool(marker.select(_READ_ONLY)[0])
        elif hazard := topology.hazard(marker):
            raise LockError(
                f"The server of connection {endpoint.conn_id!r} is {hazard}. Point the connection at the one server "
                "that all lockers use; "
                'or, if every locker always reaches this very node, add "single_node": true to its extras.'
            )

    def post_sentinel(self) -> None:
        if not self.sentinel:
            self.sentinel = self.lease.start_sentinel(self.main, self.open_marker())
            self.lease.wake()

    def ensure_usable(self) -> None:
        """Raise unless the session may be used."""
        if self.ended:
            if self.work and isinstance(error := self.work.error, LockLostError) and not self.forked:
                raise LockLostError(str(error), error.lock_name)
            raise LockError(
                f"This hook can no longer be used: {self.ended}. It does not reconnect by itself, since a new "
                "session would hold no lock. Enter it again, take a lock, or make a new hook."
            )

    def admit(self, claim: Watched, take_sql: str) -> int | None:
        """Evaluate an expression on the marker's connection. If it gives more than 0, watch the claim from now on."""
        marker = self.open_marker()
        with marker.mutex:
            answer, stands, read_only = marker.select(f"{take_sql} a,{claim.check_sql(self)} b,{_READ_ONLY} c")
            if not stands:
                self.lose(claim.loss)
                raise claim.refusal()
            if read_only and not self._was_read_only:
                self.lose(_TURNED_READ_ONLY, unguarded=True)
                raise LockError(f"Lock {claim.name} was not taken: {_TURNED_READ_ONLY}.", claim.name.text)
            if answer and answer > 0:
                self.claims[claim.name] = claim
        if claim.follows_another:
            self.lease.wake()
        return None if answer is None else int(answer)

    def withdraw(self, claim: Watched, release_sql: str) -> int | None:
        """Stop watching a claim, and evaluate an expression on the marker's connection."""
        assert self.marker
        with self.marker.mutex:
            del self.claims[claim.name]
            answer, read_only = self.marker.select(f"{release_sql} a,{_READ_ONLY} b", self.lease.release_timeout)
        if read_only and not self._was_read_only:
            self.lose(_TURNED_READ_ONLY, unguarded=True, names=[claim.name, *self.claims])
        return None if answer is None else int(answer)

    def needs_close_watch(self) -> bool:
        # The server's close would queue behind the rows that a paused reader has not taken.
        claims = list(self.claims.values())
        return bool(claims) and (self.main.streaming or any(claim.follows_another for claim in claims))

    def check(self, timeout: float) -> None:
        assert self.marker
        claims = list(self.claims.values())
        columns = "".join(f",{claim.check_sql(self)} a" for claim in claims)
        read_only, *standing = self.marker.select(f"{_READ_ONLY}{columns}", timeout)
        if claims and read_only and not self._was_read_only:
            self.lose(_TURNED_READ_ONLY, unguarded=True)
        elif losses := [claim.loss for claim, stands in zip(claims, standing, strict=True) if not stands]:
            self.lose(losses[0])

    def lose(self, reason: str, *, unguarded: bool = False, names: Collection[LockName] = ()) -> None:
        """End the use of the session, and stop the work under its locks.

        :param unguarded: nothing keeps the next holder out any more.
        """
        self.ended = self.ended or reason
        work, names = self.work, names or list(self.claims)
        if work and names:
            error = LockLostError(f"Lost {describe(names)}: {reason}.", min(names).text)
            work.stop(error, grace=self.lease.grace(unguarded=unguarded), unguarded=unguarded)

    def cancel_statement(self) -> None:
        if self.main.in_statement or self.main.streaming:
            self._kill_main("QUERY", GIVE_UP * self.settings.lease)

    def _kill_main(self, what: str, timeout: float) -> None:
        """Kill the main connection or its statement, from another connection, if that can be done."""
        marker = self.marker
        # The network may be down, and a fresh endpoint comes from code that can fail in any way.
        with suppress(Exception), ExitStack() as stack:
            if marker and marker.fault == "was closed" and self.main.in_statement:
                marker = self._connect(self.settings.fresh_endpoint(), connect_timeout=_BRIEFLY)
                stack.callback(marker.hang_up)
            if not (marker and marker.mutex.acquire(timeout=_BRIEFLY)):
                return
            stack.callback(marker.mutex.release)
            # After a restart the id may be someone else's, and a proxy has ids of its own for KILL.
            if marker.select(f"IS_USED_LOCK({self._proof})", timeout)[0] == self.main_id == self.main.greeting_id:
                with suppress(pymysql.OperationalError):  # It has just ended.
                    marker.rows(f"KILL {what} {self.main_id:d}", timeout)
            if what == "CONNECTION":  # The server frees a closed connection's locks in its own time.
                marker.rows(f"DO GET_LOCK({self._proof},1),RELEASE_ALL_LOCKS()", timeout)

    def close(self, reason: str, *, holding: bool = False) -> None:
        """End both connections. The work must have stopped.

        :param holding: locks may be held that were not released in order. Wait briefly until they are free.
        """
        self.ended = self.ended or reason
        if not self.forked and self._closing.acquire(blocking=False):
            self.work = None
            self.lease.end(lambda: self._hang_up(holding))

    def _hang_up(self, holding: bool) -> None:
        try:
            self.main.hang_up()
            if holding:
                # The server notices a closed socket only after the statement that is running.
                self._kill_main("CONNECTION", _BRIEFLY)
        finally:
            if self.marker:
                self.marker.hang_up()
            if self.sentinel:
                self.sentinel.dismiss()

    def _disown(self) -> None:
        self.forked = True
        self.ended = "its session belongs to the parent process"
        self.transactions.mutex = Mutex()
