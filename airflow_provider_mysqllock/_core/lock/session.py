"""A pair of MySQL sessions: the main one holds the names and runs the user's SQL, the other holds the markers."""

import math
import secrets
import threading
from collections.abc import Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import pymysql

from airflow_provider_mysqllock._core.lock import holders
from airflow_provider_mysqllock._core.lock.lease import GIVE_UP, Lease
from airflow_provider_mysqllock._core.lock.names import LockName, describe, run_tag_prefix
from airflow_provider_mysqllock._core.lock.sql import release_lock, taken
from airflow_provider_mysqllock._core.mysql import topology
from airflow_provider_mysqllock._core.mysql.connection import Connection
from airflow_provider_mysqllock._core.mysql.endpoint import Endpoint
from airflow_provider_mysqllock._core.mysql.transactions import Transactions
from airflow_provider_mysqllock._core.process import forks
from airflow_provider_mysqllock._core.process.sentinel import Sentinel
from airflow_provider_mysqllock._core.process.work import THREAD_PREFIX, Work, exempt
from airflow_provider_mysqllock._values.holder import TaskIdentity
from airflow_provider_mysqllock.errors import LockError, LockLostError

_BRIEFLY = 2
_MARKER_ARGS = {"charset": "utf8mb4", "autocommit": True}
_READ_ONLY = "CONCAT(@@read_only) NOT IN ('0','OFF')"  # MariaDB 12 gives a word.


class HolderGoneError(LockLostError):
    """A member came too late: the holder that it meant to work under no longer has the lock."""


@dataclass(frozen=True)
class Settings:
    endpoint: Endpoint
    lease: float
    task: TaskIdentity | None = None
    run: str | None = None
    """Equal for the tasks of one DAG run, and for no others."""
    main_args: Mapping[str, Any] = field(default_factory=dict)
    """Driver arguments that concern only the user's SQL."""


@dataclass(frozen=True)
class Membership:
    token: LockName
    """A lock that the holder took with the name, and that no later holder of the name has."""
    marker_sql: str


