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

from airflow_provider_mysqllock._core import forks
from airflow_provider_mysqllock._core.sentinel import Sentinel
from airflow_provider_mysqllock._core.wire import Wire
from airflow_provider_mysqllock._core.work import THREAD_PREFIX

GIVE_UP = 0.7
KILL = 0.9
_CLOSE_WATCH = 0.05
# Only the peer's close sets this. An answer to the user's own query does not.
_PEER_CLOSED = getattr(select, "POLLRDHUP", select.POLLHUP)


def heartbeat_interval(lease: float) -> float:
    return min(10, lease / 10)


class Leased(Protocol):
    main: Wire
    marker: Wire | None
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
        self._alarm, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        forks.on_fork(self, Lease._close_bell)
        self._thread = threading.Thread(target=self._run, name=f"{THREAD_PREFIX}lease", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        """Have the thread look again at what it has to watch."""
        with suppress(OSError):
            self._bell.send(b".")

    def end(self, hang_up: Callable[[], None]) -> None:
        self._ending = True
        self.wake()
        try:
            hang_up()  # This also ends a heartbeat that waits for a silent server.
        finally:
            if self._thread.is_alive() and self._thread is not threading.current_thread():
                self._thread.join()
            self._close_bell()

    def _close_bell(self) -> None:
        self._alarm.close()
        self._bell.close()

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
        watched: dict[int, Wire | Sentinel] = {
            wire.socket.fileno(): wire for wire in (session.main, session.marker) if wire
        }
        if session.sentinel:
            watched[session.sentinel.pipe.fileno()] = session.sentinel
        poll = select.poll()
        poll.register(self._alarm, select.POLLIN)
        for fd, peer in watched.items():
            if peer not in self._closed and peer not in self._silent:
                poll.register(fd, _PEER_CLOSED)
        events = poll.poll(max(0, until - time.monotonic()) * 1000)
        ended = [watched[fd] for fd, _ in events if fd in watched]
        if self._ending:
            return
        if len(ended) < len(events):
            self._alarm.recv(4096)
        self._closed.update(ended)
        for peer in ended:
            if isinstance(peer, Wire):
                self._lose_wire(peer, "was closed")
            else:
                self._lose("the sentinel process, which stops the work if its holder dies, has ended")

    def _beat(self, sent_at: float, *, full: bool) -> None:
        main, marker = self._session.main, self._session.marker
        # While the user's statement runs the session is not idle, and the marker's session vouches for it.
        if full and main.turn.acquire(timeout=0.005):
            self._exchange(main, main.heartbeat)
        if marker:
            if marker.turn.acquire(timeout=self._patience()):
                self._exchange(marker, self._session.check)
            else:
                self._lose_wire(marker, "stopped answering")
        if full and not (main.fault or (marker and marker.fault)):
            self._renewed_at = sent_at
            self._session.renew(sent_at + KILL * self._seconds)

    def _patience(self) -> float:
        # After a long freeze there is no time left, but the server is still worth one question.
        return max(self._renewed_at + GIVE_UP * self._seconds - time.monotonic(), self._seconds / 20)

    def _exchange(self, wire: Wire, exchange: Callable[[float], None]) -> None:
        """Send a heartbeat on a wire whose turn we have taken, and give the turn back."""
        # Once one session is lost there is no deadline left to meet: the other is kept for as long as it answers.
        lost = self._closed or self._silent
        try:
            exchange(GIVE_UP * self._seconds if lost and not self._silent else self._patience())
        except pymysql.Error as error:
            if wire.fault or not wire.open:
                self._lose_wire(wire, wire.fault or "was closed")
            elif wire is self._session.marker:
                self._lose(f"the server would not confirm it ({error})")
        finally:
            wire.turn.release()

    def _lose_wire(self, wire: Wire, fault: str) -> None:
        if fault == "stopped answering":
            self._silent.add(wire)
            wire.sever(fault)
            # A statement in flight on the other session would wait for ever.
            if self._session.main.in_statement:
                self._silent.add(self._session.main)
                self._session.main.sever(fault)
        else:
            wire.fault = wire.fault or fault
        which = "its MySQL session" if wire is self._session.main else "its marker's MySQL session"
        self._lose(f"{which} {fault}")

    def _lose(self, reason: str) -> None:
        if not self._ending:
            session = self._session
            session.lose(reason, unguarded=session.main in self._closed and session.marker in self._closed)
