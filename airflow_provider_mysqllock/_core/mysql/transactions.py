"""The user's SQL on the lock's session.

Callers of ``get_conn()`` expect a connection of their own, which they close. Each gets a handle instead. All
handles share the one transaction of the main connection, so we record what each has at stake in it. A handle that
has less at stake than another leaves the transaction instead of ending it. A handle that loses its writes or row
locks all the same gets an error before it can commit the rest of its work.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Self
from weakref import WeakKeyDictionary, ref

import pymysql

from airflow_provider_mysqllock._core.mysql.connection import Connection
from airflow_provider_mysqllock._core.mysql.statements import Stake, commits_first, rolls_back, stake_of
from airflow_provider_mysqllock._core.process.mutex import Mutex
from airflow_provider_mysqllock.errors import LockError

log = logging.getLogger(__name__)

_OTHER_COMMIT = "a commit elsewhere on the same session"
_OTHER_ROLLBACK = "a rollback elsewhere on the same session"


class Transactions:
    """The state of a session's transaction.

    :param ensure_usable: raises if the session may no longer be used.
    :param on_stream: called when a statement leaves part of its answer unread.
    """

    def __init__(self, conn: Connection, ensure_usable: Callable[[], None], on_stream: Callable[[], None]) -> None:
        self.conn = conn
        self.ensure_usable = ensure_usable
        self.on_stream = on_stream
        self.mutex = Mutex()
        """Held for a whole hook method or ``transaction()``, so that threads do not commit each other's halves."""
        self.blocks: list[Handle] = []
        """The handles of the open ``transaction()`` blocks, outermost first."""
        self.stakes: WeakKeyDictionary[Handle, Stake] = WeakKeyDictionary()
        """The handles that take part in the transaction. One that the program drops disappears from here."""
        self.total = Stake.NOTHING
        """The highest stake in the transaction, counting handles that have left it or were dropped."""
        self.undid_dropped_writes = False
        self._last: ref[Handle] | None = None
        """The handle of the last statement, until the server has been asked what that statement did."""

    def call(self, exchange: Callable[..., Any], *args: Any) -> Any:
        self.ensure_usable()
        return self.conn.call(exchange, *args)

    def stake(self, handle: Handle) -> Stake:
        return self.stakes.get(handle, Stake.NOTHING)

    def add_stake(self, handle: Handle, stake: Stake) -> None:
        self.total = max(self.total, stake)
        self._last = ref(handle)
        for block in self.blocks:
            self.stakes[block] = max(self.stake(block), stake)
        if self.blocks and stake == Stake.ROW_LOCKS:  # They are the block's, and are meant to end with it.
            stake = Stake.SNAPSHOT
        self.stakes[handle] = max(self.stake(handle), stake)

    def others_stake(self, handle: Handle) -> Stake:
        """The most that anyone but this handle has at stake."""
        if self.blocks:
            return Stake.WRITES
        if self.total > self.stake(handle):
            return self.total
        return max((stake for other, stake in self.stakes.items() if other is not handle), default=Stake.NOTHING)

    def belongs_to(self, handle: Handle) -> bool:
        return self.stake(handle) > self.others_stake(handle)

    def refuse_to_commit_for_others(self, handle: Handle) -> None:
        """Raise if a commit of this handle would take another's writes or row locks with it."""
        stake = self.others_stake(handle)
        if stake == Stake.SNAPSHOT and self._reads_lock_rows():
            stake = Stake.ROW_LOCKS
        if stake >= Stake.ROW_LOCKS:
            raise LockError(
                f"Another connection of this hook has {'uncommitted writes' if stake == Stake.WRITES else 'row locks'}"
                ", and a commit here would end its transaction too. Commit it or roll it back first, or put both "
                "in one hook.transaction()."
            )

    def _reads_lock_rows(self) -> bool:
        levels = self.conn.rows("SHOW VARIABLES WHERE Variable_name IN ('transaction_isolation','tx_isolation')")
        return any(level == "SERIALIZABLE" for _, level in levels)

    def catch_up(self, handle: Handle | None) -> None:
        """Ask the server what has become of the transaction, where it matters to this handle's next step.

        Any error may have rolled it back. And what looked like a plain read may have written, in a stored function.
        """
        conn = self.conn
        error, conn.last_error = conn.last_error, None
        last = self._last and self._last()
        changes_hands = self._last and (last is not handle or len(self.stakes) > 1)
        if not self.total or not (error or (changes_hands and self.total == Stake.SNAPSHOT and not self.blocks)):
            return
        self.call(conn.refresh_status)
        if not conn.in_transaction:
            self.ended(f"the server ({error})" if error else _OTHER_COMMIT, rolled_back=bool(error))
        elif self.total == Stake.SNAPSHOT and conn.transaction_wrote:
            self.total = Stake.WRITES
            if last:
                self.add_stake(last, Stake.WRITES)
        self._last = None

    def end_if_dropped(self) -> None:
        """Roll back a transaction whose handles were all dropped, as closing connections of their own would have."""
        if self.total and not self.stakes:
            self.ensure_usable()
            if self.roll_back(_OTHER_ROLLBACK):
                self.undid_dropped_writes = True
                log.warning("Rolled back the writes of a connection that was dropped without a commit.")

    def is_open(self) -> bool:
        if self.total:
            self.catch_up(None)
            self.end_if_dropped()
        return bool(self.total or self.blocks)

    def commit(self, by: Handle) -> None:
        if self.total:
            self.call(self.conn.commit)
        else:
            self.ensure_usable()
        self.ended(_OTHER_COMMIT, rolled_back=False, by=by)

    def roll_back(self, cause: str, timeout: float | None = None) -> bool:
        """Roll back, and make the next commit of each writer fail. True if that undid a write."""
        wrote = self.total == Stake.WRITES
        if self.total:
            self.conn.call(self.conn.rollback, timeout=timeout)
            self.ended(cause, rolled_back=True)
        return wrote

    def ended(self, cause: str, *, rolled_back: bool, by: Handle | None = None) -> None:
        """Forget the transaction, and tell each handle but ``by`` what it has lost."""
        stakes, self.stakes = self.stakes, WeakKeyDictionary()
        self.total, self._last = Stake.NOTHING, None
        for handle, stake in stakes.items():
            if handle is not by and stake == Stake.WRITES and rolled_back:
                handle.undone_by = cause
            elif handle is not by and stake == Stake.ROW_LOCKS:
                handle.unlocked_by = cause


