"""Raise an exception in a thread that is doing something else, but never inside our own bookkeeping."""

import _thread
import ctypes
import operator
import os
import signal
import sys
import threading
from collections.abc import Callable
from itertools import compress
from types import CodeType, FrameType
from typing import Any, Protocol, TypeVar

from airflow_provider_mysqllock.errors import LockError

F = TypeVar("F", bound=Callable[..., Any])

# Ignored by default, so one that arrives after the handlers are restored does no harm.
_INTERRUPT_SIGNAL = signal.SIGURG


class Target(Protocol):
    thread: int
    force_stop: bool
    interrupt_due: bool
    error: LockError | None

    def terminate(self) -> None: ...

    def interrupt_again(self) -> None: ...


_shields: dict[CodeType, bool] = {}
targets: list[Target] = []
_previous: dict[int, Any] = {}


def shielded(function: F) -> F:
    """An interrupt waits while this function runs.

    The handler looks at the stack. A flag would leave a gap between entering the function and setting it.
    """
    _shields[function.__code__] = True
    return function


def interruptible(function: F) -> F:
    """Lift the shield of a caller, for a function that may wait a long time."""
    _shields[function.__code__] = False
    return function


def stopping() -> list[Target]:
    """This thread's work that has been told to stop and is not yet back at its release."""
    return [target for target in targets if target.error and target.thread == threading.get_ident()]


class Interrupt(SystemExit):
    """Unwinds the work. It becomes a ``LockError`` where the lock is released.

    ``except Exception`` does not catch a ``SystemExit``, and asyncio lets one out of its loop at once.
    """

    __slots__ = ("_stops",)

    @shielded
    def __init__(self, message: str = "The work under a MySQL lock was told to stop.") -> None:
        self._stops = stopping()
        super().__init__(message)

    @shielded
    def __del__(self) -> None:
        """Dropped before the release, it was swallowed: by a finalizer, or a bare ``except`` such as PyMySQL's."""
        self.__traceback__ = None  # First, since the generators in its frames clean up now.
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
        _chain(_INTERRUPT_SIGNAL, _on_interrupt_signal)
        # Airflow's handler only calls on_kill() and lets the work go on. Without a handler the process
        # dies, and the sentinel takes over.
        if target.force_stop and callable(signal.getsignal(signal.SIGTERM)):
            _chain(signal.SIGTERM, _on_sigterm)


def unregister(target: Target) -> None:
    if target in targets:
        targets.remove(target)
    if _on_main_thread() and not any(other.thread == threading.get_ident() for other in targets):
        _restore()


def signal_thread(target: Target) -> None:
    """Try to deliver the target's interrupt. ``interrupt_due`` turns false once that is done."""
    if target.thread == threading.main_thread().ident:
        signal.pthread_kill(target.thread, _INTERRUPT_SIGNAL)
    elif not _is_shielded(frame := sys._current_frames().get(target.thread)):
        target.interrupt_due = not _interrupt_if_still_in(target.thread, frame)


def _interrupt_if_still_in(thread: int, frame: FrameType | None) -> bool:
    """For a thread that runs no signal handlers. It takes effect when the thread next runs Python.

    The iterators look and act within one C call. Between two lines of Python, the thread could enter a release.
    """
    frames = map(operator.methodcaller("get", thread), map(operator.call, [sys._current_frames]))
    threads = compress([ctypes.c_ulong(thread)], map(operator.is_, frames, [frame]))
    return bool(list(map(ctypes.pythonapi.PyThreadState_SetAsyncExc, threads, [ctypes.py_object(Interrupt)])))


def _chain(signum: int, handler: Callable[[int, FrameType | None], None]) -> None:
    if signum not in _previous:
        _previous[signum] = signal.getsignal(signum) or signal.SIG_DFL  # First, so that no exception can lose it.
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
    due = [target for target in targets if target.interrupt_due and target.thread == threading.get_ident()]
    if due and not _is_shielded(frame) and not _is_unwinding():
        for target in due:
            target.interrupt_due = False
        raise Interrupt
    return bool(due)


@shielded
def _on_interrupt_signal(signum: int, frame: FrameType | None) -> None:
    if not _deliver(frame) and callable(previous := _previous.get(signum)):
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
