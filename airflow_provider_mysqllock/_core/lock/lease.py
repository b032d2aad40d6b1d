"""Keep both connections alive, and notice when one is not.

The server ends a connection that is idle for a lease. Counted from when the last good heartbeat was sent, we give up
at 0.7 of a lease and the sentinel kills at 0.9, so the work stops before the server frees the lock.

A silent server may have been replaced by another, where work starts after ``failover_delay``. So while work runs, the
same shares apply to that delay, if it is shorter than the lease: a request goes out every 0.1, we give up when it has
had no answer for 0.6, and the work is killed 0.2 later. A stall of half of the delay is thus tolerated. Only a request
that has been sent counts, so a holder that is too busy to send one does not take its server for silent.
"""

import select
import socket
import threading
import time
from collections.abc import Callable, Sized
from contextlib import suppress
from functools import partial
from typing import Protocol

import pymysql

from airflow_provider_mysqllock._core.mysql.connection import Connection
from airflow_provider_mysqllock._core.process import forks, greenlets, interrupts
from airflow_provider_mysqllock._core.process.sentinel import Sentinel
from airflow_provider_mysqllock._core.process.sentinel_main import PEER_CLOSED
from airflow_provider_mysqllock._core.process.work import GRACE, THREAD_PREFIX, Work

GIVE_UP = 0.7
KILL = 0.9
_NO_ANSWER = 0.6
_UNGUARDED_GRACE = 4.0
"""The most seconds that the work gets to stop once nothing keeps the next holder out."""
_CLOSE_WATCH = 0.05
"""Seconds between checks while a loss would not show on the sockets."""
_PROMPT = 0.05
"""How long an answer may take before the sentinel is told that one is owed."""
_MUTEX_TRIES = 20
_SILENT = "stopped answering"


def heartbeat_interval(lease: float) -> float:
    return min(10, lease / 10)


class Leased(Protocol):
    """What a lease needs of its session."""

    main: Connection
    marker: Connection | None
    sentinel: Sentinel | None
    work: Work | None

    @property
    def claims(self) -> Sized: ...

    def needs_close_watch(self) -> bool:
        """Whether a loss might not show on the sockets, so that only frequent checks would find it."""

    def check(self, timeout: float) -> None:
        """Ask, on the marker's connection, whether the locks still hold; call ``lose`` if not."""

    def lose(self, reason: str, *, unguarded: bool = False) -> None: ...


