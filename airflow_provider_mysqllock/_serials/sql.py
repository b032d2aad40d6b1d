"""Our own SQL on the hook's session: names, values, statements and bare named locks."""

import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from datetime import date, timedelta
from datetime import time as time_of_day
from decimal import Decimal
from enum import Enum
from typing import Any, NamedTuple, Self

import pymysql
from pymysql import converters
from pymysql.constants import ER

from airflow_provider_mysqllock._core.lock.names import LockName
from airflow_provider_mysqllock._core.lock.session import Session
from airflow_provider_mysqllock._core.lock.sql import get_lock
from airflow_provider_mysqllock._core.mysql.transactions import Handle
from airflow_provider_mysqllock._serials import SerialNumberError

_WAIT_SLICE = 10
"""Seconds. A proxy may drop a connection that is silent for much longer."""

# CHECKREAD is MariaDB's answer to locking a row that has changed since the snapshot.
CONFLICTS = (ER.LOCK_DEADLOCK, ER.LOCK_WAIT_TIMEOUT, ER.CHECKREAD)


def parse_identifier(option: str, value: object) -> str:
    text = value.strip() if isinstance(value, str) else ""
    if len(text) > 2 and text[0] == text[-1] == "`":
        text = text[1:-1].replace("``", "`")
    if not re.fullmatch("[^\0]{1,64}", text):
        raise ValueError(f"{option} must be a name of 1 to 64 characters, not {value!r:.80}.")
    return text


def quote(identifier: str) -> str:
    return "`" + identifier.replace("`", "``") + "`"


class TableName(NamedTuple):
    schema: str | None
    name: str

    @classmethod
    def parse(cls, option: str, value: object) -> Self:
        if isinstance(value, str) and "." in value:
            schema, name = value.split(".", 1)
            return cls(parse_identifier(option, schema), parse_identifier(option, name))
        return cls(None, parse_identifier(option, value))

    def __str__(self) -> str:
        return ".".join(quote(part) for part in self if part)


class Link:
    """A handle on the session. Its statements are refused once a lock of the hook is lost."""

    def __init__(self, session: Session, handle: Handle) -> None:
        self.session = session
        self.handle = handle
        self.text = session.main.escape
        """A ``str`` as a literal, for the session's ``sql_mode``."""

    def run(self, *statements: str) -> list[Any]:
        """Send statements in one round trip. Returns the last one's rows, as tuples. An error stops the rest."""
        return list(self.results(*statements)[-1].rows or ())

    def results(self, *statements: str) -> list[Any]:
        """Like :meth:`run`, but gives the result of each statement."""
        conn = self.session.main
        with conn.mutex:
            self.handle.query(";".join(statements))
            results = [conn.result]
            while conn.result.has_next:
                self.handle.next_result()
                results.append(conn.result)
        return results

    def literal(self, value: object) -> str:
        if type(value) is str:
            return self.text(value)
        if type(value) is int:
            return str(value)
        if isinstance(value, Enum):
            return self.literal(value.value)
        if isinstance(value, bytes | bytearray | memoryview):
            return f"X'{value.hex()}'"
        if isinstance(value, float):
            return converters.escape_float(float(value))
        if value is None or isinstance(value, int | Decimal | date | time_of_day | timedelta):
            # PyMySQL goes by the exact type, and would write pendulum's subclasses as text that MariaDB rejects.
            known = next(kind for kind in type(value).__mro__ if kind in converters.encoders)
            return converters.encoders[known](value, converters.encoders)
        if isinstance(value, Mapping | Set | Sequence) and not isinstance(value, str):
            raise ValueError(f"A column takes one value, not {value!r:.80}. For a JSON column, pass json.dumps(value).")
        return self.text(str(value))

    @contextmanager
    def holding(self, locks: Iterable[LockName], deadline: float) -> Iterator[None]:
        """Hold named locks around a transaction. They need no marker: the transaction dies with their session."""
        conn = self.session.main
        asked: list[LockName] = []
        try:
            for lock in sorted(locks):
                asked.append(lock)
                self._take(lock, deadline)
            yield
        finally:
            # After a commit the caller must get the number, and a session that has ended holds nothing.
            with suppress(pymysql.Error):
                if asked:
                    conn.rows("DO " + ",".join(f"RELEASE_LOCK({lock.sql})" for lock in asked))

    def _take(self, lock: LockName, deadline: float) -> None:
        while True:
            self.session.ensure_usable()
            left = deadline - time.monotonic()
            if get_lock(self.session.main, lock, min(left, _WAIT_SLICE)):
                return
            if left <= _WAIT_SLICE:
                raise SerialNumberError(
                    f"No number was issued: another session still held lock {lock} when the timeout ended. "
                    "Shorten its transaction, or raise timeout."
                )
