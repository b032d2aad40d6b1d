"""Waiters in threads of the test's own process, each with a hook."""

import threading

from airflow_provider_mysqllock._core.lock import survey
from airflow_provider_mysqllock._core.lock.names import parse_name
from airflow_provider_mysqllock.hooks import MySqlLockHook, internals
from devstack.wait import until


class Waiter(threading.Thread):
    """Asks for a lock at once, and keeps it until `finish`."""

    def __init__(self, conn_id, name, timeout=None, *, max_holders=1, then=None):
        super().__init__(daemon=True)
        self.hook, self.lock = MySqlLockHook(conn_id), None
        self.error, self._asked, self._then = None, (name, timeout, max_holders), then
        self.holds, self._done = threading.Event(), threading.Event()
        self.start()

    def run(self):
        name, timeout, max_holders = self._asked
        try:
            with self.hook, self.hook.lock(name, timeout, max_holders=max_holders) as self.lock:
                self.holds.set()
                self._then() if self._then else until(self._done.is_set, 120, interval=0.005)
        except Exception as error:
            self.error = error

    def held(self):
        assert self.holds.wait(60), self.error
        return self

    def finish(self):
        self._done.set()
        self.join(60)
        assert not self.is_alive()
        return self.error


class Line:
    """Looks at a name's line."""

    def __init__(self, conn_id, name):
        self._conn_id, self._name = conn_id, parse_name(name)

    def __enter__(self):
        self._connecting = survey.connect(internals(MySqlLockHook(self._conn_id)).endpoint(), 30)
        self._conn = self._connecting.__enter__()
        return self

    def __exit__(self, *exc_info):
        self._connecting.__exit__(*exc_info)

    def ids(self):
        return survey.lines(self._conn, [self._name])[self._name]

    def reaches(self, length):
        until(lambda: len(self.ids()) == length, 60, f"a line of {length}", interval=0.003)