class Handle:
    """A PyMySQL connection in all but this: ``close()`` leaves the session open.

    :param owner: kept alive for as long as the handle is.
    """

    def __init__(self, shared: Transactions, owner: object) -> None:
        self.undone_by: str | None = None
        """What rolled back this handle's writes."""
        self.unlocked_by: str | None = None
        """What freed the rows that this handle had locked."""
        self._shared = shared
        self._conn = shared.conn
        self._owner = owner
        self._autocommit = False
        self._result: Any = None  # A cursor looks for its connection's last result under this name.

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
        shared, conn, stake = self._shared, self._conn, stake_of(sql)
        with shared.mutex, conn.mutex:
            self._prepare(stake)
            shared.add_stake(self, Stake.SNAPSHOT)
            try:
                affected: int = shared.call(conn.query, sql, unbuffered)
            except pymysql.Error:
                with suppress(pymysql.Error, LockError):
                    self._note_failure(sql, stake)
                raise
            self._note_result(stake, rolled_back=rolls_back(sql))
            return affected

    def next_result(self, unbuffered: bool = False) -> int:
        with self._conn.mutex:
            if self._result is not self._conn.result:  # A later statement has drained the rest.
                self._result.has_next = False
                return 0
            affected: int = self._shared.call(self._conn.next_result, unbuffered)
            self._note_result(Stake.SNAPSHOT)
            return affected

    def _prepare(self, stake: Stake) -> None:
        """Make the connection ready for a statement, or refuse the statement."""
        shared = self._shared
        shared.catch_up(self)
        # A write may join those of a dropped handle, since a commit on one handle commits for all.
        if stake != Stake.WRITES or shared.total == Stake.SNAPSHOT or self._commits_by_itself():
            shared.end_if_dropped()
        if stake == Stake.ROW_LOCKS:
            self.unlocked_by = None
        elif stake == Stake.WRITES:
            if self.unlocked_by:
                raise LockError(
                    f"Nothing was written: the rows that this connection had locked were freed by {self.unlocked_by}. "
                    "Roll back, and read them again."
                )
            if self._commits_by_itself() and not shared.blocks:
                shared.refuse_to_commit_for_others(self)
        self._set_up_connection(keep_mode=self._stays_in_transaction(stake))

    def _commits_by_itself(self) -> bool:
        return self._autocommit

    def _stays_in_transaction(self, stake: Stake) -> bool:
        """Whether the autocommit mode must be left alone, because switching it on would commit."""
        return self._shared.others_stake(self) >= Stake.ROW_LOCKS

    def _set_up_connection(self, *, keep_mode: bool = False) -> None:
        shared, conn = self._shared, self._conn
        if not conn.settings_pinned:
            shared.call(conn.pin_settings)
        if conn.get_autocommit() != self._autocommit and not keep_mode:
            shared.call(conn.autocommit, self._autocommit)
            if not conn.in_transaction:
                shared.ended(_OTHER_COMMIT, rolled_back=False, by=self)

    def _note_result(self, stake: Stake, *, rolled_back: bool = False) -> None:
        shared, conn = self._shared, self._conn
        result = self._result = conn.result
        if result.unbuffered_active:
            shared.on_stream()
        if result.description is not None:
            # An answer with rows does not say whether a transaction is open. CALL and INSERT ... RETURNING give one.
            if stake == Stake.WRITES and not conn.streaming:
                shared.call(conn.refresh_status)
            else:
                may_be_open = conn.in_transaction or not conn.get_autocommit()
                shared.add_stake(self, stake if may_be_open else Stake.SNAPSHOT)
                return
        if conn.in_transaction:
            shared.add_stake(self, Stake.WRITES if result.affected_rows and not result.description else stake)
        else:
            shared.ended(_OTHER_ROLLBACK if rolled_back else _OTHER_COMMIT, rolled_back=rolled_back, by=self)
            if result.has_next:
                shared.add_stake(self, Stake.SNAPSHOT)

    def _note_failure(self, sql: bytes, stake: Stake) -> None:
        shared, conn = self._shared, self._conn
        if commits_first(sql):
            shared.call(conn.refresh_status)
            if not conn.in_transaction:
                shared.ended(_OTHER_COMMIT, rolled_back=False, by=self)
        shared.catch_up(self)
        if shared.total and not shared.blocks:  # A procedure that fails leaves its earlier writes in the transaction.
            shared.add_stake(self, stake)

    def autocommit(self, value: bool) -> None:
        self._autocommit = bool(value)

    def get_autocommit(self) -> bool:
        return self._autocommit

    def ping(self, reconnect: bool = False) -> None:
        """Never reconnects: a new session would not hold the lock."""
        self._shared.call(self._conn.ping, False)

    def begin(self) -> None:
        shared = self._shared
        with shared.mutex:
            if not shared.blocks:
                shared.catch_up(self)
                shared.end_if_dropped()
                shared.refuse_to_commit_for_others(self)  # Beginning a transaction commits the one before it.
                self.unlocked_by = None
                self.query("START TRANSACTION")  # Under sql_mode=ORACLE, BEGIN opens a block of code.

    def commit(self) -> None:
        """Commit the session's transaction. Inside ``transaction()``, leave that to the end of the block."""
        shared = self._shared
        with shared.mutex:
            self._refuse_if_undone()
            dropped, shared.undid_dropped_writes = shared.undid_dropped_writes, False
            if dropped and shared.total < Stake.WRITES and not shared.blocks:
                raise LockError(
                    "Nothing was committed: the connection that wrote was dropped, and its writes were rolled back. "
                    "Keep the connection from get_conn() until you have committed on it."
                )
            if self._reads_beside_others():
                self._leave()
            elif not shared.blocks:
                shared.commit(self)

    def _refuse_if_undone(self) -> None:
        self._shared.catch_up(self)
        self.unlocked_by = None
        if cause := self.undone_by:
            self._roll_back_for_all()
            raise LockError(f"Nothing was committed: this transaction had been rolled back by {cause}.")

    def _reads_beside_others(self) -> bool:
        """Whether ending the transaction would only take away another handle's snapshot or row locks."""
        shared = self._shared
        if shared.total == Stake.SNAPSHOT and self._conn.transaction_wrote is None:
            return False  # A proxy hides whether a stored function has written.
        return self in shared.stakes and shared.total < Stake.WRITES and not shared.belongs_to(self)

    def _leave(self) -> None:
        self._shared.stakes.pop(self, None)

    def rollback(self) -> None:
        with self._shared.mutex:
            self._shared.undid_dropped_writes = False
            if self._reads_beside_others() and not self._shared.blocks:
                self._leave()
                self.undone_by = self.unlocked_by = None
            else:
                self._roll_back_for_all()

    def _roll_back_for_all(self) -> None:
        # A session that is gone has rolled back already, and an error here would hide the one being handled.
        with suppress(pymysql.Error):
            self._shared.roll_back(_OTHER_ROLLBACK)
        self.undone_by = self.unlocked_by = None

    def close(self) -> None:
        """Roll back this handle's writes. If it has only read, leave the transaction to any other that needs it."""
        shared = self._shared
        with shared.mutex:
            if shared.belongs_to(self) or (shared.stake(self) == Stake.WRITES and not shared.blocks):
                self._roll_back_for_all()
            self._leave()


