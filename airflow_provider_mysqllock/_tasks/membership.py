"""The locks that groups hold for the running task."""

from collections.abc import Iterator
from contextlib import contextmanager

from airflow_provider_mysqllock._core.lock.names import LockName, parse_name, parse_names
from airflow_provider_mysqllock.hooks import MySqlLockHook

_covers: list[tuple[set[str], LockName]] = []


@contextmanager
def covered(names: tuple[LockName, ...], proof: LockName) -> Iterator[None]:
    """Note that a group has the names for this task.

    :param proof: a lock that is held on the group's server and on no other.
    """
    _covers.append(({name.key for name in names}, proof))
    try:
        yield
    finally:
        _covers.pop()


def own_names(names: tuple[LockName, ...], hook: MySqlLockHook) -> tuple[LockName, ...]:
    """Swap each name that the task's group holds for a companion.

    The task would wait for its own group for ever. This way it still takes turns with the other members that
    ask for that name.
    """
    for keys, proof in _covers:
        # Two connections may or may not lead to one server.
        if any(name.key in keys for name in names) and hook.holder(proof.text):
            inner = (parse_name(name.companion("members")) if name.key in keys else name for name in names)
            names = parse_names([name.text for name in inner])
    return names
