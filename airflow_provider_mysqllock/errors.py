"""What this package raises and warns."""

from collections.abc import Sequence

from airflow_provider_mysqllock._values.holder import Holder

__all__ = ["LockBusyError", "LockError", "LockLostError", "PerRunLockNameWarning"]


class LockError(Exception):
    """A lock could not be taken, kept or released. ``lock_name`` is the name concerned, if there is one."""

    def __init__(self, message: str, lock_name: str | None = None) -> None:
        super().__init__(message)
        self.lock_name = lock_name


class LockBusyError(LockError):
    """Someone else still held the lock when the timeout ended.

    ``holder`` and ``holders`` are what the hook's methods of those names gave then.
    """

    holder: Holder | None = None
    holders: Sequence[Holder] = ()


class LockLostError(LockError):
    """A lock that was held is gone, or can no longer be proved held. The work under it has not finished."""


class PerRunLockNameWarning(UserWarning):
    """A lock name changes with the run, so it does not exclude other runs."""
