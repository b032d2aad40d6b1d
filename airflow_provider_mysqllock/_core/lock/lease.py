"""Keep both sessions alive, and notice when one is not.

The server ends a session that is idle for a lease. Counted from when the last good heartbeat was sent, we give
up at 0.7 of a lease and the sentinel kills at 0.9, so the work stops before the server frees the lock. A stall
of half a lease ends by 0.6.
"""

import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import pymysql

from airflow_provider_mysqllock._core.mysql.connection import Connection
from airflow_provider_mysqllock._core.process import forks
from airflow_provider_mysqllock._core.process.sentinel import Sentinel
from airflow_provider_mysqllock._core.process.work import THREAD_PREFIX

GIVE_UP = 0.7
KILL = 0.9
_CLOSE_WATCH = 0.05
# Only the peer's close sets this. An answer to the user's own query does not.
_PEER_CLOSED = getattr(select, "POLLRDHUP", select.POLLHUP)


def heartbeat_interval(lease: float) -> float:
    return min(10, lease / 10)


class Leased(Protocol):
    main: Connection
    marker: Connection | None
    sentinel: Sentinel | None

    def needs_close_watch(self) -> bool:
        """Whether a loss might not show on the sockets, so that only frequent checks would find it."""

    def check(self, timeout: float) -> None:
        """Ask, on the marker's session, whether the locks still hold; call ``lose`` if not."""

    def renew(self, deadline: float) -> None: ...

    def lose(self, reason: str, *, unguarded: bool = False) -> None: ...


class Lease:
    """A thread that sends the heartbeats. After a loss it goes on, so that the surviving session keeps others out."""

    def __init__(self, session: Leased, seconds: float) -> None:
        self._session = session
        self._seconds = seconds
        self._interval = heartbeat_interval(seconds)
        self._renewed_at = time.monotonic()
        self._closed: set[object] = set()
        self._silent: set[object] = set()
        self._ending = False
        self._wakeup_reader, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        forks.on_fork(self, Lease._close_wakeup)
        self._thread = threading.Thread(target=self._run, name=f"{THREAD_PREFIX}lease", daemon=True)

    def start(self) -> None:
        self._thread.start()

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
                due = beat_at + self._interval
                check_due = min(due, checked_at + _CLOSE_WATCH) if self._session.needs_close_watch() else due
                self._watch(check_due)
                if (now := time.monotonic()) >= check_due and not self._ending:
                    checked_at = now
                    if now >= due:
                        beat_at = now
                    self._beat(now, full=now >= due)
        except Exception as error:
            self._lose(f"the heartbeat failed ({error!r})")

    def _watch(self, until: float) -> None:
        session = self._session
        watched: dict[int, Connection | Sentinel] = {
            conn.socket.fileno(): conn for conn in (session.main, session.marker) if conn
        }
        if session.sentinel:
            watched[session.sentinel.pipe.fileno()] = session.sentinel
        poll = select.poll()
        poll.register(self._wakeup_reader, select.POLLIN)
        for fd, peer in watched.items():
            if peer not in self._closed and peer not in self._silent:
                poll.register(fd, _PEER_CLOSED)
        events = poll.poll(max(0, until - time.monotonic()) * 1000)
        ended = [watched[fd] for fd, _ in events if fd in watched]
        if self._ending:
            return
        if len(ended) < len(events):
            self._wakeup_reader.recv(4096)
        self._closed.update(ended)
        for peer in ended:
            if isinstance(peer, Connection):
                self._lose_connection(peer, "was closed")
            else:
                self._lose("the sentinel process, which stops the work if its holder dies, has ended")

    def _beat(self, sent_at: float, *, full: bool) -> None:
        main, marker = self._session.main, self._session.marker
        # While the user's statement runs the session is not idle, and the marker's session vouches for it.
        if full and main.mutex.acquire(timeout=0.005):
            self._exchange(main, main.heartbeat)
        if marker:
            if marker.mutex.acquire(timeout=self._answer_timeout()):
                self._exchange(marker, self._session.check)
            else:
                self._lose_connection(marker, "stopped answering")
        if full and not (main.fault or (marker and marker.fault)):
            self._renewed_at = sent_at
            self._session.renew(sent_at + KILL * self._seconds)

    def _answer_timeout(self) -> float:
        # After a long freeze there is no time left, but the server is still worth one question.
        return max(self._renewed_at + GIVE_UP * self._seconds - time.monotonic(), self._seconds / 20)

    def _exchange(self, conn: Connection, exchange: Callable[[float], None]) -> None:
        """Send a heartbeat on a connection whose turn we have taken, and give the turn back."""
        # Once one session is lost there is no deadline left to meet: the other is kept for as long as it answers.
        lost = self._closed or self._silent
        try:
            exchange(GIVE_UP * self._seconds if lost and not self._silent else self._answer_timeout())
        except pymysql.Error as error:
            if conn.fault or not conn.open:
                self._lose_connection(conn, conn.fault or "was closed")
            elif conn is self._session.marker:
                self._lose(f"the server would not confirm it ({error})")
        finally:
            conn.mutex.release()

    def _lose_connection(self, conn: Connection, fault: str) -> None:
        if fault == "stopped answering":
            self._silent.add(conn)
            conn.sever(fault)
            # A statement in flight on the other session would wait for ever.
            if self._session.main.in_statement:
                self._silent.add(self._session.main)
                self._session.main.sever(fault)
        else:
            conn.fault = conn.fault or fault
        which = "its MySQL session" if conn is self._session.main else "its marker's MySQL session"
        self._lose(f"{which} {fault}")

    def _lose(self, reason: str) -> None:
        if not self._ending:
            session = self._session
            session.lose(reason, unguarded=session.main in self._closed and session.marker in self._closed)
