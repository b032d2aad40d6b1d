"""The user's SQL on the lock's session.

Callers of ``get_conn()`` expect a connection of their own, which they close. Each gets a handle instead. The
handles share the session's one transaction, and see to it that none loses another's writes in silence.
"""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Self

import pymysql
from pymysql.constants import ER

from airflow_provider_mysqllock._core.mysql.connection import Connection, has_code
from airflow_provider_mysqllock.errors import LockError

_READ = re.compile(rb"(?:\s|\(|/\*.*?\*/|(?:--|#)[^\n]*\n)*+(?:SELECT|WITH|SHOW|DESC|EXPLAIN|SET|DO|USE)", re.I | re.S)


class Transactions:
    """The state of a session's transaction.

    :param ensure_usable: raises if the session may no longer be used.
    :param on_stream: called when a statement leaves part of its answer unread.
    """

    def __init__(self, conn: Connection, ensure_usable: Callable[[], None], on_stream: Callable[[], None]) -> None:
        self.conn = conn
        self.on_stream = on_stream
        self.mutex = threading.RLock()
        """Held for a whole hook method or ``transaction()``, so that threads do not commit each other's halves."""
        self.depth = 0
        """How many ``transaction()`` blocks are open."""
        self.writers: set[Handle] = set()
        self.used = False
        """Whether a statement has run since the last commit or rollback."""
        self._ensure_usable = ensure_usable

    def call(self, exchange: Callable[..., Any], *args: Any) -> Any:
        self._ensure_usable()
        try:
            return self.conn.call(exchange, *args)
        except pymysql.Error as error:
            # A deadlock ends the whole transaction, and so does a timeout under innodb_rollback_on_timeout.
            if self.writers and has_code(error, ER.LOCK_DEADLOCK, ER.LOCK_WAIT_TIMEOUT):
                self.conn.call(self.conn.ping, False)
                if not self.conn.in_transaction:
                    self._undone(f"the server ({error.args[-1]})")
            raise

    def is_open(self) -> bool:
        if self.used and (self.conn.streaming or not self.conn.in_transaction):
            self.call(self.conn.ping, False)  # An answer with rows did not update the status.
            self.used = self.conn.in_transaction
        return self.used or self.depth > 0

    def commit(self) -> None:
        if self.used:
            self.call(self.conn.commit)
        else:
            self._ensure_usable()
        self.writers.clear()
        self.used = False

    def roll_back(self, cause: str, timeout: float | None = None) -> bool:
        """Roll back, and make the next commit of each writer fail. True if that undid a write."""
        wrote = bool(self.writers)
        if self.used:
            self.conn.call(self.conn.rollback, timeout=timeout)
        self._undone(cause)
        self.used = False
        return wrote

    def _undone(self, cause: str) -> None:
        for handle in self.writers:
            handle.undone_by = cause
        self.writers.clear()


