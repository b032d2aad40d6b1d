"""What runs under a session's locks, and how it is stopped: in order first, then by force."""

import _thread
import contextvars
import logging
import math
import signal
import threading
import time
from collections.abc import Callable

from airflow_provider_mysqllock._core.process import children, greenlets, interrupts, tagging, threads
from airflow_provider_mysqllock._core.process.children import Children
from airflow_provider_mysqllock._core.process.mutex import Mutex
from airflow_provider_mysqllock._core.process.sentinel import Sentinel
from airflow_provider_mysqllock.errors import LockError

log = logging.getLogger(__name__)

THREAD_PREFIX = threads.PREFIX
GRACE = 0.2
"""The share of a lease that the work has to stop by itself."""
_ON_KILL_HEAD_START = 0.03
"""How long ``on_kill`` runs before the work is interrupted."""
_REPEATS = 2
"""How many times a swallowed interrupt is raised again. In a loop that swallows them all, each spoils one item."""
_LONGEST_PAUSE = 1.0
"""How long the main thread waits for a late heartbeat."""
_STRAY_POLL = 0.05
_FROZEN = (
    "It held a MySQL lock and sent no heartbeat for nearly a whole lease: it was frozen, most likely in one C call "
    "that holds the GIL. Raise `lease` above the longest such call."
)


