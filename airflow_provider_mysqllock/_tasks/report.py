"""Tell people what became of a task's lock: in its log, the metrics, and a record for the page and the note."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict, replace
from datetime import timedelta

import pymysql
from airflow.sdk import Context

from airflow_provider_mysqllock import _airflow
from airflow_provider_mysqllock._airflow import reporting
from airflow_provider_mysqllock._airflow.record import XCOM_KEY, Record, State
from airflow_provider_mysqllock._core.lock import holders
from airflow_provider_mysqllock._core.lock.claims import HolderGoneError
from airflow_provider_mysqllock._core.lock.names import describe, run_badge_prefix
from airflow_provider_mysqllock._core.lock.waiting import Request
from airflow_provider_mysqllock._core.process.mutex import Mutex
from airflow_provider_mysqllock._tasks.publisher import Publisher
from airflow_provider_mysqllock._tasks.waiting import TaskWait
from airflow_provider_mysqllock._values.holder import duration
from airflow_provider_mysqllock.errors import LockBusyError, LockError, LockLostError
from airflow_provider_mysqllock.hooks import MySqlLockHook, internals
from airflow_provider_mysqllock.links import MySqlLockLink

log = logging.getLogger(__name__)

_innermost: ContextVar[Report | None] = ContextVar("report", default=None)
"""A locked task in a locked group has two reports, one inside the other."""
_writing = Mutex()


class Report:
    """Entered before a task asks for its lock, and left after the release. It never fails the task."""

    def __init__(self, context: Context, hook: MySqlLockHook, request: Request) -> None:
        self._context = context
        self._hook = hook
        self._request = request
        self._pid = os.getpid()
        self._task_wait = request.wait if isinstance(request.wait, TaskWait) else None
        self._asked_at = (self._task_wait and self._task_wait.since) or time.time()
        self._acquired_at: float | None = None
        self._connection_ids: tuple[int, ...] = ()
        self._publisher = Publisher(self._publish)
        outer = _innermost.get()
        self._depth: int = outer._depth + 1 if outer else 0
        self._records: dict[int, Record] = outer._records if outer else {}
        """The latest record of each of the task's reports, by its depth."""

    def __enter__(self) -> None:
        self._entered = _innermost.set(self)
        # Under dag.test() the calls to Airflow are not safe from a second thread.
        if _airflow.in_task_process():
            self._publisher.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if os.getpid() != self._pid:  # This is a forked child on its way out.
            return
        now = time.time()
        _innermost.reset(self._entered)
        self._publisher.stop()
        if self._acquired_at is not None:
            self._time("hold_time", now - self._acquired_at)
            if lost := isinstance(error, LockLostError):
                self._count("lost")
            self._write(replace(self._hold(self._acquired_at), until=now, lost=lost))
        elif isinstance(error, Exception) and not isinstance(error, HolderGoneError):  # The group handles that one.
            self._count("busy" if isinstance(error, LockBusyError) else "error")
            if not (self._task_wait and self._task_wait.has_left):
                self._write(self._gave_up("failed", error))

    def acquired(self) -> None:
        self._acquired_at = time.time()
        if session := internals(self._hook).open_session():
            self._connection_ids = session.main_id, session.marker_id
        waited = self._acquired_at - self._asked_at
        after = f" after waiting {duration(waited)}" if waited >= 1 else ""
        log.info("Holding %s%s.", describe(self._request.names), after)
        self._count("acquired")
        self._time("wait_time", waited)
        # In an event loop, Airflow fails a call that would have to wait for another thread's.
        if self._context["task"].is_async and _airflow.in_task_process():
            self._publisher.flush()

    def left(self, busy: LockBusyError, *, deferred: bool) -> None:
        """The task gives up its slot, and waits on."""
        state: State = "deferred" if deferred else "rescheduled"
        where, reason = "in the triggerer" if deferred else "without a worker slot", self._request.wait.reason
        log.info("%s; waiting %s%s.", busy, where, reason and f", since {reason}")
        self._count(state)
        self._write(self._record(state, self._asked_at))

    def skipped(self, busy: LockBusyError) -> None:
        self._count("skipped")
        self._write(self._gave_up("skipped", busy))

    def _publish(self) -> bool:
        """Say that the task waits or holds, once its session is open. True when it has said that it holds."""
        session, acquired_at = internals(self._hook).open_session(), self._acquired_at
        if not (session and session.marker):
            return False
        if acquired_at is None:
            record = self._record("waiting", self._asked_at)
        else:
            record = self._hold(acquired_at)
            with suppress(pymysql.Error):  # The lease reports a connection in trouble.
                holders.stamp(session.marker, session.main_id, time.time() - acquired_at)
        tag = f"{run_badge_prefix(session.settings.run or '')}{session.main_id}"
        first = not self._records
        self._write(replace(record, sessions=(session.main_id, session.marker_id), tag=tag))
        if first:  # Airflow itself stores a task's links only when the task ends.
            self._write_link()
        return acquired_at is not None

    def _hold(self, since: float) -> Record:
        state: State = "member" if self._request.claims[0].follows_another else "holding"
        return replace(self._record(state, since), sessions=self._connection_ids)

    def _gave_up(self, state: State, error: Exception) -> Record:
        record = self._record(state, time.time())
        if isinstance(error, LockBusyError):
            record = replace(record, names=(error.lock_name,) if error.lock_name else record.names, holder=error.holder)
        # Only this package's own errors are known to give no secret away.
        return replace(record, reason=str(error) if isinstance(error, LockError) else type(error).__name__)

    def _record(self, state: State, since: float) -> Record:
        return Record(
            state,
            since,
            self._context["ti"].try_number,
            self._hook.get_conn_id(),
            tuple(name.text for name in self._request.names),
            reason=self._request.wait.reason,
            max_holders=self._request.claims[0].max_holders,
            asked=self._asked_at,
        )

    def _write(self, record: Record) -> None:
        with _writing, _best_effort("tell the Locks page about this task"):
            if record != self._records.get(self._depth):
                self._records[self._depth] = record
                records = sorted(self._records.values(), key=lambda one: one.state != "skipped")
                value = [asdict(one) | {"names": list(one.names), "sessions": list(one.sessions)} for one in records]
                reporting.push_xcom(self._context, XCOM_KEY, value)

    def _write_link(self) -> None:
        with _best_effort("link the task to the Locks page"):
            link = MySqlLockLink()
            reporting.push_xcom(self._context, link.xcom_key, link.get_link(None, ti_key=self._context["ti"]))

    def _count(self, event: str) -> None:
        with _best_effort("send a metric"):
            reporting.Stats.incr(f"mysqllock.{event}", tags=self._tags())

    def _time(self, timer: str, seconds: float) -> None:
        with _best_effort("send a metric"):
            reporting.Stats.timing(f"mysqllock.{timer}", timedelta(seconds=max(0, seconds)), tags=self._tags())

    def _tags(self) -> dict[str, str]:
        """The lock's name is left out, since a template can make any number of those."""
        ti = self._context["ti"]
        return {"dag_id": ti.dag_id, "task_id": ti.task_id}


@contextmanager
def _best_effort(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("Could not %s: %s", what, error)
