"""This process's one tagger, and the older processes that a lock borrows because they may do its work."""

import logging
import os
import sys
from collections.abc import Callable
from functools import cache

from airflow_provider_mysqllock._core.process import tags
from airflow_provider_mysqllock._core.process.children import Children, check_platform
from airflow_provider_mysqllock._core.process.mutex import Mutex
from airflow_provider_mysqllock.errors import LockError

log = logging.getLogger(__name__)

_tagger = tags.Tagger()
_mutex = Mutex()
_borrowed: dict[int, int] = {}
"""For each borrowed process, the tag of the first lock that it is older than."""
_check_platform_once = cache(check_platform)


def begin(user: object) -> int:
    """Return the tag of whatever this process starts from now on, or 0 on a platform that has no tags."""
    global _borrowed
    if not tags.supported():
        _warn_untagged()
        return 0
    with _mutex:
        try:
            _check_platform_once()
            tag = _tagger.begin(user)
        except OSError as error:
            raise LockError(
                "The lock was not taken, because the processes that its work starts could not be found and stopped "
                f"here: {error}."
            ) from None
        # Pools keep their workers from one use to the next. Those of concurrent.futures and joblib are listed too.
        if multiprocessing := sys.modules.get("multiprocessing.process"):
            _borrowed = {child.pid: _borrowed.get(child.pid, tag) for child in multiprocessing.active_children()}
            for child in _borrowed:
                _tagger.retag(child, tags.with_borrowed(tag))
        # Processes that the forkserver starts for us inherit its tag, not ours.
        if pid := _forkserver():
            _tagger.retag(pid, tag)
        return tag


def children(
    tag: int, *, borrowed: bool, this_thread: bool = False, not_work: Callable[[], set[int]] = set
) -> Children:
    """The processes that this one has started since it got the tag, and if asked, those that it borrowed."""
    spared = [] if borrowed else [pid for pid, first_lock in _borrowed.items() if first_lock <= tag]
    if pid := _forkserver():  # It does no work itself.
        spared.append(pid)
    tag = tags.with_borrowed(tag) if borrowed else tag
    return Children(tag, os.getpid(), spared=tuple(spared), this_thread=this_thread, not_work=not_work)


def _forkserver() -> int | None:
    module = sys.modules.get("multiprocessing.forkserver")
    return module._forkserver._forkserver_pid if module else None


def end(user: object) -> None:
    with _mutex:
        _tagger.end(user)


def latest() -> int:
    return _tagger.last


def exempt(pid: int) -> None:
    """Say that a child is no part of the work of any lock that is held."""
    with _mutex:
        _tagger.untag(pid)


@cache
def _warn_untagged() -> None:
    log.warning(
        "Child processes are found on Linux only. If a lock is lost here, the processes that its work has started "
        "go on, and the next holder does not wait for them."
    )


def _reset_in_child() -> None:
    global _tagger, _mutex
    _tagger, _mutex = tags.Tagger(), Mutex()


os.register_at_fork(after_in_child=_reset_in_child)
