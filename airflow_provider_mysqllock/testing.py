"""Locks in memory, for the tests of your own DAGs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NoReturn
from unittest.mock import patch

from airflow_provider_mysqllock._core.lock import locker, waiting
from airflow_provider_mysqllock._core.lock.memory import MemoryServer
from airflow_provider_mysqllock._core.lock.names import Names, parse_name, parse_names
from airflow_provider_mysqllock._tasks import waiting as task_waiting
from airflow_provider_mysqllock.errors import LockError
from airflow_provider_mysqllock.hooks import MySqlLockHook

__all__ = ["FakeLocks", "fake_locks"]


class FakeLocks:
    """What :func:`fake_locks` gives."""

    def __init__(self, server: MemoryServer) -> None:
        self._server = server

    @property
    def held(self) -> list[str]:
        """The name of each hold so far, in order. A group's is there for the group, and not for its members."""
        return list(self._server.history)

    def lose(self, name: str) -> None:
        """Take a lock from its holders now, as a killed session would. Their work is interrupted."""
        self._server.lose(parse_name(name))


@contextmanager
def fake_locks(*, busy: Names = (), null: Names = (), lost: Names = ()) -> Iterator[FakeLocks]:
    """Keep this process's locks in memory for a ``with`` block. No MySQL and no Airflow connection is needed.

    .. code-block:: python

        with fake_locks(busy=["billing.daily"]) as locks:
            run = dag.test()

    :param busy: names that someone else holds for good. A wait for one ends at once, and fails if it has no limit.
    :param null: names for which ``GET_LOCK`` gives NULL.
    :param lost: names that turn out to be lost when their work ends.
    """
    server = MemoryServer(
        *({name.key for name in parse_names(names)} if names else set() for names in (busy, null, lost))
    )
    replacements = [
        (locker, "Session", server.open_session),
        (waiting, "take_in_line", server.take),
        (MySqlLockHook, "holders", lambda hook, name: server.holders(parse_name(name))),
        (MySqlLockHook, "_endpoint", lambda hook: None),
        (MySqlLockHook, "_session", _refuse_sql),
        (MySqlLockHook, "get_connection", _refuse_sql),
        (task_waiting, "is_deferrable", lambda options: False),
    ]
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(patch.object(owner, name, replacement))
        yield FakeLocks(server)


def _refuse_sql(*args: object) -> NoReturn:
    raise LockError("Inside fake_locks() a MySqlLockHook has no server to run SQL on. Mock that call, or use MySQL.")
