"""What runs under a session's locks, and how it is stopped: in order first, then by force."""

import _thread
import contextvars
import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable

from airflow_provider_mysqllock._core.process import children, interrupts
from airflow_provider_mysqllock._core.process.sentinel import Sentinel
from airflow_provider_mysqllock.errors import LockError

log = logging.getLogger(__name__)

THREAD_PREFIX = "mysqllock-"
GRACE = 0.2
"""The share of a lease that the work has to stop by itself."""
_UNGUARDED_GRACE = 4.0
_ON_KILL_HEAD_START = 0.03
_REPEATS = 2
"""Enough for an accident. In a loop that swallows every interrupt, each leaves one more item half done."""
_HURRIED_SWITCH_INTERVAL = 0.0001
_FROZEN = (
    "It held a MySQL lock and sent no heartbeat for nearly a whole lease: it was frozen, most likely in one C call "
    "that holds the GIL. Raise `lease` above the longest such call."
)

_tagger = children.Tagger()
_tagger_mutex = threading.Lock()


def _reset_in_child() -> None:
    global _tagger, _tagger_mutex
    _tagger, _tagger_mutex = children.Tagger(), threading.Lock()


os.register_at_fork(after_in_child=_reset_in_child)


def exempt(sentinel: Sentinel) -> Sentinel:
    """A sentinel that starts under another lock is no part of that lock's work."""
    with _tagger_mutex:
        _tagger.untag(sentinel.pid)
    return sentinel


