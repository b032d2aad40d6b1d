"""Run a task's work under its lock, and turn the server's answer into the task's outcome."""

import copy
import logging
import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, NoReturn

from airflow.providers.mysql.hooks.mysql import MySqlHook
from airflow.sdk import BaseOperator, Context
from airflow.sdk.exceptions import AirflowSkipException

from airflow_provider_mysqllock._airflow import wrapping
from airflow_provider_mysqllock._core.lock.claims import claims_for
from airflow_provider_mysqllock._core.lock.names import parse_names
from airflow_provider_mysqllock._core.lock.options import LockOptions, parse_conn_id
from airflow_provider_mysqllock._core.lock.waiting import Request, Wait
from airflow_provider_mysqllock._tasks.membership import member_claims, own_names
from airflow_provider_mysqllock._tasks.refusals import kill_once
from airflow_provider_mysqllock._tasks.report import Report
from airflow_provider_mysqllock._tasks.waiting import TaskWait
from airflow_provider_mysqllock.errors import LockBusyError
from airflow_provider_mysqllock.hooks import MySqlLockHook, internals

log = logging.getLogger(__name__)


_HOOK_PARAMS = (
    "schema",
    "local_infile",
    "init_command",
    "log_sql",
    "insert_statement_format",
    "replace_statement_format",
    "escape_column_names",
)


def run_locked[T](
    task: BaseOperator,
    context: Context,
    work: Callable[[], T],
    *,
    name: object,
    conn_id: str,
    options: LockOptions,
    member_of: Mapping[str, Any] | None = None,
    group: bool = False,
    own_work: str | None = None,
) -> T:
    """Do the work if the lock is granted, and wait, skip or fail if it is busy. NULL or an error raises ``LockError``.

    :param member_of: work as a member under the hold that ``membership.describe_hold`` has described.
    :param group: the lock is for a group, which keeps its slot only while it is first in line.
    :param own_work: a reason, to follow "since", why no other run can stand in for that group.
    """
    names = parse_names(name)
    sql_settings = _sql_settings(task, parse_conn_id(conn_id))
    with MySqlLockHook(conn_id, lease=options.lease, **(sql_settings or {})) as hook:
        if member_of:  # It can only have to wait for a free marker, which other members give back.
            request = Request(member_claims(member_of), Wait(math.inf))
        else:
            names = own_names(names, hook, options.max_holders)
            wait = TaskWait(task, context, names, options, group=group, group_reason=own_work)
            request = Request(claims_for(names, options.max_holders), wait)
        lock = internals(hook).task_lock(request, partial(kill_once, task))
        report = Report(context, hook, request)
        acquired = False
        try:
            with report, lock, wrapping.lend_sql_hook(task, hook) if sql_settings else nullcontext():
                acquired = True
                report.acquired()
                try:
                    return work()
                except tuple(wrapping.LEAVING) as error:
                    # A group's member may leave. That is no failure, and must not set off on_kill.
                    leaving = error
        except LockBusyError as error:
            if acquired:  # The work itself raised it, about some other lock.
                raise
            busy = error
        else:
            raise leaving
    if wait.has_left:
        report.left(busy, deferred=wait.defers)
        wait.leave(hook.get_conn_id())
    _skip_or_fail(context, options, busy, report)


def _skip_or_fail(context: Any, options: LockOptions, busy: LockBusyError, report: Report) -> NoReturn:
    advice = "Raise lock_timeout to wait longer." if options.timeout else 'Set lock_timeout or on_busy="wait" to wait.'
    if options.on_busy == "fail":
        failure = copy.copy(busy)
        failure.args = (f"{busy}; failing, as on_busy asks. {advice}",)
        raise failure
    cause = "as on_busy asks" if options.on_busy else "since another run can stand in for this one"
    log.info("%s; skipping, %s. %s", busy, cause, advice)
    context["mysql_lock_busy"] = busy  # For on_skipped_callback.
    report.skipped(busy)
    raise AirflowSkipException(f"{busy}; skipping. {advice}")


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
