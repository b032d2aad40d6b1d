"""Write to Airflow beside a task's work, so that no API call stands between the lock and the work."""

import os
import sys
import threading
from collections.abc import Callable

from airflow_provider_mysqllock._core.process.interrupts import shielded
from airflow_provider_mysqllock._core.process.mutex import Mutex
from airflow_provider_mysqllock._core.process.work import THREAD_PREFIX

_DELAY = 0.1
"""Seconds between calls. A task that is done sooner writes its record only once, at its end."""

_running: list[Publisher] = []


class Publisher:
    """Calls ``publish`` in a thread, again and again, until it returns true."""

    def __init__(self, publish: Callable[[], bool]) -> None:
        self._publish = publish
        self._mutex = Mutex()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"{THREAD_PREFIX}report", daemon=True)

    def start(self) -> None:
        _running.append(self)
        self._thread.start()

    def stop(self) -> None:
        if self in _running:
            _running.remove(self)
            self._done.set()
            self._thread.join()

    def flush(self) -> None:
        with self._mutex:
            if not self._done.is_set() and self._publish():
                self._done.set()

    def _run(self) -> None:
        while not self._done.wait(_DELAY):
            self.flush()


@shielded  # Python ignores what a fork handler raises, so an interrupt would be lost.
def _finish_before_fork() -> None:
    """A forked child shares the task's one socket to Airflow, and could read the answer to our call."""
    caller = sys._getframe().f_back
    if not (caller and caller.f_globals.get("__name__") == "subprocess"):  # That one only starts a program.
        for publisher in _running:
            publisher.flush()


os.register_at_fork(before=_finish_before_fork, after_in_child=_running.clear)