class Work:
    """One thread's work, from when it asks for a session's first lock until it releases the last.

    :param force_stop: whether processes may be signalled and killed, this one too.
    :param on_kill: stops what the work runs elsewhere. It is called at most once, in a thread of its own.
    :param cancel_statement: cancels the statement that runs on the lock's session, if there is one.
    """

    def __init__(
        self,
        *,
        lease: float,
        force_stop: bool,
        on_kill: Callable[[], None] | None,
        cancel_statement: Callable[[], None],
    ) -> None:
        self.thread = threading.get_ident()
        self.force_stop = force_stop
        self.interrupt_due = False
        self.error: LockError | None = None
        """Why the work was told to stop."""
        self.strays: list[threading.Thread] = []
        """Threads that work which ended badly has left running."""
        self._grace = lease * GRACE
        self._on_kill = on_kill
        self._on_kill_thread: threading.Thread | None = None
        self._context = contextvars.copy_context()
        self._cancel_statement = cancel_statement
        self._mutex = threading.RLock()  # Re-entrant, since the SIGTERM handler takes it.
        self._sentinel: Sentinel | None = None
        self._tag = 0
        self._threads_before: list[threading.Thread] = []
        self._terminated: set[int] = set()
        self._kill_at = math.inf
        self._stopping: str | None = None
        self._running = False
        self._finishing = False
        self._repeats = 0

    def begin(self, sentinel: Sentinel | None, deadline: float) -> None:
        """The lock is ours: from here on, what this process starts belongs to the work."""
        with self._mutex:
            if sentinel:
                with _tagger_mutex:
                    self._tag = _tagger.begin(self)
                self._threads_before = threading.enumerate()
            self._sentinel, self._running = sentinel, True
            self.renew(deadline)

    def renew(self, deadline: float) -> None:
        with self._mutex:
            if not self._stopping:
                self._order_kill(deadline)

    def terminate(self) -> None:
        self._on_kill = None  # The SIGTERM handler that was there before ours calls it.
        self.stop(LockError("Stopped by SIGTERM while holding or waiting for a MySQL lock."))

    def stop(self, error: LockError, *, unguarded: bool = False) -> None:
        """Start stopping the work. Any thread or signal handler may call this.

        :param unguarded: both sessions are gone, so nothing keeps the next holder out.
        """
        with self._mutex:
            first = self.error is None and not self._finishing
            self.error = self.error or error
            switch_interval = sys.getswitchinterval()
            if first:  # Work that computes would keep the GIL for 5 ms at each step on the way to its interrupt.
                sys.setswitchinterval(_HURRIED_SWITCH_INTERVAL)
            self._start_grace(str(self.error), min(self._grace, _UNGUARDED_GRACE) if unguarded else self._grace)
            if first:
                # Not threading.Thread, whose locks the interrupted code may hold.
                _thread.start_new_thread(self._stop_in_order, (switch_interval,))
        if unguarded:
            self._signal_children(signal.SIGKILL)

    def interrupt_again(self) -> None:
        time.sleep(min(1, self._grace / 4))  # The work may be on its way to the release, through a `finally`.
        with self._mutex:
            if self._finishing or self._repeats == _REPEATS:
                return
            self._repeats += 1
            self.interrupt_due = True
        self._signal_until_interrupted(math.inf)

    def finish(self, *, failed: bool, aborted: bool) -> None:
        """The work's thread is back. If it ended badly, stop what it left.

        :param failed: the processes that it started must not outlive the lock.
        :param aborted: it was cut short from outside, by a timeout say, so ``on_kill`` is due as well.
        """
        with self._mutex:
            self._finishing, self.interrupt_due = True, False
        interrupts.unregister(self)
        if not (self._running and (self.error or failed or aborted)):
            return
        try:
            with self._mutex:
                self._start_grace("It held a MySQL lock and its work was cut short.", self._grace)
            if self.error or aborted:
                self._call_on_kill(self._kill_at - time.monotonic())
            self._signal_children(signal.SIGTERM)
            # The children's time ends just before our own, so that the task can still fail in order.
            children.wait(self._tag, os.getpid(), self._kill_at - min(1, self._grace / 4))
        finally:  # A timeout that strikes meanwhile takes away their grace, not their end.
            if self._sentinel:
                self._end_by_force()

    def _end_by_force(self) -> None:
        self.strays = [
            thread
            for thread in threading.enumerate()
            if thread not in self._threads_before
            and thread is not threading.current_thread()
            and not thread.name.startswith((THREAD_PREFIX, "Dummy-"))
        ]
        children.wait(self._tag, os.getpid(), self._kill_at, kill=True)
        with self._mutex:
            if not self.error:
                self._stopping = None
                self._order_kill(time.monotonic() + 3 * self._grace)
            elif self.strays:
                names = ", ".join(thread.name for thread in self.strays)
                self._start_grace(f"{self.error} Threads started under the lock went on: {names}.", self._grace)

    def end(self) -> None:
        """Nothing of the work runs any more. A timeout may cut any step short, so each is safe to repeat."""
        interrupts.unregister(self)
        with self._mutex:
            if self._sentinel:
                self._sentinel.order(0, 0, "")
            self._sentinel, self._tag = None, 0
            with _tagger_mutex:
                _tagger.end(self)

    def _start_grace(self, reason: str, seconds: float) -> None:
        self._stopping = f"{reason} The work did not stop in time."
        self._order_kill(min(self._kill_at, time.monotonic() + seconds))

    def _order_kill(self, deadline: float) -> None:
        self._kill_at = deadline
        if self._sentinel:
            self._sentinel.order(deadline, self._tag, self._stopping or _FROZEN)

    def _stop_in_order(self, switch_interval: float) -> None:
        if self._running:
            self._call_on_kill(_ON_KILL_HEAD_START)
        with self._mutex:
            self.interrupt_due = not self._finishing
        # A shielded frame or a C call puts the interrupt off. The rest must not wait for it.
        self._signal_until_interrupted(time.monotonic() + 0.05)
        if switch_interval > 2 * _HURRIED_SWITCH_INTERVAL:  # Or another lock's stop hurried first, and restores it.
            sys.setswitchinterval(switch_interval)
        self._signal_children(signal.SIGTERM)
        self._cancel_statement()
        if self.interrupt_due:
            log.error("%s Stopping the work.", self.error)
            self._signal_until_interrupted(math.inf)

    def _signal_until_interrupted(self, until: float) -> None:
        pause = 0.001
        while self.interrupt_due and time.monotonic() < until:
            with self._mutex:
                if self.interrupt_due:
                    interrupts.signal_thread(self)
            time.sleep(pause)
            pause = min(2 * pause, 0.02)

    def _call_on_kill(self, wait: float) -> None:
        with self._mutex:
            on_kill, self._on_kill = self._on_kill, None
            if on_kill:
                self._on_kill_thread = threading.Thread(
                    target=self._context.run,
                    args=(_log_failure, on_kill),
                    name=f"{THREAD_PREFIX}on-kill",
                    daemon=True,
                )
                self._on_kill_thread.start()
        if self._on_kill_thread:
            self._on_kill_thread.join(max(0, wait))

    def _signal_children(self, signum: int) -> None:
        found = children.find(tag := self._tag, os.getpid())
        with self._mutex:
            if tag == self._tag:  # Or the work has ended meanwhile, and these may be a later lock's.
                children.send(found if signum == signal.SIGKILL else found - self._terminated, signum)
                self._terminated |= found


def _log_failure(on_kill: Callable[[], None]) -> None:
    try:
        on_kill()
    except Exception:
        log.exception("on_kill() failed, so work that runs elsewhere may go on without the lock.")
