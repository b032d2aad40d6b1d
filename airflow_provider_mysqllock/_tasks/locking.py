"""Run a task's work under its lock, and turn the server's answer into the task's outcome."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

from airflow.providers.mysql.hooks.mysql import MySqlHook
from airflow.sdk import BaseOperator, Context, conf
from airflow.sdk.exceptions import AirflowSkipException

from airflow_provider_mysqllock._airflow import is_later_attempt, wrapping
from airflow_provider_mysqllock._core.lock.claims import Exclusive, Member
from airflow_provider_mysqllock._core.lock.names import LockName, parse_names
from airflow_provider_mysqllock._core.lock.options import LockOptions, parse_conn_id
from airflow_provider_mysqllock._core.lock.waiting import Request
from airflow_provider_mysqllock._tasks.deferral import DeferredWait
from airflow_provider_mysqllock._tasks.membership import own_names
from airflow_provider_mysqllock._tasks.refusals import kill_once
from airflow_provider_mysqllock._tasks.report import Report
from airflow_provider_mysqllock.errors import LockBusyError
from airflow_provider_mysqllock.hooks import MySqlLockHook, internals

T = TypeVar("T")

_HOOK_PARAMS = (
    "schema",
    "local_infile",
    "init_command",
    "log_sql",
    "insert_statement_format",
    "replace_statement_format",
    "escape_column_names",
)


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
    """1: do the work. 0: defer, skip or fail. NULL or an error: fail, which is the ``LockError`` going by.

    :param member_of: work as a member of the group whose holder has this token (see ``Locker.acquire``).
    """
    names = parse_names(name)
    # A later try may find its own earlier one holding the lock, and skipping would turn half-done work green.
    is_retry = is_later_attempt(context)
    sql_settings = _sql_settings(task, parse_conn_id(conn_id))
    with MySqlLockHook(conn_id, lease=options.lease, **(sql_settings or {})) as hook:
        timeout = max(options.timeout, hook.lease) if is_retry else options.timeout
        wait = None
        if member_of is None:
            names = own_names(names, hook)
            resumed_with = getattr(task, "_lock_wait", None)
            if resumed_with or is_deferrable(options):
                wait = DeferredWait(context, hook, names, timeout, resumed_with)
        claims = [Member(one, member_of) if member_of else Exclusive(one) for one in names]
        request = Request(claims, 0 if wait else timeout, outwait_run=not wait)
        lock = internals(hook).task_lock(request, partial(kill_once, task))
        report = Report(context, hook, names)
        acquired = False
        try:
            with report, lock, wrapping.lend_sql_hook(task, hook) if sql_settings else nullcontext():
                acquired = True
                report.acquired()
                if wait:
                    wait.acquired()
                try:
                    return work()
                except tuple(wrapping.LEAVING) as error:
                    # A group's member may leave. That is no failure, and must not set off on_kill.
                    leaving = error
        except LockBusyError as error:
            if acquired:  # The work's own, about some other lock.
                raise
            busy = error
        else:
            raise leaving
        if wait and wait.goes_on(busy):
            report.deferred(busy)
            wait.defer(task.execution_timeout)
    if is_retry:
        raise LockBusyError(f"{busy}; a retry never skips, so it fails after waiting {timeout:g} s.", busy.lock_name)
    advice = "Raise lock_timeout to wait longer." if timeout else "Set lock_timeout to wait."
    if options.on_busy == "fail":
        raise LockBusyError(f"{busy}; failing, as on_busy asks. {advice}", busy.lock_name)
    report.skipped(busy)
    raise AirflowSkipException(f"{busy}; skipping. {advice}")


def is_deferrable(options: LockOptions) -> bool:
    if options.deferrable is None:
        return conf.getboolean("operators", "default_deferrable", fallback=False)
    return options.deferrable


def _sql_settings(task: Any, conn_id: str) -> dict[str, Any] | None:
    """For a SQL operator on the lock's connection: the arguments that its own hook has."""
    if str(wrapping.sql_conn_id(task)).strip().casefold() != conn_id.casefold():
        return None
    own = task.get_db_hook()
    if not isinstance(own, MySqlHook):
        return None
    # Airflow's environment variables ignore the letter case of an id, and some of its other backends do not.
    if own.get_conn_id() != conn_id and own.connection.get_uri() != own.get_connection(conn_id).get_uri():
        return None
    return {key: getattr(own, key) for key in _HOOK_PARAMS}