class GuestHandle(Handle):
    """For the hook's methods and SQLAlchemy, which commit or roll back after every read as a matter of course."""

    def __exit__(self, *exc_info: object) -> None:
        try:
            if self._autocommit and not self._conn.get_autocommit() and not any(exc_info):
                self.commit()  # It ran in another's transaction, so the server has not committed it.
        finally:
            self.close()

    def _commits_by_itself(self) -> bool:
        return True

    def _stays_in_transaction(self, stake: Stake) -> bool:
        return super()._stays_in_transaction(stake) or (stake != Stake.WRITES and bool(self._shared.others_stake(self)))

    def commit(self) -> None:
        shared = self._shared
        with shared.mutex:
            shared.ensure_usable()
            if self not in shared.stakes and not self.undone_by:
                return
            self._refuse_if_undone()
            if shared.blocks or self._reads_beside_others() or shared.stake(self) < shared.total:
                self._leave()
                return
            if shared.total == Stake.WRITES and not shared.belongs_to(self):
                shared.refuse_to_commit_for_others(self)
            shared.commit(self)

    def rollback(self) -> None:
        shared = self._shared
        with shared.mutex:
            if shared.stake(self) == Stake.WRITES or shared.belongs_to(self):
                self._roll_back_for_all()
            self._leave()
            self.undone_by = self.unlocked_by = None

    def close(self) -> None:
        with self._shared.mutex:
            if not self._shared.blocks:
                self.rollback()
            self._leave()


@contextmanager
def transaction(shared: Transactions, owner: object) -> Iterator[Any]:
    """Yield a cursor; commit at the end of the block, or roll back. An inner block is a savepoint."""
    with shared.mutex:
        handle = Handle(shared, owner)
        savepoint = f"SAVEPOINT mysqllock_{len(shared.blocks)}" if shared.blocks else None
        if savepoint:
            handle.query(savepoint)
        else:
            handle.begin()
            shared.undid_dropped_writes = False
        shared.blocks.append(handle)
        try:
            with handle.cursor() as cursor:
                yield cursor
        except BaseException:
            if not savepoint:
                handle.rollback()
            elif not handle.undone_by:
                try:
                    handle.query(f"ROLLBACK TO {savepoint}")
                except pymysql.Error, LockError:  # An implicit commit drops savepoints. The outer block must fail.
                    handle.rollback()
            raise
        finally:
            shared.blocks.remove(handle)
        handle.commit()
