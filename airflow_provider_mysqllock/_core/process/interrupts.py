"""Raise an exception in a thread that is doing something else, but never inside our own bookkeeping."""

import _thread
import ctypes
import operator
import os
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from itertools import compress
from types import CodeType, FrameType
from typing import Any, Protocol

from airflow_provider_mysqllock._core.process import greenlets
from airflow_provider_mysqllock._core.process.sentinel_main import SIGNAL
from airflow_provider_mysqllock.errors import LockError


class Target(Protocol):
    """What this module needs of a lock's work. ``work.Work`` describes each part."""

    thread: threading.Thread
    os_thread: int
    greenlet: Any
    force_stop: bool
    interrupt_due: bool
    error: LockError | None

    def terminate(self) -> None: ...

    def interrupt_again(self) -> None: ...

    def wait_for_heartbeat(self) -> bool: ...


_shields: dict[CodeType, bool] = {}
targets: list[Target] = []
_previous: dict[int, Any] = {}


def shielded[F: Callable[..., Any]](function: F) -> F:
    """An interrupt waits while this function runs.

    The handler looks at the stack. A flag would leave a gap between entering the function and setting it.
    """
    _shields[function.__code__] = True
    return function


def interruptible[F: Callable[..., Any]](function: F) -> F:
    """Lift the shield of a caller, for a function that may wait a long time."""
    _shields[function.__code__] = False
    return function


def stopping() -> list[Target]:
    """This thread's work that has been told to stop and is not yet back at its release."""
    return [target for target in targets if target.error and target.thread is threading.current_thread()]


class Interrupt(SystemExit):
    """Unwinds the work. It becomes a ``LockError`` where the lock is released.

    ``except Exception`` does not catch a ``SystemExit``, and asyncio lets one out of its loop at once.
    """

    __slots__ = ("_stops",)

    @shielded
    def __init__(
        self, message: str = "The work under a MySQL lock was told to stop.", stops: list[Target] | None = None
    ) -> None:
        self._stops = stops or stopping()
        super().__init__(message)

    @shielded
    def __del__(self) -> None:
        """Interrupt again if this is freed before the release: a finalizer or a bare ``except`` swallowed it."""
        self.__traceback__ = None  # Let the generators in its frames clean up before the next interrupt is due.
        for target in self._stops:
            if target in targets:
                _thread.start_new_thread(target.interrupt_again, ())


def _is_shielded(frame: FrameType | None) -> bool:
    while frame and frame.f_code not in _shields:
        frame = frame.f_back
    return frame is not None and _shields[frame.f_code]


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def register(target: Target) -> None:
    if target not in targets:
        targets.append(target)
    if _on_main_thread():
        _chain(SIGNAL, _on_interrupt_signal)
        # Airflow's handler only calls on_kill() and lets the work go on. Without a handler the process
        # dies, and the sentinel takes over.
        if target.force_stop and callable(signal.getsignal(signal.SIGTERM)):
            _chain(signal.SIGTERM, _on_sigterm)


def unregister(target: Target) -> None:
    if target in targets:
        targets.remove(target)
    if _on_main_thread() and not any(other.thread is threading.current_thread() for other in targets):
        _restore()


def signal_thread(target: Target) -> None:
    """Try to deliver the target's interrupt. ``interrupt_due`` turns false once that is done."""
    if target.thread is threading.main_thread():
        signal.pthread_kill(target.os_thread, SIGNAL)
    elif target.os_thread == greenlets.os_thread():
        greenlets.call_from_loop(target.greenlet, partial(_throw, target))
    elif not _is_shielded(frame := sys._current_frames().get(target.os_thread)):
        target.interrupt_due = not raise_if_still_in(target.os_thread, frame, Interrupt)


def _throw(target: Target, greenlet: Any) -> None:
    if target.interrupt_due and not _is_shielded(greenlet.gr_frame):
        target.interrupt_due = False
        greenlet.throw(Interrupt(stops=[target]))


def raise_if_still_in(thread: int, frame: FrameType | None, error: type[BaseException]) -> bool:
    """Raise an error in a thread that runs no signal handlers. It takes effect when the thread next runs Python.

    The chained iterators look at the thread's frame and set the error within one C call. Between two lines of Python,
    the thread could move on, into a release for example.
    """
    frames = map(operator.methodcaller("get", thread), map(operator.call, [sys._current_frames]))
    threads = compress([ctypes.c_ulong(thread)], map(operator.is_, frames, [frame], strict=False))
    return bool(list(map(ctypes.pythonapi.PyThreadState_SetAsyncExc, threads, [ctypes.py_object(error)], strict=False)))


def ask_for_the_gil() -> None:
    """Have the main thread wait for late heartbeats as soon as it can. This sends no real signal."""
    if SIGNAL in _previous:
        _thread.interrupt_main(SIGNAL)


def _chain(signum: int, handler: Callable[[int, FrameType | None], None]) -> None:
    if signum not in _previous:
        # Saved before it is replaced, so that an exception between the two lines cannot lose it.
        _previous[signum] = signal.getsignal(signum) or signal.SIG_DFL
        signal.signal(signum, handler)


def _restore() -> None:
    for signum, previous in list(_previous.items()):
        current = signal.signal(signum, previous)
        if current is not _on_interrupt_signal and current is not _on_sigterm:  # The work put in its own, and keeps it.
            signal.signal(signum, current)
        del _previous[signum]


def _is_unwinding() -> bool:
    """Whether another lock's interrupt is being handled. A second would cut the clean-up short."""
    error = sys.exception()
    while error and not isinstance(error, Interrupt):
        error = error.__context__
    return error is not None


def _deliver(frame: FrameType | None) -> bool:
    """Raise the main thread's interrupt if it may land here. Otherwise tell whether one is due."""
    due = [target for target in targets if target.interrupt_due and target.thread is threading.main_thread()]
    if not _on_main_thread():  # Under gevent, a handler runs in whichever greenlet is running.
        for target in due:
            greenlets.call_from_loop(target.greenlet, partial(_throw, target))
    elif due and not _is_shielded(frame) and not _is_unwinding():
        for target in due:
            target.interrupt_due = False
        raise Interrupt
    return bool(due)


@shielded
def _on_interrupt_signal(signum: int, frame: FrameType | None) -> None:
    may_wait = not _is_shielded(frame) and greenlets.may_sleep() and not any(one.interrupt_due for one in targets)
    waited = [target.wait_for_heartbeat() for target in targets[:] if may_wait]
    if not _deliver(frame) and not any(waited) and callable(previous := _previous.get(signum)):
        previous(signum, frame)


@shielded
def _on_sigterm(signum: int, frame: FrameType | None) -> None:
    for target in targets:
        if target.force_stop:
            target.terminate()
    if callable(previous := _previous.get(signum)):
        previous(signum, frame)
    _deliver(frame)


def _forget_in_child() -> None:
    targets.clear()
    _restore()


os.register_at_fork(after_in_child=_forget_in_child)
