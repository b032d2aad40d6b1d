"""One persistent MySQL session, and the named locks that it holds."""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from airflow.providers.mysql.hooks.mysql import MySqlHook
from airflow.sdk import conf
from airflow.sdk.exceptions import AirflowSkipException, DownstreamTasksSkipped

from airflow_provider_mysqllock import _airflow
from airflow_provider_mysqllock._airflow.wrapping import LEAVING
from airflow_provider_mysqllock._core.lock import blockers, holders, options
from airflow_provider_mysqllock._core.lock.claims import Claim, claims_for
from airflow_provider_mysqllock._core.lock.locker import Locker
from airflow_provider_mysqllock._core.lock.names import LockName, Names, parse_name, parse_names
from airflow_provider_mysqllock._core.lock.session import Session, Settings
from airflow_provider_mysqllock._core.lock.waiting import Request, Wait
from airflow_provider_mysqllock._core.mysql import transactions
from airflow_provider_mysqllock._core.mysql.endpoint import Endpoint, normalise_extra
from airflow_provider_mysqllock._core.process.interrupts import shielded
from airflow_provider_mysqllock._values.holder import Holder, TaskIdentity
from airflow_provider_mysqllock._values.parsing import Seconds, parse_flag, parse_timeout
from airflow_provider_mysqllock.errors import LockBusyError, LockError

if TYPE_CHECKING:
    from sqlalchemy.engine import Engine

__all__ = ["HeldLock", "Holder", "MySqlLockHook", "get_current_lock"]

_POOL_OPTIONS = ("poolclass", "pool_size", "max_overflow", "pool_timeout", "pool_use_lifo")
_TOKEN_VARIABLE = "MYSQL_LOCK_FENCING_TOKEN"
_inherited_token = os.environ.get(_TOKEN_VARIABLE)
_held: list[HeldLock] = []
"""The open ``with`` blocks of all threads. Change it one item at a time, and loop over a copy."""


