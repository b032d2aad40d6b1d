"""Tell people what became of a task's lock: in its log, the metrics, and a record for the page and the note."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from datetime import timedelta

import pymysql
from airflow.sdk import Context

from airflow_provider_mysqllock import _airflow
from airflow_provider_mysqllock._airflow import reporting
from airflow_provider_mysqllock._airflow.record import XCOM_KEY, Record, State
from airflow_provider_mysqllock._airflow.wrapping import RESUME
from airflow_provider_mysqllock._core.lock import holders
from airflow_provider_mysqllock._core.lock.claims import HolderGoneError
from airflow_provider_mysqllock._core.lock.names import describe, run_tag_prefix
from airflow_provider_mysqllock._core.lock.waiting import Request
from airflow_provider_mysqllock._tasks.publisher import Publisher
from airflow_provider_mysqllock._values.holder import duration
from airflow_provider_mysqllock.errors import LockBusyError, LockLostError
from airflow_provider_mysqllock.hooks import MySqlLockHook, internals
from airflow_provider_mysqllock.links import MySqlLockLink

log = logging.getLogger(__name__)

_published: dict["Report", Record] = {}
"""What this process's task has said while it runs. A locked task in a locked group has two reports."""
_writing = threading.Lock()


class Report:
    """Entered before a task asks for its lock, and left after the release. It never fails the task."""

    def __init__(self, context: Context, hook: MySqlLockHook, request: Request) -> None:
        self._context = context
        self._hook = hook
        self._request = request
        self._names = request.names
        self._pid = os.getpid()
        waited_deferred = reporting.resumed_at(context) == RESUME
        self._asked_at = context["ti"].start_date.timestamp() if waited_deferred else time.time()
        self._acquired_at: float | None = None
        self._publisher = Publisher(self._publish)

    def __enter__(self) -> None:
        # Under dag.test() the calls to Airflow are not safe from a second thread.
        if _airflow.in_task_process():
            self._publisher.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if os.getpid() != self._pid:  # A forked child on its way out.
            return
        if self._acquired_at is not None:
            self._time("hold_time", time.time() - self._acquired_at)
            if isinstance(error, LockLostError):
                self._count("lost")
        elif isinstance(error, LockBusyError):
            self._count("busy")
        elif isinstance(error, Exception) and not isinstance(error, HolderGoneError):  # The group handles that.
            self._count("error")
        self._publisher.stop()

    def acquired(self) -> None:
        self._acquired_at = time.time()
        waited = self._acquired_at - self._asked_at
        after = f" after waiting {duration(waited)}" if waited >= 1 else ""
        log.info("Holding %s%s.", describe(self._names), after)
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
        Publisher.stop_all()
        self._write(self._record(state, self._asked_at))

    def skipped(self, busy: LockBusyError) -> None:
        self._count("skipped")
        Publisher.stop_all()
        record = self._record("skipped", time.time())
        names = (busy.lock_name,) if busy.lock_name else record.names
        self._write(replace(record, names=names, holder=busy.holder, reason=str(busy)))

    def _publish(self) -> bool:
        """Say that the task waits or holds, once its sessions are open. True when it has said that it holds."""
        session, acquired_at = internals(self._hook).open_session(), self._acquired_at
        if not (session and session.marker):
            return False
        if acquired_at is None:
            record = self._record("waiting", self._asked_at)
        else:
            is_member = any(claim.follows_another for claim in list(session.claims.values()))
            record = self._record("member" if is_member else "holding", acquired_at)
            with suppress(pymysql.Error):  # The lease reports a session in trouble.
                holders.stamp(session.marker, session.main_id, time.time() - acquired_at)
        tag = f"{run_tag_prefix(session.settings.run or '')}{session.main_id}"
        record = replace(record, sessions=(session.main_id, session.marker_id), tag=tag)
        with _writing:
            if record != _published.get(self):
                first = not _published
                _published[self] = record
                self._write(*_published.values())
                if first:  # Airflow itself stores a task's links only when the task ends.
                    self._write_link()
        return acquired_at is not None

    def _record(self, state: State, since: float) -> Record:
        names = tuple(name.text for name in self._names)
        return Record(
            state,
            since,
            self._context["ti"].try_number,
            self._hook.get_conn_id(),
            names,
            reason=self._request.wait.reason,
            max_holders=self._request.claims[0].max_holders,
        )

    def _write(self, *told: Record) -> None:
        with _best_effort("tell the Locks page about this task"):
            value = [asdict(one) | {"names": list(one.names), "sessions": list(one.sessions)} for one in told]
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
        """Not the lock's name: a template can make any number of those."""
        ti = self._context["ti"]
        return {"dag_id": ti.dag_id, "task_id": ti.task_id}


@contextmanager
def _best_effort(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("Could not %s: %s", what, error)