class Session:
    """Connects at once and never again. The marker's session is opened when a lock is first asked about.

    :param locking: a lock is next, so let the two handshakes overlap.
    """

    def __init__(self, settings: Settings, *, locking: bool = False) -> None:
        self.settings = settings
        self.marker: Connection | None = None
        self.sentinel: Sentinel | None = None
        self.work: Work | None = None
        self.held: set[LockName] = set()
        """Names that are held with their markers. It changes only in the marker's turn."""
        self.memberships: dict[LockName, Membership] = {}
        """Those of them that another session holds for us, while we hold a member marker."""
        self.ended: str | None = None
        """Why the session may no longer be used."""
        self.forked = False
        self.lingering = False
        """Released, but kept open for threads of the work that still run."""
        self.memo: dict[object, Any] = {}
        """What higher layers have learnt on this session, and must forget with it."""
        self._closing = threading.Lock()
        self._opening = threading.Lock()
        self.marker_id = 0
        self._was_read_only = False
        self._proof = f"'mysqllock:session:{secrets.token_hex(12)}'"
        self._connecting: list[Future[Connection]] = []
        if locking:
            pool = ThreadPoolExecutor(1, f"{THREAD_PREFIX}connect")
            self._connecting.append(pool.submit(self._connect, **_MARKER_ARGS))
            pool.shutdown(wait=False)
        try:
            self.main = self._connect(**settings.main_args)
            self.main_id = self._set_up(self.main, f"GET_LOCK({self._proof},0)")
        except BaseException:
            self._drop_connecting()
            raise
        self.lease = Lease(self, settings.lease)
        self.transactions = Transactions(self.main, self.ensure_usable, self.lease.wake)
        forks.on_fork(self, Session._disown)
        self.lease.start()

    def _connect(self, **args: Any) -> Connection:
        settings = self.settings
        return Connection(
            settings.endpoint, answer_timeout=GIVE_UP * settings.lease, labels=holders.labels(settings.task), **args
        )

    def _drop_connecting(self) -> None:
        while self._connecting:
            self._connecting.pop().add_done_callback(_hang_up_if_connected)

    def _set_up(self, conn: Connection, first_column: str, setup: str = "") -> int:
        """Put a session under the lease. Returns its connection id, or 0 unless ``first_column`` is true."""
        settings = self.settings
        try:
            seconds = math.ceil(settings.lease)
            # A streaming cursor that pauses makes the server wait to write, and the lease must cover that too.
            write_timeout = f"CAST(GREATEST(@@net_write_timeout,{seconds}) AS UNSIGNED)"
            conn.rows(f"SET SESSION wait_timeout={seconds},net_write_timeout={write_timeout}{setup}")
            tag = f"GET_LOCK(CONCAT('{run_tag_prefix(settings.run)}',CONNECTION_ID()),0)" if settings.run else "1"
            proved, connection_id, _ = conn.select(f"{first_column} a,CONNECTION_ID() b,{tag} c")
        except BaseException:
            conn.hang_up()
            raise
        return connection_id if proved else 0

    def open_marker(self) -> Connection:
        """Open the second session, and refuse a server on which a lock would not exclude."""
        self.ensure_usable()
        with self._opening:
            if self.marker:
                return self.marker
            try:
                marker = self._connecting[0].result() if self._connecting else self._connect(**_MARKER_ARGS)
                self._connecting.clear()
            finally:
                self._drop_connecting()
            self.marker_id = self._set_up(marker, f"IS_USED_LOCK({self._proof})", f",sql_select_limit={2**63}")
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
            raise LockError(
                f"Two sessions of connection {endpoint.conn_id!r} reached different servers, so a lock would not "
                "exclude. Point the connection at one server, not at a load balancer."
            )
        if endpoint.single_node:
            self._was_read_only = bool(marker.answers(_READ_ONLY)[0])
        elif hazard := topology.hazard(marker):
            raise LockError(
                f"The server of connection {endpoint.conn_id!r} is {hazard}. Point the connection at the primary; "
                'or, if every locker always reaches this very node, add "single_node": true to its extras.'
            )

    def post_sentinel(self) -> None:
        if not self.sentinel:
            sockets = [conn.socket.fileno() for conn in (self.main, self.open_marker())]
            self.sentinel = exempt(Sentinel(sockets, self.settings.lease))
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

    def take_marker(self, name: LockName) -> bool:
        """With the name ours: take its marker, if the last holder's work has all stopped."""
        marker = self.open_marker()
        with marker.mutex:
            answer, ours, read_only = marker.answers(
                f"IF({name.any_member_sql} IS NULL,GET_LOCK({name.marker_sql},0),0) a,"
                f"{self._holds_sql(name)} b,{_READ_ONLY} c"
            )
            if problem := self._problem(None if ours else name, read_only):
                self.lose(problem)
                raise LockError(f"Lock {name} was not taken: {problem}.", name.text)
            if taken(answer, name):
                self.held.add(name)
            return name in self.held

    def join(self, name: LockName, token: LockName) -> bool:
        """Take a member marker of a name that the token's holder has. False while they are all in use.

        The marker comes first and the look at the holder second; a new holder takes the name first and looks at
        the markers second. So one of the two always sees the other.
        """
        marker = self.open_marker()
        markers = name.member_markers_sql
        first_free = " ".join(f"WHEN GET_LOCK({sql},0) THEN {slot}" for slot, sql in enumerate(markers))
        with marker.mutex:
            (slot,) = marker.select(f"CASE {first_free} END a")
            if slot is not None:
                self.memberships[name] = Membership(token, markers[slot])
            if not marker.select(f"IS_USED_LOCK({name.sql})=IS_USED_LOCK({token.sql}) a")[0]:
                self.lose("the task that held the lock for it no longer does")
                raise HolderGoneError(f"Lock {name} is no longer held for this task's group.", name.text)
            if slot is not None:
                self.held.add(name)
        self.lease.wake()
        return slot is not None

    def let_go(self, name: LockName) -> None:
        """Release the marker before the name, so that the next holder finds both free."""
        if self.marker and name in self.held:
            with self.marker.mutex:
                if name in self.memberships and not self.marker.select(f"{self._holds_sql(name)} a")[0]:
                    raise LockLostError(self._problem(name, 0) or "", name.text)
                self.held.remove(name)
                membership = self.memberships.pop(name, None)
                release_lock(self.marker, name, membership.marker_sql if membership else name.marker_sql)
            if membership:
                return
        release_lock(self.main, name)

    def _holds_sql(self, name: LockName) -> str:
        membership = self.memberships.get(name)
        return f"IS_USED_LOCK({name.sql})=" + (
            f"IS_USED_LOCK({membership.token.sql})" if membership else str(self.main_id)
        )

    def needs_close_watch(self) -> bool:
        # A member has no socket of its holder's. And the server's close would queue behind the rows that a
        # paused reader has not taken.
        return bool(self.held and (self.memberships or self.main.streaming))

    def check(self, timeout: float) -> None:
        assert self.marker
        names = list(self.held)
        columns = "".join(f",{self._holds_sql(name)} a" for name in names)
        read_only, *still = self.marker.select(f"{_READ_ONLY}{columns}", timeout)
        gone = (name for name, ours in zip(names, still, strict=True) if not ours)
        if names and (problem := self._problem(next(gone, None), read_only)):
            self.lose(problem)

    def _problem(self, gone: LockName | None, read_only: object) -> str | None:
        if gone in self.memberships:
            return "the task that held it for the group no longer does"
        if gone:
            return f"its MySQL session no longer holds {gone}"
        if read_only and not self._was_read_only:
            return "the server turned read-only, so another may be the primary now"
        return None

    def renew(self, deadline: float) -> None:
        if work := self.work:
            work.renew(deadline)

    def lose(self, reason: str, *, unguarded: bool = False, names: Collection[LockName] = ()) -> None:
        self.ended = self.ended or reason
        work, names = self.work, names or list(self.held)
        if work and names:
            work.stop(LockLostError(f"Lost {describe(names)}: {reason}.", min(names).text), unguarded=unguarded)

    def cancel_statement(self) -> None:
        if self.main.in_statement or self.main.streaming:
            self._kill_main("QUERY", GIVE_UP * self.settings.lease)

    def _kill_main(self, what: str, timeout: float) -> None:
        """Kill the main session or its statement, from another session. Best effort: the network may be down."""
        marker = self.marker
        with suppress(pymysql.Error, LockError), ExitStack() as stack:
            if marker and marker.fault == "was closed" and self.main.in_statement:
                marker = Connection(self.settings.endpoint, answer_timeout=timeout, connect_timeout=_BRIEFLY)
                stack.callback(marker.hang_up)
            if not (marker and marker.mutex.acquire(timeout=_BRIEFLY)):
                return
            stack.callback(marker.mutex.release)
            # After a restart the id may be someone else's, and a proxy has ids of its own for KILL.
            if marker.select(f"IS_USED_LOCK({self._proof})", timeout)[0] == self.main_id == self.main.greeting_id:
                with suppress(pymysql.OperationalError):  # It has just ended.
                    marker.rows(f"KILL {what} {self.main_id:d}", timeout)
            if what == "CONNECTION":  # The server frees a closed session's locks in its own time.
                marker.rows(f"DO GET_LOCK({self._proof},1),RELEASE_ALL_LOCKS()", timeout)

    def close(self, reason: str, *, holding: bool = False) -> None:
        """End both sessions. The work must have stopped.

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
            self._drop_connecting()
            if self.marker:
                self.marker.hang_up()
            if self.sentinel:
                self.sentinel.dismiss()

    def _disown(self) -> None:
        self.forked = True
        self.ended = "its session belongs to the parent process"
        self.transactions.mutex = threading.RLock()


def _hang_up_if_connected(connecting: Future[Connection]) -> None:
    if not connecting.exception():
        connecting.result().hang_up()
