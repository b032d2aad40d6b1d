"""Issue numbers step by step: the order of the locks, the transaction, and when it is tried again.

The named locks come first and go after the commit, since the server does not detect a deadlock between them and
row locks. They are, in this order:

1. one for each series;
2. with ``once_per``, one for each row's values, so that two tries of a row take turns;
3. with ``once_per``, one for the whole table, which keeps writers of release 0.1 away: they take no lock for the
   values. They take the table's lock first, so outside a block this release waits for it with no other lock held.
   Its own writers share the lock, as ``Lendable`` describes.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pymysql
import tenacity
from pymysql.constants import ER

from airflow_provider_mysqllock._core.lock.transient import TransientLocks
from airflow_provider_mysqllock._core.mysql.connection import has_code
from airflow_provider_mysqllock._serials import SerialNumberError
from airflow_provider_mysqllock._serials.client import CONFLICTS, Client
from airflow_provider_mysqllock._serials.largest import Search
from airflow_provider_mysqllock._serials.numbering import Known, Numbering
from airflow_provider_mysqllock._serials.once import OncePer
from airflow_provider_mysqllock._serials.table import Table
from airflow_provider_mysqllock._serials.writes import Write
from airflow_provider_mysqllock.errors import LockBusyError

_NAMED_LOCK_DEADLOCK = 3058
_DEADLOCKS = (ER.LOCK_DEADLOCK, ER.CHECKREAD, _NAMED_LOCK_DEADLOCK)
_TABLE_LOCK_WAIT = 5
"""Seconds for which a commit waits for the table's lock. Its holder may be waiting for this very commit."""


class _OvertakenError(Exception):
    """Another writer got to a number or a row first."""


class Issued(NamedTuple):
    numbers: list[str]
    cursor: Any
    """``None`` if every row had its number already."""


@dataclass
class _Part:
    """The new rows of a call that are in one series, whatever their spelling."""

    known: Known
    places: list[int] = field(default_factory=list)
    numbers: range = range(0)


class Block:
    """The named locks of one transaction. Calls inside a ``transaction`` block share its ``Block``."""

    def __init__(self, client: Client) -> None:
        self.locks = TransientLocks(client.session)
        self.unconfirmed: list[tuple[OncePer, dict[int, str]]] = []
        """Rows whose ``once_per`` look-up may have missed another try, and must be repeated before the commit."""

    def confirm(self, client: Client) -> None:
        """Just before the commit, check that no other try has committed one of the unconfirmed rows."""
        if not self.unconfirmed:
            return
        with client.reader() as reader:
            deadline = min(client.deadline, time.monotonic() + _TABLE_LOCK_WAIT)
            for lendable in sorted({once.table_lock for once, _ in self.unconfirmed}):
                while not self.locks.own_or_borrow(lendable, client.deadline, keep_gate=True):
                    try:
                        self.locks.wait_to_own(lendable, deadline)
                    except LockBusyError as error:
                        raise _OvertakenError("a writer of an earlier release took the once_per lock") from error
            for once, numbers in self.unconfirmed:
                if rivals := once.rivals(reader, numbers):
                    raise _OvertakenError(
                        f"another try has meanwhile committed the same row, as {rivals[0] or 'a draft'}"
                    )


