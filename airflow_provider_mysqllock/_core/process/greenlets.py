"""What differs once gevent has patched this process: threads, ours too, are then greenlets in one thread."""

import _thread
import select
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

_SLICE = 0.05


def _gevent() -> Any:
    """The gevent package, if it has patched anything."""
    monkey = sys.modules.get("gevent.monkey")
    return sys.modules["gevent"] if monkey and monkey.is_anything_patched() else None


def os_thread() -> int:
    """The id of the operating system's thread that runs the caller."""
    gevent = _gevent()
    return int((gevent.monkey.get_original("_thread", "get_ident") if gevent else _thread.get_ident)())


def current() -> Any:
    """The running greenlet, or ``None`` without gevent."""
    gevent = _gevent()
    return gevent and gevent.getcurrent()


def may_sleep() -> bool:
    """False in gevent's event loop, where a signal handler can find itself."""
    gevent = _gevent()
    return not gevent or gevent.getcurrent() is not gevent.get_hub()


def call_from_loop(greenlet: Any, action: Callable[[Any], None]) -> None:
    """Soon call ``action(greenlet)`` from this thread's event loop. ``None`` stands for the thread's first greenlet."""
    hub = _gevent().get_hub()
    hub.loop.run_callback_threadsafe(action, greenlet or hub.parent)


def on_spawn(callback: Callable[[Any], None]) -> Callable[[], None]:
    """Pass each greenlet that gevent starts to the callback, until the function that this returns is called."""
    if not (gevent := _gevent()):
        return lambda: None
    gevent.Greenlet.add_spawn_callback(callback)
    return lambda: gevent.Greenlet.remove_spawn_callback(callback)


def poll(events: Mapping[int, int], seconds: float) -> list[int]:
    """Wait for events on descriptors, and return those that have one. An empty list is true as of after the wait."""
    gevent, until = _gevent(), time.monotonic() + seconds
    exact = (gevent.monkey.get_original("select", "poll") if gevent else select.poll)()
    for descriptor, mask in events.items():
        exact.register(descriptor, mask)
    while True:
        left = max(0, until - time.monotonic())
        if gevent and left:  # Its own poll lets other greenlets run, but knows only of reading and writing.
            cooperative = select.poll()
            for descriptor in (descriptor for descriptor, mask in events.items() if mask == select.POLLIN):
                cooperative.register(descriptor, select.POLLIN)
            cooperative.poll(min(left, _SLICE) * 1000)
        if (ready := exact.poll(0 if gevent else left * 1000)) or not left:
            return [descriptor for descriptor, _ in ready]