class Lease:
    """A thread that sends the heartbeats. It goes on after a loss, so that a surviving connection keeps others out."""

    def __init__(self, session: Leased, seconds: float, failover_delay: float) -> None:
        self._session = session
        self._seconds = seconds
        self._silence = min(failover_delay or seconds, seconds)
        self._interval = heartbeat_interval(seconds)
        self._check_interval = min(1, self._silence / 10)
        self._renewed_at = self._due = time.monotonic()
        self._closed: set[object] = set()
        self._silent: set[object] = set()
        self._ending = False
        self._wakeup_reader, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        forks.on_fork(self, Lease._close_wakeup)
        self._thread = threading.Thread(target=self._run, name=f"{THREAD_PREFIX}lease", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def start_sentinel(self, main: Connection, marker: Connection) -> Sentinel:
        assert self._thread.native_id
        return Sentinel(
            main.socket.fileno(),
            marker.socket.fileno(),
            heartbeat_thread=self._thread.native_id,
            lease=self._seconds,
            main_grace=GRACE * self._seconds,
            marker_grace=GRACE * self._silence,
            unguarded_grace=self.grace(unguarded=True),
            overdue=1.5 * self._check_interval,
            # The kernel's probes are a second apart, and one must get through after the longest tolerated stall.
            probe_timeout=max(_NO_ANSWER * self._silence, self._silence / 2 + 2),
        )

    def begin(self, work: Work, confirmed_at: float) -> None:
        """Put work under the lease. Both connections were in use at ``confirmed_at`` or later."""
        sentinel = self._session.sentinel if work.force_stop else None
        work.begin(sentinel, confirmed_at + KILL * self._seconds, time.monotonic() + self._check_interval)

    @property
    def release_timeout(self) -> float:
        """How long a release waits for an answer. By then a standby may have taken over."""
        return GIVE_UP * self._silence

    def grace(self, *, unguarded: bool) -> float:
        """How long the work has to stop by itself after a loss."""
        if unguarded:
            return min(GRACE * self._silence, _UNGUARDED_GRACE)
        # Without the marker's connection we could not tell if a failover followed.
        marker = self._session.marker
        return GRACE * (self._silence if self._silent or (marker and marker.fault) else self._seconds)

    def wake(self) -> None:
        """Have the thread look again at what it has to watch."""
        with suppress(OSError):
            self._wakeup.send(b".")

    def end(self, hang_up: Callable[[], None]) -> None:
        self._ending = True
        self.wake()
        try:
            hang_up()  # This also ends a heartbeat that waits for a silent server.
        finally:
            if self._thread.is_alive() and self._thread is not threading.current_thread():
                self._thread.join()
            self._close_wakeup()

    def _close_wakeup(self) -> None:
        self._wakeup_reader.close()
        self._wakeup.close()

    def _run(self) -> None:
        beat_at = checked_at = self._renewed_at
        try:
            while not self._ending:
                pause = _CLOSE_WATCH if self._session.needs_close_watch() else self._check_interval
                self._due = min(beat_at + self._interval, checked_at + pause)
                self._watch()
                if (now := time.monotonic()) >= self._due and not self._ending:
                    checked_at = now
                    if full := now >= beat_at + self._interval:
                        beat_at = now
                    if full or self._session.claims:
                        self._beat(now, full=full)
        except Exception as error:
            self._lose(f"the heartbeat failed ({error!r})", unguarded=True)

    def _watch(self) -> None:
        """Until the next check is due, wait for a connection or the sentinel to end."""
        session = self._session
        watched: dict[int, Connection | Sentinel] = {
            conn.socket.fileno(): conn for conn in (session.main, session.marker) if conn
        }
        if session.sentinel:
            watched[session.sentinel.pipe.fileno()] = session.sentinel
        masks = {fd: PEER_CLOSED for fd, peer in watched.items() if peer not in self._closed | self._silent}
        ready = greenlets.poll({**masks, self._wakeup_reader.fileno(): select.POLLIN}, self._due - time.monotonic())
        ended = [watched[fd] for fd in ready if fd in watched]
        if self._ending:
            return
        self._ask_for_the_gil_if_late()
        if len(ended) < len(ready):
            self._wakeup_reader.recv(4096)
        self._closed.update(ended)
        for peer in ended:
            if isinstance(peer, Connection):
                self._lose_connection(peer, "was closed")
            else:
                self._lose("the sentinel process, which stops the work if its holder dies, has ended")

    def _ask_for_the_gil_if_late(self) -> None:
        """Have the main thread pause for a late heartbeat. If there is a sentinel, it sees to that instead."""
        if self._session.claims and not self._session.sentinel and time.monotonic() > self._due + self._interval / 2:
            interrupts.ask_for_the_gil()

    def _beat(self, sent_at: float, *, full: bool) -> None:
        """Check the locks. A full beat keeps the main connection alive too, and so renews the lease."""
        main, marker = self._session.main, self._session.marker
        # While the user's statement runs, the main connection is not idle, and the marker's vouches for it.
        if full and main.mutex.acquire(timeout=0.005):
            self._exchange(main, main.heartbeat)
        if marker and not (marker.fault and marker in self._silent | self._closed):
            # In many tries, so that a freeze of this process uses up only one of them.
            timeout = (self._give_up_at(sent_at) - sent_at) / _MUTEX_TRIES
            if any(marker.mutex.acquire(timeout=timeout) for _ in range(_MUTEX_TRIES)):
                self._exchange(marker, self._session.check)
            else:
                self._lose_connection(marker, _SILENT)
        renewed = full and not (main.fault or (marker and marker.fault))
        if renewed:
            self._renewed_at = sent_at
        if work := self._session.work:
            work.renew(sent_at + KILL * self._seconds if renewed else None, sent_at + self._check_interval)

    def _give_up_at(self, sent_at: float) -> float:
        """When a request that was sent at this time counts as unanswered."""
        for_failover = sent_at + _NO_ANSWER * (self._silence if self._session.claims else self._seconds)
        # Once one connection has closed, the lease is never renewed. Keep the other for as long as it answers.
        if self._closed and not self._silent:
            return for_failover
        # After a long freeze there is no time left, but the server is still worth one request.
        return min(for_failover, max(self._renewed_at + GIVE_UP * self._seconds, sent_at + self._seconds / 20))

    def _exchange(self, conn: Connection, exchange: Callable[[float], None]) -> None:
        """Send a heartbeat on a connection whose mutex we have taken, and give the mutex back."""
        try:
            conn.await_answer = partial(self._await_answer, conn)
            exchange(conn.answer_timeout)
        except pymysql.Error as error:
            if conn.fault or not conn.open:
                self._lose_connection(conn, conn.fault or "was closed")
            elif conn is self._session.marker:
                self._lose(f"the server would not confirm it ({error})")
        finally:
            conn.await_answer = None
            conn.mutex.release()

    def _await_answer(self, conn: Connection) -> None:
        """Wait until the answer has come, without reading it, so that the sentinel can see it too."""
        sent_at, fd = time.monotonic(), conn.socket.fileno()
        self._ask_for_the_gil_if_late()
        if greenlets.poll({fd: select.POLLIN}, _PROMPT):
            return
        told = None
        try:
            while (left := self._give_up_at(sent_at) - time.monotonic()) > 0:
                if not told and self._session.claims and (told := self._session.work):
                    told.expect_answer((fd, sent_at + (_NO_ANSWER + GRACE) * self._silence))
                if greenlets.poll({fd: select.POLLIN}, min(left, self._check_interval)):  # Work may begin meanwhile.
                    return
            if not greenlets.poll({fd: select.POLLIN}, 0):
                self._lose_connection(conn, _SILENT)
                raise pymysql.OperationalError(2013, f"The MySQL server {_SILENT}")
        finally:
            if told:
                told.expect_answer(None)

    def _lose_connection(self, conn: Connection, fault: str) -> None:
        main = self._session.main
        conn.fault = conn.fault or fault
        if fault == _SILENT:
            self._silent.add(conn)
            if main.in_statement:  # Its statement would wait for ever for the silent server.
                self._silent.add(main)
                main.sever(fault)
        elif fault == "was closed":
            self._closed.add(conn)
        self._lose(f"its MySQL session {fault}" if conn is main else f"its marker's MySQL session {fault}")

    def _lose(self, reason: str, *, unguarded: bool = False) -> None:
        if not self._ending:
            session = self._session
            session.lose(reason, unguarded=unguarded or {session.main, session.marker} <= self._closed)