class Issue:
    """The numbers of one call.

    :param begin: opens a transaction, or a savepoint inside one, and gives its cursor.
    :param outer: the block that the call is made in, if any.
    """

    def __init__(self, client: Client, begin: Callable[[], AbstractContextManager[Any]], outer: Block | None) -> None:
        self.block = outer or Block(client)
        self._client = client
        self._begin = begin
        self._nested = outer is not None
        self._overtaken: dict[str, int] = {}
        """By fingerprint of a series, the largest number that another writer was found to have taken."""

    def retried[T](self, attempt: Callable[[], T]) -> T:
        """Repeat the attempt after each conflict with another transaction, until the call's timeout ends."""
        with self.explained():
            return tenacity.Retrying(
                # A deadlock has ended the outer block's transaction, or would come again while that holds its locks.
                retry=tenacity.retry_if_exception(
                    lambda error: _is_conflict(error) and not (self._nested and has_code(error, *_DEADLOCKS))
                ),
                wait=tenacity.wait_random_exponential(multiplier=0.002, max=0.1),
                # If another writer took the number, attempt once more even with timeout=0, since that needs no wait.
                stop=lambda state: (
                    time.monotonic() >= self._client.deadline and not (state.attempt_number == 1 and self._overtaken)
                ),
                reraise=True,
            )(attempt)

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turn a conflict that is not retried into the error that callers are promised."""
        try:
            yield
        except Exception as error:
            if not (_is_conflict(error) or isinstance(error, LockBusyError)):
                raise
            remedy = (
                "Shorten the other transaction, or raise timeout."
                if time.monotonic() >= self._client.deadline
                else "Run the block again. Blocks that take several numbers should take their series in one order."
            )
            raise SerialNumberError(f"No number was issued: {error}. {remedy}") from error

    @contextmanager
    def attempt(self, numbering: Numbering, write: Write) -> Iterator[Issued]:
        """Write the rows, yield their numbers, and commit. Inside another block, leave the commit to that."""
        client, numbers = self._client, dict(write.numbered)
        with ExitStack() as stack:
            if not self._nested:
                self.block = Block(client)
                stack.callback(self.block.locks.release)
            known = numbering.learn(client, write.series.values())
            self._take_locks(list(known.values()), write.once)
            if write.once:
                numbers |= write.once.look_up()
            new = {place: known[series] for place, series in write.series.items() if place not in numbers}
            cursor = None
            if new:
                written, cursor = self._write(numbering, write, new, stack)
                numbers |= written
            yield Issued([numbers[place] for place in sorted(numbers)], cursor)

    def _take_locks(self, known: list[Known], once: OncePer | None) -> None:
        locks, deadline = self.block.locks, self._client.deadline
        names = [*sorted(one.lock for one in known), *sorted(lock for one in known for lock in one.spelling_locks)]
        names += once.locks() if once else []
        locks.take(names, deadline)
        while once and not locks.own_or_borrow(once.table_lock, deadline):
            if not self._nested:
                locks.release()
            locks.wait_to_own(once.table_lock, deadline)
            locks.take(names, deadline)

    def _write(
        self, numbering: Numbering, write: Write, new: dict[int, Known], outer: ExitStack
    ) -> tuple[dict[int, str], Any]:
        """Write the rows at these places, and leave the open transaction to ``outer``."""
        client, table = self._client, numbering.table
        by_fingerprint: dict[str, _Part] = {}
        for place, known in new.items():
            by_fingerprint.setdefault(known.fingerprint, _Part(known)).places.append(place)
        parts = [by_fingerprint[fingerprint] for fingerprint in sorted(by_fingerprint)]
        for part in parts:
            numbering.find_counter_rows(client, part.known)
        with self._noticing_taken_numbers(table, parts), ExitStack() as stack:
            cursor = stack.enter_context(self._transaction())
            self._find_numbers(numbering, parts)
            numbers = {}
            for place, n in sorted(pair for one in parts for pair in zip(one.places, one.numbers, strict=True)):
                table.refuse_overflow(new[place].series, n)
                numbers[place], new[place].last = new[place].series.number(n), n
            counting = [sql for part in parts for sql in numbering.store_sql(part.known, part.numbers[-1])]
            for statement in write.statements({place: client.text(number) for place, number in numbers.items()}):
                result = client.results(*counting, statement)[-1]
                if write.may_miss and not result.affected_rows:
                    raise _OvertakenError("the row kept changing")
                counting, cursor.lastrowid = [], result.insert_id
            if write.once:
                write.once.check_stored(numbers)
                # An outer block's snapshot is older than our locks, and a borrowed lock can pass to release 0.1.
                if self._nested or not self.block.locks.owns(write.once.table_lock):
                    self.block.unconfirmed.append((write.once, numbers))
            outer.push(stack.pop_all())
        return numbers, cursor

    def _find_numbers(self, numbering: Numbering, parts: list[_Part]) -> None:
        """Set each part's ``numbers`` to the next ones of its series."""
        client, starts = self._client, []
        # Every row lock comes before the first plain read, which fixes what the transaction sees.
        for part in parts:
            overtaken = self._overtaken.get(part.known.fingerprint, 0)
            search = Search(client, numbering.table, part.known.series, past_snapshot=self._nested and overtaken > 0)
            starts.append((search, max(overtaken, numbering.read_counter(client, part.known, lock=True))))
            if overtaken:
                search.lock_end()
        for part, (search, issued) in zip(parts, starts, strict=True):
            part.numbers = numbering.following(numbering.last(search, part.known, issued), len(part.places))

    @contextmanager
    def _noticing_taken_numbers(self, table: Table, parts: list[_Part]) -> Iterator[None]:
        """After a duplicate-key error, find out whether the duplicate was the number or one of the caller's values."""
        try:
            yield
        except pymysql.IntegrityError as error:
            taken = {
                part.known.fingerprint: Search(self._client, table, part.known.series).largest_taken(part.numbers)
                for part in parts
                if has_code(error, ER.DUP_ENTRY)
            }
            if not any(taken.values()):
                raise
            self._overtaken |= {fingerprint: n for fingerprint, n in taken.items() if n}
            raise _OvertakenError(str(error)) from error

    @contextmanager
    def _transaction(self) -> Iterator[Any]:
        """A transaction whose commit is confirmed first and obeys the timeout. Inside a block, it is a savepoint."""
        client, unconfirmed = self._client, len(self.block.unconfirmed)
        with ExitStack() as committing:
            try:
                with self._begin() as cursor:
                    client.in_transaction = True
                    yield cursor
                    if not self._nested:
                        self.block.confirm(client)
                        committing.enter_context(client.limited_waits())
            except BaseException:
                del self.block.unconfirmed[unconfirmed:]
                client.in_transaction = self._nested
                client.clean_up()  # A commit that failed may have left the transaction open.
                raise
        client.in_transaction = self._nested


def _is_conflict(error: BaseException) -> bool:
    return isinstance(error, _OvertakenError) or has_code(error, *CONFLICTS, _NAMED_LOCK_DEADLOCK)
