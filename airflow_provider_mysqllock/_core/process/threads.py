"""Tell which threads still do the work of a lock that has ended badly. A thread cannot be killed."""

import dis
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

from airflow_provider_mysqllock._core.process import greenlets, interrupts

PREFIX = "mysqllock-"
"""The names of this package's own threads start with this."""

_LOOKS = 3
_WORKER_LOOPS = (("concurrent.futures.thread", "_worker"), ("multiprocessing.pool", "worker"))


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _place(frame: FrameType) -> tuple[str, str]:
    return frame.f_globals.get("__name__", ""), frame.f_code.co_name


def _frame_of(thread: threading.Thread) -> FrameType | None:
    return sys._current_frames().get(thread.ident or 0)


def _pool_is_busy(thread: threading.Thread) -> bool | None:
    """For a thread that serves a pool of threads or processes: whether it has work. ``None`` for any other."""
    if type(thread).__name__ == "_ExecutorManagerThread":  # That of concurrent.futures, or of joblib.
        return bool(vars(thread)["pending_work_items"])
    for depth, frame in enumerate(_stack(_frame_of(thread))):
        if _place(frame) in _WORKER_LOOPS:
            return depth > 0
        if _place(frame) == ("multiprocessing.pool", "_handle_workers"):  # It replaces the workers that we kill.
            return bool(frame.f_locals["cache"])
    return None


def _dismiss_if_waiting(thread: threading.Thread) -> bool:
    """Make a thread that waits for an event or a queue end when it wakes. True if it can then run none of its code."""
    frame = _frame_of(thread)
    if not frame or frame.f_code is not threading.Condition.wait.__code__:
        return False
    has_handler = any(
        entry.start <= caller.f_lasti < entry.end
        for caller in _stack(frame)
        if _place(caller)[0] not in ("threading", "queue")
        for entry in vars(dis.Bytecode(caller.f_code))["exception_entries"]
    )
    return not has_handler and interrupts.raise_if_still_in(thread.ident or 0, frame, SystemExit)


class Strays:
    """The threads and greenlets that a lock's work may leave running. Make one when the work begins."""

    def __init__(self) -> None:
        self._before = threading.enumerate()
        self._threads: list[threading.Thread] = []
        self._greenlets: set[Any] = set()
        self._collected: list[Any] = []
        self.stop_counting = greenlets.on_spawn(self._count_greenlet)

    def _count_greenlet(self, greenlet: Any) -> None:
        # A patched thread is a greenlet too, and is counted as a thread.
        if not any(_place(frame)[1] == "start_new_thread" for frame in _stack(sys._getframe())):
            self._greenlets.add(greenlet)
            greenlet.rawlink(self._greenlets.discard)

    def collect(self, *, daemons: bool, older_pools: bool) -> None:
        """The work's own thread is back: note the others that may belong to it.

        :param daemons: count its daemon threads, which often serve a library and never end.
        :param older_pools: count the threads of pools from before the lock, which it may have given work.
        """
        self.stop_counting()
        for thread in threading.enumerate():
            if thread is threading.current_thread() or thread.name.startswith((PREFIX, "Dummy-")):
                continue
            is_new = thread not in self._before
            if _pool_is_busy(thread) is None:
                belongs = is_new and (daemons or not thread.daemon)
            else:
                belongs = is_new or older_pools
            if belongs:
                self._threads.append(thread)
        self._collected = [*self._threads, *self._greenlets]

    def have_own_children(self, thread_id: int | None) -> bool:
        """Whether none of the processes that they have started can count as this thread's.

        The children of a thread that ends pass to another, and a greenlet has no thread of its own.
        """
        return all(
            isinstance(stray, threading.Thread) and stray.is_alive() and stray.native_id != thread_id
            for stray in self._collected
        )

    def working(self, *, dismiss: bool) -> list[str]:
        """The names of those that still work. One that has been seen to rest is not looked at again.

        :param dismiss: end those that only wait, as a progress bar's monitor does.
        """
        alive = [thread for thread in self._threads if thread.is_alive()]
        resting = {thread for thread in alive if _pool_is_busy(thread) is False}
        for _ in range(_LOOKS - 1):  # A pool's thread seems to rest for a moment between two items.
            if resting:
                time.sleep(0.01)
                resting = {thread for thread in resting if not _pool_is_busy(thread)}
        if dismiss:
            resting.update(thread for thread in alive if _pool_is_busy(thread) is None and _dismiss_if_waiting(thread))
        self._threads = [thread for thread in alive if thread not in resting]
        return [stray.name for stray in (*self._threads, *self._greenlets)]
