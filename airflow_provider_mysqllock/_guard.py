"""Run a task's work under its lock, and turn the server's answer into the task's outcome."""

from collections.abc import Callable
from typing import TypeVar

from airflow.sdk import BaseOperator, Context
from airflow.sdk.exceptions import AirflowSkipException

from airflow_provider_mysqllock._core.names import LockName, parse_names
from airflow_provider_mysqllock._core.options import LockOptions
from airflow_provider_mysqllock._report import Report
from airflow_provider_mysqllock.errors import LockBusyError
from airflow_provider_mysqllock.hooks import HeldLock, MySqlLockHook

T = TypeVar("T")


def run_locked(
    task: BaseOperator,
    context: Context,
    work: Callable[[], T],
    *,
    name: object,
    conn_id: str,
    options: LockOptions,
    member_of: LockName | None = None,
) -> T:
    """1: do the work. 0: skip or fail. NULL or an error: fail, which is the ``LockError`` going by.

    :param member_of: work as a member of the group whose holder has this token (see ``Locker.acquire``).
    """
    names = parse_names(name)
    # A later try may find its own earlier one holding the lock, and skipping would turn half-done work green.
    is_retry = context["ti"].try_number > 1
    acquired = False
    with MySqlLockHook(conn_id, lease=options.lease) as hook:
        hook._locker.on_kill = lambda: _kill_once(task)
        timeout = max(options.timeout, hook.lease) if is_retry else options.timeout
        report = Report(context, hook, names)
        try:
            with report, HeldLock(hook, names, timeout, whole_task=True, member_of=member_of):
                acquired = True
                report.acquired()
                return work()
        except LockBusyError as error:
            if acquired:  # The work's own, about some other lock.
                raise
            busy = error
    if is_retry:
        raise LockBusyError(f"{busy}; a retry never skips, so it fails after waiting {timeout:g} s.", busy.lock_name)
    advice = "Raise lock_timeout to wait longer." if timeout else "Set lock_timeout to wait."
    if not options.skip_when_busy:
        raise LockBusyError(f"{busy}; failing, as on_busy asks. {advice}", busy.lock_name)
    report.skipped(busy)
    raise AirflowSkipException(f"{busy}; skipping. {advice}")


def _kill_once(task: BaseOperator) -> None:
    """After a timeout Airflow calls ``on_kill`` itself, but only once the lock is gone. Few bear a second call."""
    on_kill = task.on_kill
    task.on_kill = lambda: None  # type: ignore[method-assign]
    on_kill()