class Handle:
    """A PyMySQL connection in all but this: ``close()`` leaves the session open.

    :param owner: kept alive for as long as the handle is.
    """

    def __init__(self, shared: Transactions, owner: object) -> None:
        self.undone_by: str | None = None
        self._shared = shared
        self._conn = shared.conn
        self._owner = owner
        self._autocommit = False
        self._result: Any = None

    def __getattr__(self, name: str) -> Any:
        if name in ("connect", "_conn"):
            raise AttributeError(name)
        attribute = getattr(self._conn, name)
        if name in ("select_db", "show_warnings", "set_charset", "set_character_set", "kill"):
            return partial(self._shared.call, attribute)
        return attribute

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def cursor(self, cursor: Any = None) -> Any:
        cursor_class: Any = cursor or self._conn.cursorclass
        return cursor_class(self)

    def query(self, sql: str | bytes, unbuffered: bool = False) -> int:
        if isinstance(sql, str):  # Here, where a failure is not taken for a statement cut short.
            sql = sql.encode(self._conn.encoding, "surrogateescape")
        shared = self._shared
        writes = not _READ.match(sql)
        with shared.mutex, self._conn.mutex:
            if writes:
                self._before_write()
            self._set_mode()
            return self._read(writes, self._conn.query, sql, unbuffered)

    def write_and_commit(self, sql: str, statements: int) -> int:
        """A whole transaction in one round trip. Returns the first statement's insert id.

        The caller holds ``mutex``, and rolls back on an error.
        """
        shared, conn = self._shared, self._conn
        request = f"{sql};COMMIT".encode(conn.encoding, "surrogateescape")
        self._set_mode()
        shared.used = True
        insert_id: int = shared.call(conn.read_insert_id, request, statements + 1)
        shared.used = False
        return insert_id

    def _set_mode(self) -> None:
        # Switching autocommit on would commit.
        if self._conn.get_autocommit() != self._autocommit and not self._is_in_anothers_transaction():
            self._shared.call(self._conn.autocommit, self._autocommit)

    def _before_write(self) -> None:
        pass

    def _is_in_anothers_transaction(self) -> bool:
        return bool(self._shared.depth or self._shared.writers - {self})

    def next_result(self, unbuffered: bool = False) -> int:
        with self._conn.mutex:
            if self._result is not self._conn.result:  # A later statement has drained the rest.
                self._result.has_next = False
                return 0
            return self._read(False, self._conn.next_result, unbuffered)

    def _read(self, writes: bool, exchange: Callable[..., int], *args: Any) -> int:
        shared = self._shared
        shared.used = True
        affected: int = shared.call(exchange, *args)
        result = self._result = self._conn.result
        if result.description is not None:
            # The status is not known after rows, which CALL and INSERT ... RETURNING give too.
            if writes and (self._conn.in_transaction or not self._conn.get_autocommit()):
                shared.writers.add(self)
            if result.unbuffered_active:
                shared.on_stream()
        elif not self._conn.in_transaction:
            shared.writers.clear()
            shared.used = bool(result.has_next)
        elif writes or affected:
            shared.writers.add(self)
        return affected

    def autocommit(self, value: bool) -> None:
        self._autocommit = bool(value)

    def get_autocommit(self) -> bool:
        return self._autocommit

    def ping(self, reconnect: bool = False) -> None:
        """Never reconnects: a new session would not hold the lock."""
        self._shared.call(self._conn.ping, False)

    def begin(self) -> None:
        if not self._shared.depth:
            self.query("BEGIN")

    def commit(self) -> None:
        """Commit the session's transaction. Inside ``transaction()``, leave that to the end of the block."""
        shared = self._shared
        if self.undone_by:
            cause = self.undone_by
            Handle.rollback(self)
            raise LockError(f"Nothing was committed: this transaction had been rolled back by {cause}.")
        with shared.mutex:
            if not shared.depth:
                shared.commit()

    def rollback(self) -> None:
        # A session that is gone has rolled back already, and an error here would hide the one being handled.
        with self._shared.mutex, suppress(pymysql.Error):
            self._shared.roll_back("a rollback elsewhere on the same session")
        self.undone_by = None

    def close(self) -> None:
        """Roll back what is uncommitted, unless the transaction is someone else's too."""
        with self._shared.mutex:
            if not self._is_in_anothers_transaction():
                self.rollback()


class GuestHandle(Handle):
    """For the hook's methods and SQLAlchemy, which commit or roll back after every read as a matter of course."""

    def _before_write(self) -> None:
        if not self._shared.depth and self._is_in_anothers_transaction():
            raise LockError(
                "Another connection of this hook has uncommitted writes, which this statement's commit would take "
                "with it. Commit them first, or put both in one hook.transaction()."
            )

    def commit(self) -> None:
        shared = self._shared
        with shared.mutex:
            if self in shared.writers:
                self._before_write()
            if self.undone_by or not self._is_in_anothers_transaction():
                super().commit()
            shared.writers.discard(self)

    def rollback(self) -> None:
        with self._shared.mutex:
            if self in self._shared.writers or not self._is_in_anothers_transaction():
                super().rollback()


@contextmanager
def transaction(shared: Transactions, owner: object) -> Iterator[Any]:
    """Yield a cursor; commit at the end of the block, or roll back. An inner block is a savepoint."""
    with shared.mutex:
        handle = Handle(shared, owner)
        savepoint = f"SAVEPOINT mysqllock_{shared.depth}" if shared.depth else None
        if shared.writers and not savepoint:
            raise LockError("A connection from get_conn() has uncommitted writes. Commit them or roll back first.")
        handle.query(savepoint or "BEGIN")
        shared.writers.add(handle)
        shared.depth += 1
        try:
            with handle.cursor() as cursor:
                yield cursor
        except BaseException:
            if not savepoint:
                handle.rollback()
            elif not handle.undone_by:
                with suppress(pymysql.Error, LockError):
                    handle.query(f"ROLLBACK TO {savepoint}")
            raise
        finally:
            shared.depth -= 1
        handle.commit()