class Work:
    """One thread's work, from when it asks for a session's first lock until it releases the last.

    :param force_stop: whether processes may be signalled and killed, this one too.
    :param on_kill: stops what the work runs elsewhere. It is called at most once, in a thread of its own.
    :param cancel_statement: cancels the statement that runs on the main connection, if there is one.
    """

    def __init__(
        self,
        *,
        lease: float,
        force_stop: bool,
        on_kill: Callable[[], None] | None,
        cancel_statement: Callable[[], None],
    ) -> None:
        self.thread = threading.current_thread()
        self.os_thread = greenlets.os_thread()
        self.greenlet = greenlets.current()
        self.force_stop = force_stop
        self.interrupt_due = False
        self.error: LockError | None = None
        """Why the work was told to stop."""
        self.has_strays = False
        """Whether it ended badly, and left threads running."""
        self._grace = lease * GRACE
        self._on_kill = on_kill
        self._on_kill_thread: threading.Thread | None = None
        self._context = contextvars.copy_context()
        self._cancel_statement = cancel_statement
        self._mutex = Mutex()  # Re-entrant, since the SIGTERM handler takes it.
        self._sentinel: Sentinel | None = None
        self._tag = 0
        self._strays: threads.Strays | None = None
        self._terminated: set[int] = set()
        self._kill_at = math.inf
        self._unanswered: tuple[int, float] | None = None
        self._heartbeat_due = math.inf
        self._stopping: str | None = None
        self._interrupt_is_coming = False
        self._running = False
        self._finishing = False
        self._whole_task = False
        self._repeats = 0

    def begin(self, sentinel: Sentinel | None, deadline: float, heartbeat_due: float) -> None:
        """The lock is ours: from here on, what this process starts belongs to the work. See :meth:`renew`."""
        with self._mutex:
            if sentinel:
                self._tag = tagging.begin(self)
                self._strays = threads.Strays()
            self._sentinel, self._running = sentinel, True
            self.renew(deadline, heartbeat_due)

    def nest(self) -> int:
        """Another lock is ours. Return the tag of the processes that are started from here on."""
        with self._mutex:
            return self._tag and tagging.begin(self)

    def renew(self, deadline: float | None, heartbeat_due: float) -> None:
        """A heartbeat has ended.

        :param deadline: when to kill the work if no other heartbeat comes. ``None`` keeps the last deadline.
        """
        with self._mutex:
            self._heartbeat_due = heartbeat_due
            self._order_kill(self._kill_at if deadline is None or self._stopping else deadline)

    def expect_answer(self, unanswered: tuple[int, float] | None) -> None:
        """Have the work killed at a time unless a socket turns readable first. ``None`` takes that back."""
        with self._mutex:
            self._unanswered = unanswered
            self._order_kill(self._kill_at)

    def wait_for_heartbeat(self) -> bool:
        """In a signal handler: leave the GIL to our threads if they are behind. Tell whether they were.

        A heartbeat needs the GIL many times, and work that makes one long C call after another gives it up only once
        after each.
        """
        until, waited = time.monotonic() + _LONGEST_PAUSE, False
        if threading.current_thread().name.startswith(THREAD_PREFIX):  # Under gevent, a handler can run in ours.
            return False
        while self._running and not self.interrupt_due and (now := time.monotonic()) < until:
            if now < self._heartbeat_due and not self._interrupt_is_coming:
                break
            time.sleep(0.001)
            waited = True
        return waited

    def terminate(self) -> None:
        self._on_kill = None  # The SIGTERM handler that was there before ours calls it.
        self.stop(LockError("Stopped by SIGTERM while holding or waiting for a MySQL lock."))

    def stop(self, error: LockError, *, grace: float = math.inf, unguarded: bool = False) -> None:
        """Start stopping the work. Any thread or signal handler may call this.

        :param grace: seconds until the work is killed, if that is to be sooner than usual.
        :param unguarded: nothing keeps the next holder out any more, so kill the children at once.
        """
        with self._mutex:
            first = self.error is None and not self._finishing
            self.error = self.error or error
            self._interrupt_is_coming |= first
            if first and threading.current_thread() is not threading.main_thread():
                interrupts.ask_for_the_gil()  # Or work that computes would keep it for 5 ms at each of our steps.
            self._start_grace(str(self.error), min(self._grace, grace))
            if first:
                # Not threading.Thread, whose locks the interrupted code may hold.
                _thread.start_new_thread(self._stop_in_order, ())
        if unguarded:
            self._signal_children(self._all_children(), signal.SIGKILL)

    def interrupt_again(self) -> None:
        time.sleep(self._margin)  # The work may be on its way to the release, through a `finally`.
        with self._mutex:
            if self._finishing or self._repeats == _REPEATS:
                return
            self._repeats += 1
            self.interrupt_due = True
        self._signal_until_interrupted(math.inf)

    def finish(self, *, failed: bool, aborted: bool, whole_task: bool = False) -> None:
        """The work's thread is back. If it ended badly, stop what it left.

        :param failed: it raised an error, so the processes that it started must not outlive the lock.
        :param aborted: it was cut short from outside, by a timeout say, so ``on_kill`` is due as well.
        :param whole_task: this process does nothing else, and will soon exit.
        """
        with self._mutex:
            self._finishing, self.interrupt_due, self._whole_task = True, False, whole_task
        interrupts.unregister(self)
        if not (self._running and (self.error or failed or aborted)):
            return
        # After an ordinary error in a block, the process goes on. Its pools and its other threads must be left whole.
        everything = bool(self.error or aborted or whole_task)
        alone = self._is_alone()
        try:
            if everything:
                self._stop_children(self._all_children(), on_kill=bool(self.error or aborted))
            else:
                self.stop_children(self._tag)
        finally:
            if self._strays and (everything or alone):
                self._strays.collect(daemons=everything, older_pools=alone)
                self.has_strays = self._strays_work()

    def stop_children(self, tag: int) -> None:
        """Stop the processes that a block started, after an ordinary error in it."""
        self._stop_children(tagging.children(tag, borrowed=False, this_thread=not self._is_alone()), on_kill=False)

    def outlast_strays(self) -> None:
        """Wait until the threads that the work left have stopped."""
        latest = tagging.latest()
        while self._strays_work():
            time.sleep(_STRAY_POLL)
        # They may have started more processes. But once another lock has been taken, those may be its own.
        if self.error and latest == tagging.latest():
            self._all_children().wait(self._kill_at, kill=True)

    def end(self) -> None:
        """Nothing of the work runs any more. A timeout may cut any step short, so each is safe to repeat."""
        interrupts.unregister(self)
        with self._mutex:
            if self._sentinel:
                self._sentinel.order(0, 0, "")
            if self._strays:
                self._strays.stop_counting()
            self._sentinel, self._tag = None, 0
            tagging.end(self)

    @property
    def _margin(self) -> float:
        """The time that we leave ourselves to act before the work is killed."""
        return min(1, self._grace / 4)

    def _is_alone(self) -> bool:
        """Whether the process's other threads can be taken to work for this one."""
        return self.thread is threading.main_thread() and all(
            other.thread is self.thread for other in interrupts.targets
        )

    def _all_children(self) -> Children:
        return tagging.children(self._tag, borrowed=True, not_work=self._started_after_the_block)

    def _started_after_the_block(self) -> set[int]:
        """While strays keep the lock, the work's own thread has gone on. Its earlier children have been stopped."""
        if not (self.has_strays and self._strays):
            return set()
        found = children.started_by(self.thread.native_id)
        return found if self._strays.have_own_children(self.thread.native_id) else set()

    def _stop_children(self, group: Children, *, on_kill: bool) -> None:
        until = self._kill_at if self._stopping else time.monotonic() + self._grace
        try:
            if on_kill:
                self._call_on_kill(until - time.monotonic())
            if self._signal_children(group, signal.SIGTERM):
                # Kill them a little before the sentinel would kill us, so that the task can still fail in order.
                group.wait(until - self._margin)
        finally:  # If execution_timeout fires during this wait, still kill the children.
            if not group.wait(until, kill=True):
                log.error("Processes %s were started under a MySQL lock, and could not be killed.", group.find())
            if self._tag and children.are_hidden():
                log.warning(
                    "/proc hides other users' processes here (hidepid). If the work under this MySQL lock started "
                    "any, with sudo for example, they were not found, and may go on."
                )

    def _strays_work(self) -> bool:
        assert self._strays
        # A task's callbacks may need a library's waiting thread, so there it is spared for as long as it can be.
        last_chance = time.monotonic() > self._kill_at - 2 * self._margin
        names = self._strays.working(dismiss=bool(self.error) and (last_chance or not self._whole_task))
        with self._mutex:
            if names and self.error and not self.has_strays:
                self._start_grace(f"{self.error} Threads of the work went on: {', '.join(names)}.", self._grace)
        return bool(names)

    def _start_grace(self, reason: str, seconds: float) -> None:
        self._stopping = f"{reason} The work did not stop in time."
        self._order_kill(min(self._kill_at, time.monotonic() + seconds))

    def _order_kill(self, deadline: float) -> None:
        self._kill_at = deadline
        if self._sentinel:
            self._sentinel.order(deadline, self._tag, self._stopping or _FROZEN, self._unanswered)

    def _stop_in_order(self) -> None:
        if self._running:
            self._call_on_kill(_ON_KILL_HEAD_START)
        with self._mutex:
            self.interrupt_due, self._interrupt_is_coming = not self._finishing, False
        # A shielded frame or a C call puts the interrupt off. The rest must not wait for it.
        self._signal_until_interrupted(time.monotonic() + 0.05)
        self._signal_children(self._all_children(), signal.SIGTERM)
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

    def _signal_children(self, group: Children, signum: int) -> bool:
        """Send a signal, but SIGTERM only once to each process. Tell whether there are any."""
        found = group.find()
        with self._mutex:
            if self._tag:  # If the work has ended meanwhile, these may be a later lock's.
                children.send(found if signum == signal.SIGKILL else found - self._terminated, signum)
                self._terminated |= found
        return bool(found)


def _log_failure(on_kill: Callable[[], None]) -> None:
    try:
        on_kill()
    except Exception:
        log.exception("on_kill() failed, so work that runs elsewhere may go on without the lock.")