class MySqlLockHook(MySqlHook):
    """A ``MySqlHook`` whose locks and SQL all use one session, which lasts until the hook is closed.

    .. code-block:: python

        with MySqlLockHook("billing") as hook, hook.lock("billing.refresh", timeout=3):
            hook.run("UPDATE ...")

    If a lock is lost, the thread that took it is interrupted and gets ``LockLostError`` at the release.

    :param mysql_conn_id: an ordinary MySQL connection. It needs no schema and no grant.
    :param lease: how long a vanished holder keeps its locks. Default: ``[mysqllock] lease``.
    :param force_stop: whether processes may be killed to stop the work, this one too. Default: only in a
        worker's task process.
    """

    def __init__(
        self,
        mysql_conn_id: str = options.DEFAULT_CONN_ID,
        *,
        lease: Seconds | None = None,
        force_stop: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(mysql_conn_id=options.parse_conn_id(mysql_conn_id), **kwargs)
        self.lease = configured_lease() if lease is None else options.parse_lease(lease)
        self._force_stop = None if force_stop is None else parse_flag("force_stop", force_stop)
        self._start_afresh()

    @property
    def force_stop(self) -> bool:
        # Not decided in __init__: a hook may be made while the DAG file is read, before its task runs.
        in_task = _airflow.in_task_process()  # Asking also keeps interrupts out of requests to the supervisor.
        return in_task if self._force_stop is None else self._force_stop

    def __getstate__(self) -> dict[str, Any]:
        """A copy has a session of its own."""
        if self._locker.counts:
            raise LockError(
                "A hook that holds a lock cannot be copied or pickled: the copy's SQL would not be under it."
            )
        return {key: value for key, value in vars(self).items() if key not in ("_locker", "_closes_on_exit", "_log")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = dict(state)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._locker = Locker(self.lease)
        self._closes_on_exit: list[bool] = []
        weakref.finalize(self, self._locker.abandon)

    def __enter__(self) -> Self:
        # `with get_current_lock().hook as hook:` must not end the task's lock.
        self._closes_on_exit.append(not (self._closes_on_exit or self._locker.counts))
        self._locker.forget_ended_session()
        return self

    @shielded
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._closes_on_exit.pop():
            for lock in _held[:]:
                if lock.hook is self:
                    _held.remove(lock)
            _export_token()
            self._locker.close(_failure(error), goes_on=_can_report_loss(error))

    @shielded
    def close(self) -> None:
        """Release what is still held and end the session. Raises ``LockLostError`` if a lock was lost."""
        if self._locker.is_working and any(lock.hook is self for lock in _held[:]):
            raise LockError("This hook cannot be closed inside its own lock. It is released when the block ends.")
        self._locker.close(_abort_in_flight(), goes_on=False)

    def lock(self, name: Names, timeout: Seconds | None = 0, *, max_holders: int | None = 1) -> HeldLock:
        """Hold a name, or all of a list of names, for a ``with`` block.

        :param timeout: how long to wait. ``None`` or negative: no limit.
        :param max_holders: share the name with others, up to this many in all. ``None``: with any who share it.
        :raises LockBusyError: someone else still holds it when the timeout ends.
        :raises LockError: the server gave NULL or an error. Nothing is held.
        :raises LockLostError: at the end of the block, if the lock did not hold throughout.
        """
        return HeldLock(self, self._request(name, timeout, max_holders))

    @shielded
    def acquire(self, name: Names, timeout: Seconds | None = 0, *, max_holders: int | None = 1) -> bool:
        """Like :meth:`lock`, but gives False when busy. Call :meth:`release` in a ``finally``, once for each True."""
        try:
            self._locker.acquire(self._settings, self._request(name, timeout, max_holders), force_stop=self.force_stop)
        except LockBusyError:
            return False
        return True

    @shielded
    def release(self, name: Names) -> None:
        """Release a lock, after rolling back what is uncommitted.

        :raises LockLostError: the lock did not hold throughout.
        """
        self._locker.release(self._as_held(name), _abort_in_flight(), goes_on=False)

    def holder(self, name: str) -> Holder | None:
        """Who has the lock, or ``None`` if it is free. Of several, the first."""
        return next(iter(self.holders(name)), None)

    def holders(self, name: str) -> list[Holder]:
        """Everyone who has the lock."""
        wanted, marker = parse_name(name), self._session().open_marker()
        return list(holders.describe_holders(marker, blockers.holder_ids(marker, wanted)).values())

    def transaction(self) -> AbstractContextManager[Any]:
        """Yield a cursor, and commit at the end of the block or roll back on an error.

        The hook's other methods join the transaction instead of committing. An inner block is a savepoint.
        """
        return transactions.transaction(self._session().transactions, self)

    def get_conn(self) -> Any:
        """The session, as a DB-API connection. Closing it rolls back what is uncommitted and keeps the session."""
        return transactions.Handle(self._session().transactions, self)

    # The inherited bulk methods commit on a connection from get_conn(), which would commit others' writes too.

    def bulk_load(self, table: str, tmp_file: str) -> None:
        with self.transaction():
            super().bulk_load(table, tmp_file)

    def bulk_load_custom(self, table: str, tmp_file: str, *args: Any, **kwargs: Any) -> None:
        with self.transaction():
            super().bulk_load_custom(table, tmp_file, *args, **kwargs)

    def bulk_dump(self, table: str, tmp_file: str) -> None:
        with self.transaction():
            super().bulk_dump(table, tmp_file)

    # The quotes keep inspect.signature from failing on a name that is imported only for type checking.
    def get_sqlalchemy_engine(self, engine_kwargs: dict[str, Any] | None = None) -> "Engine":  # noqa: UP037
        """An engine whose connections are all the session."""
        from sqlalchemy import NullPool, create_engine
        from sqlalchemy.engine import URL

        # The URL opens nothing, so it has no password. The pool's options have nothing to act on.
        connection = self.connection
        url = URL.create(
            "mysql+pymysql", connection.login, None, connection.host, connection.port, self.schema or connection.schema
        )
        kept = {key: value for key, value in (engine_kwargs or {}).items() if key not in _POOL_OPTIONS}
        return create_engine(
            url,
            creator=lambda: transactions.GuestHandle(self._session().transactions, self),
            poolclass=NullPool,
            **kept,
        )

    @contextmanager
    def _create_autocommit_connection(self, autocommit: bool = False) -> Iterator[Any]:
        shared = self._session().transactions
        with shared.mutex, transactions.GuestHandle(shared, self) as handle:
            handle.autocommit(autocommit)
            yield handle

    def _request(self, name: Names, timeout: Seconds | None, max_holders: int | None) -> Request:
        count = options.parse_max_holders(max_holders)
        # On MariaDB each spelling is a lock of its own to plain clients, which an exclusive holder keeps out.
        names = parse_names(name) if count == 1 else self._as_held(name)
        return Request(claims_for(names, count), Wait(parse_timeout("timeout", timeout)))

    def _as_held(self, name: Names) -> list[LockName]:
        """The names, each in the letter case in which this hook holds it, if it does."""
        counts = self._locker.counts
        held = {one.key: one for one in counts}
        return list(dict.fromkeys(one if one in counts else held.get(one.key, one) for one in parse_names(name)))

    def _session(self) -> Session:
        return self._locker.session(self._settings)

    def _settings(self) -> Settings:
        task = run = None
        if context := _airflow.current_context():
            ti = context["ti"]
            index = -1 if ti.map_index is None else ti.map_index
            task = TaskIdentity(ti.dag_id, ti.task_id, ti.run_id, index, ti.try_number)
            run = _airflow.run_key(context)
        main_args = {"local_infile": self.local_infile, "init_command": self.init_command}
        # The session must not keep the hook alive, or a hook that was dropped would never close it.
        fresh_endpoint = partial(_endpoint_of, weakref.ref(self))
        return Settings(self._endpoint(), fresh_endpoint, self.lease, configured_failover_delay(), task, run, main_args)

    def _endpoint(self) -> Endpoint:
        connection = self.connection
        extra = connection.extra_dejson
        if not extra and (connection.extra or "").strip() not in ("", "{}", "null"):
            # Airflow logs the parse error and gives no extras, which would drop a demand for TLS.
            raise ValueError(f"Connection {self.get_conn_id()!r}: its extras are not valid JSON.")
        password, port = connection.password, connection.port
        if parse_flag("iam", normalise_extra(extra).get("iam", False)):
            password, port = self.get_iam_token(connection)
        return Endpoint.parse(
            self.get_conn_id(),
            host=connection.host,
            port=port,
            login=connection.login,
            password=password,
            schema=self.schema or connection.schema,
            extra=extra,
        )


class HeldLock:
    """What ``with hook.lock(...)`` and :func:`get_current_lock` give. Its constructor is not public."""

    def __init__(self, hook: MySqlLockHook, request: Request, *, whole_task: bool = False) -> None:
        self.hook = hook
        """The hook whose session holds the lock."""
        self._request = request
        self._whole_task = whole_task
        self._thread = 0
        self._claims: list[Claim] = []

    @property
    def fencing_token(self) -> int:
        """A number that rises with every hold of the name. What you write to can refuse a lower one."""
        if not self._claims:
            raise LockError("A lock has a fencing token only once it is held.")
        return max(claim.fencing_token for claim in self._claims)

    @property
    def names(self) -> list[str]:
        return sorted(name.text for name in self._request.names)

    @shielded
    def __enter__(self) -> Self:
        self.hook._locker.acquire(self.hook._settings, self._request, force_stop=self.hook.force_stop)
        self._thread = threading.get_ident()
        self._claims = self._request.held
        _held.append(self)
        _export_token()
        return self

    @shielded
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self in _held:  # If the hook's own block ended first, it has released the lock.
            _held.remove(self)
            _export_token()
            self.hook._locker.release(
                self._request.names, _failure(error), whole_task=self._whole_task, goes_on=_can_report_loss(error)
            )


class Internals:
    """What the rest of this package may use of a hook. It is not for DAGs."""

    def __init__(self, hook: MySqlLockHook) -> None:
        self._hook = hook

    def session(self) -> Session:
        """The hook's session, which is opened if need be."""
        return self._hook._session()

    def open_session(self) -> Session | None:
        """The hook's session, if it has been opened."""
        return self._hook._locker.open_session

    def endpoint(self) -> Endpoint:
        return self._hook._endpoint()

    def task_lock(self, request: Request, on_kill: Callable[[], None]) -> HeldLock:
        """The lock around a whole task, which every thread of the task finds with :func:`get_current_lock`."""
        self._hook._locker.on_kill = on_kill
        return HeldLock(self._hook, request, whole_task=True)


def internals(hook: MySqlLockHook) -> Internals:
    return Internals(hook)


def claims_of(lock: HeldLock) -> list[Claim]:
    """The claims behind a held lock. Like :class:`Internals`, this is not for DAGs."""
    return lock._claims


def get_current_lock() -> HeldLock:
    """The innermost lock that this thread holds in a ``with`` block, or else the lock of the running task."""
    for lock in _held[::-1]:
        if lock._thread == threading.get_ident() or lock._whole_task:
            return lock
    raise LockError("No MySQL lock is held here. Call get_current_lock() in a locked task or a hook.lock() block.")


def configured_lease() -> float:
    value = conf.get("mysqllock", "lease", fallback=str(options.DEFAULT_LEASE))
    return options.parse_lease(value, "[mysqllock] lease")


def configured_failover_delay() -> float:
    value = conf.get("mysqllock", "failover_delay", fallback=str(options.DEFAULT_FAILOVER_DELAY))
    return options.parse_failover_delay(value)


def _export_token() -> None:
    """Give child processes the token of the main thread's innermost lock. Other threads share its environment."""
    if (thread := threading.get_ident()) != threading.main_thread().ident:
        return
    tokens = [str(lock.fencing_token) for lock in _held[:] if lock._thread == thread]
    if token := tokens[-1] if tokens else _inherited_token:
        os.environ[_TOKEN_VARIABLE] = token
    else:
        os.environ.pop(_TOKEN_VARIABLE, None)


def _endpoint_of(reference: weakref.ref[MySqlLockHook]) -> Endpoint:
    hook = reference()
    assert hook, "Only a hook's own methods open its second connection."
    return hook._endpoint()


def _failure(error: BaseException | None) -> BaseException | None:
    """Some exceptions are a way to end well. A lost lock must not be allowed to hide behind one."""
    ends_well = isinstance(error, AirflowSkipException | DownstreamTasksSkipped | GeneratorExit)
    return None if ends_well or (type(error) is SystemExit and not error.code) else error


def _can_report_loss(error: BaseException | None) -> bool:
    """False for a deferral and the like. The task may still end green after one, so a loss must be raised instead."""
    return not isinstance(error, tuple(LEAVING))


def _abort_in_flight() -> BaseException | None:
    """In a ``finally``: the interrupt, timeout or Ctrl-C that is cutting the work short."""
    error = _failure(sys.exception())
    return None if isinstance(error, Exception) else error
