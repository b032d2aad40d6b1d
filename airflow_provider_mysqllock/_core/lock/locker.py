"""Take and release locks: nesting, and what each way out has to raise."""

import copy
import logging
import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

import pymysql

from airflow_provider_mysqllock._core.lock.names import LockName, describe
from airflow_provider_mysqllock._core.lock.session import Session, Settings
from airflow_provider_mysqllock._core.lock.waiting import Request
from airflow_provider_mysqllock._core.process import interrupts
from airflow_provider_mysqllock._core.process.interrupts import Interrupt, interruptible, shielded
from airflow_provider_mysqllock._core.process.mutex import Mutex
from airflow_provider_mysqllock._core.process.work import THREAD_PREFIX, Work
from airflow_provider_mysqllock.errors import LockError, LockLostError

log = logging.getLogger(__name__)


class Locker:
    """The locks of one hook. Methods that may open a session take a function that gives its settings."""

    def __init__(self, lease: float) -> None:
        self.on_kill: Callable[[], None] | None = None
        self.counts: Counter[LockName] = Counter()
        self._lease = lease
        self._session: Session | None = None
        self._work: Work | None = None
        self._tags: dict[LockName, int] = {}
        """The tag of the processes that were started under each inner lock."""
        self._handled_before: dict[LockName, Exception | None] = {}
        """The error that was being handled when each lock was taken."""
        self._mutex = Mutex()

    def session(self, settings: Callable[[], Settings], *, locking: bool = False) -> Session:
        """The session, opened on first use. One that has ended is replaced only for locking, with no lock held."""
        with self._mutex:
            if locking:
                self.forget_ended_session()
            if self._session is None:
                self._session = Session(settings(), locking=locking)
            self._session.ensure_usable()
            return self._session

    @property
    def open_session(self) -> Session | None:
        """The session, if one has been opened."""
        return self._session

    def forget_ended_session(self) -> None:
        session = self._session
        if session and (session.ended or session.main.fault) and not self.counts:
            if not session.lingering:
                session.close("it was replaced")
            self._session = None

    @shielded
    def acquire(self, settings: Callable[[], Settings], request: Request, *, force_stop: bool) -> None:
        """Take all of the request's names or none."""
        names = request.names
        work = self._own_work(force_stop)
        new = [name for name in names if name not in self.counts]
        try:
            interrupts.register(work)
            session = self._take(settings, request, new)
            if not self.counts:
                session.lease.begin(work, request.attempted_at)
            elif new:
                self._tags.update(dict.fromkeys(new, work.nest()))
            self._handled_before.update(dict.fromkeys(new, _error_in_flight()))
            session.ensure_usable()
            if work.error:
                raise work.error
            self.counts.update(names)
        except BaseException as error:
            self._give_back(work, new, orderly=isinstance(error, LockError | pymysql.Error))
            if isinstance(error, Interrupt) and work.error and not self._interrupt_goes_on():
                raise work.error from None
            if isinstance(error, pymysql.Error):
                raise LockError(f"Could not take {describe(names)}: {error}", names[0].text) from error
            raise

    @property
    def is_working(self) -> bool:
        """Whether work runs under a lock of this process, and has not been told to stop."""
        return bool(self.counts and self._session and not self._session.ended and self._work and not self._work.error)

    def _own_work(self, force_stop: bool) -> Work:
        with self._mutex:
            if self._session and self._session.forked:
                if self.counts:
                    self._session.ensure_usable()
                self._work = None
            if self._work is None:
                self._work = Work(
                    lease=self._lease,
                    force_stop=force_stop,
                    on_kill=self.on_kill,
                    cancel_statement=self._cancel_statement,
                )
            elif self._work.thread is not threading.current_thread():
                raise LockError(
                    "Another thread is locking with this hook. Locks belong to a session, so the two would not "
                    "exclude each other: give each thread a hook of its own."
                )
            return self._work

    def _cancel_statement(self) -> None:
        if session := self._session:
            session.cancel_statement()

    @interruptible
    def _take(self, settings: Callable[[], Settings], request: Request, names: list[LockName]) -> Session:
        session = self.session(settings, locking=True)
        session.work = self._work
        if names and session.transactions.is_open():
            raise LockError(
                f"Cannot take {describe(names)} inside an open transaction: it would read data from before the "
                "lock and commit after it. Commit or roll back first, or open the transaction inside the lock.",
                names[0].text,
            )
        session.open_marker()
        if self._work and self._work.force_stop:
            session.post_sentinel()
        request.take(session)
        return session

    def _give_back(self, work: Work, names: list[LockName], *, orderly: bool) -> None:
        """Undo an acquire that failed. If it was cut short, end the session: the server may have granted more."""
        session = self._session
        first = not self.counts
        try:
            if first:
                work.finish(failed=False, aborted=False)
                work.end()
            if session and orderly and not session.ended:
                for name in session.claims.keys() & names:
                    session.claims[name].release(session)
        except pymysql.Error, LockError:
            orderly = False
        finally:
            if first:
                self._work = None
            if session and not session.lingering:
                if first:
                    session.work = None
                if not orderly or session.main.fault or session.ended:
                    reason = "taking a lock was cut short"
                    if first:
                        session.close(reason, holding=True)
                    else:
                        session.lose(reason)

    @shielded
    def release(
        self,
        names: Sequence[LockName],
        failure: BaseException | None = None,
        *,
        whole_task: bool = False,
        goes_on: bool = True,
    ) -> None:
        """Release names that were acquired. Raises if the work must not count as done.

        :param failure: what the work raised.
        :param goes_on: the caller is sure to let ``failure`` go on, so it can carry the news of a loss.
        :param whole_task: the work is a whole task, so after a failure nothing that it left running is needed any more.
        """
        session, work = self._session, self._work
        if session and session.forked:
            return
        if missing := [name for name in names if name not in self.counts]:
            raise LockError(f"This hook does not hold {describe(missing)}.", missing[0].text)
        assert session
        assert work
        was_stopped = work.error is not None
        left = self.counts - Counter(names)
        freed = [name for name in names if name not in left]
        # release() in a `finally` is not told of an ordinary error.
        in_flight = None if goes_on else _error_in_flight()
        handled_before = [self._handled_before.pop(name, None) for name in freed]
        failed = failure is not None or in_flight not in (None, *handled_before)
        tags = [self._tags.pop(name, 0) for name in freed]
        if left:
            self.counts = left
            try:
                if failed and freed and not was_stopped:
                    work.stop_children(min(tags))
            finally:
                self._let_go(session, freed)
        else:
            aborted = failure is not None and not isinstance(failure, Exception)
            self._finish(session, work, freed, failed=failed, aborted=aborted, whole_task=whole_task)
        if (error := work.error) is None or failure is error:
            return
        if isinstance(failure, Interrupt):
            if self._interrupt_goes_on():
                return
            raise error.with_traceback(failure.__traceback__) from None
        # Once the work has been told to stop, its errors most likely come from that: a killed child, a dead socket.
        consequence = isinstance(failure, Exception if was_stopped else pymysql.Error)
        if failure is None or consequence or not goes_on:
            # Under an enclosing lock, raise a copy. Ours would keep the interrupt alive, which then could not repeat.
            raise copy.copy(error) if self._interrupt_goes_on() else error from failure
        failure.add_note(str(error))

    def _interrupt_goes_on(self) -> bool:
        """Whether an enclosing lock's work has to stop too. A LockError could be caught on the way there."""
        return bool(interrupts.stopping())

    def _let_go(self, session: Session, names: list[LockName]) -> None:
        if not names:
            return
        if session.ended:
            session.lose(session.ended, names=names)
            return
        try:
            if session.transactions.roll_back(f"the release of {describe(names)}", session.lease.release_timeout):
                log.warning("Rolled back writes that were still uncommitted at the release of %s.", describe(names))
            for name in reversed(names):  # The first name is the one that the next holder of them all waits for.
                session.claims[name].release(session)
        except LockLostError as error:
            session.lose(str(error), names=names)
        except pymysql.Error as error:
            fault = session.main.fault
            session.lose(f"its MySQL session {fault}" if fault else f"the release failed ({error})", names=names)
        except BaseException:
            session.lose("the release was cut short", names=names)
            raise

    def _finish(
        self, session: Session, work: Work, names: list[LockName], *, failed: bool, aborted: bool, whole_task: bool
    ) -> None:
        """Release the last names: first the work stops, then the locks go."""
        in_order = False
        try:
            self.counts.clear()  # If a timeout fires before this line, close() still finds the locks to release.
            work.finish(failed=failed, aborted=aborted, whole_task=whole_task)
            if not work.has_strays:
                work.end()
                self._let_go(session, names)
                in_order = not (session.ended or work.error)
        finally:
            self._work = None
            if work.has_strays:
                _linger(session, work)
                if not (work.error or whole_task):  # No lock was lost, so the hook may go on with a new session.
                    self._session = None
            elif in_order:
                session.work = None
            else:
                work.end()
                session.close("its work was stopped", holding=True)

    @shielded
    def close(self, failure: BaseException | None = None, *, goes_on: bool = True) -> None:
        """Release what is still held, and end the session."""
        try:
            if self.counts:
                self.counts = Counter(set(self.counts))
                self.release(sorted(self.counts), failure, goes_on=goes_on)
        finally:
            if self._session and not self._session.lingering:
                self._session.close("it was closed")

    def abandon(self) -> None:
        """The hook has been collected. Its locks stay until the process ends, since their work may go on."""
        if not self.counts:
            self.close()
        elif (session := self._session) and not session.ended:  # Nothing can commit its writes any more.
            with suppress(pymysql.Error):
                session.transactions.roll_back("the loss of its hook", session.lease.release_timeout)


def _error_in_flight() -> Exception | None:
    error = sys.exception()
    return error if isinstance(error, Exception) else None


def _linger(session: Session, work: Work) -> None:
    """A thread cannot be killed. Keep the locks until the work's threads have ended, or the process has."""

    def close_after_threads() -> None:
        work.outlast_strays()
        work.end()
        session.close("its work was stopped", holding=True)

    session.ended = session.ended or "its work was stopped"
    session.lingering = True
    threading.Thread(target=close_after_threads, name=f"{THREAD_PREFIX}linger", daemon=True).start()
