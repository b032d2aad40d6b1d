"""Count, insert and commit with one request, so that no writer of a counter waits for another's network.

This is the path of every number but a session's first, so it keeps what it can from call to call.
"""

import operator
from typing import NamedTuple

import pymysql
from pymysql.constants import ER

from airflow_provider_mysqllock._core.lock.session import Session
from airflow_provider_mysqllock._core.mysql.connection import has_code
from airflow_provider_mysqllock._core.mysql.transactions import Handle
from airflow_provider_mysqllock._serials.pattern import Series
from airflow_provider_mysqllock._serials.rows import Batch
from airflow_provider_mysqllock._serials.sources import CounterRow
from airflow_provider_mysqllock._serials.sql import CONFLICTS, Link
from airflow_provider_mysqllock._serials.table import STATEMENT_SIZE, spell

_OUT_OF_RANGE = 1690


class _Request(NamedTuple):
    """All of the SQL but the rows' values."""

    shape: object
    identity: Series
    head: str
    numbers: list[str]
    """The start of each row's values."""


class OneTrip:
    """If anything is unusual, the INSERT fails with an integer overflow: outside a stored program, there is no IF."""

    def __init__(self, session: Session, source: CounterRow, database: str | None) -> None:
        self._link = Link(session, Handle(session.transactions, None))
        self._source = source
        self._database = database
        self._request: _Request | None = None

    def insert(self, batch: Batch) -> list[str] | None:
        """Gives ``None``, with nothing written, where it takes a transaction of several requests."""
        link, series, count = self._link, batch.series[0], len(batch.rows)
        transactions = link.session.transactions
        with transactions.mutex:
            if batch.series_count > 1 or transactions.is_open():
                return None
            shape = series, batch.columns, count, link.text("\\")  # The sql_mode decides how text is spelt.
            if not (request := self._request) or request.shape != shape:
                request = self._request = self._spell(shape, batch)
            if not request:
                return None
            values = ",".join(map(operator.add, request.numbers, spell(link, batch)))
            if len(values) > STATEMENT_SIZE:
                return None
            try:
                last = self._source.recent[request.identity] = link.handle.write_and_commit(request.head + values, 2)
            except BaseException as error:
                self._request = None
                link.handle.rollback()
                if has_code(error, _OUT_OF_RANGE, ER.DUP_ENTRY, *CONFLICTS) or type(error) is pymysql.ProgrammingError:
                    return None
                raise
        return series.numbers(range(last - count + 1, last + 1))

    def _spell(self, shape: object, batch: Batch) -> _Request | None:
        """``None`` for a series that this session has not claimed from before."""
        link, source, series, count = self._link, self._source, batch.series[0], len(batch.rows)
        identity = source.table.identity(series)
        if identity not in source.recent:
            return None
        # LPAD cuts a longer number short, so all the numbers must be as wide as we expect.
        width = max(series.padding, len(str(source.recent[identity] + 1)))
        lowest = 10 ** (width - 1) - 1 if width > series.padding else 0
        highest = min(10**width - 1, source.table.capacity(series)) - count
        usual = f"last_number BETWEEN {lowest} AND {highest} AND DATABASE()<=>{link.literal(self._database)}"
        # LAST_INSERT_ID() becomes the last of the numbers, or 0 if the row is gone or not as usual.
        counted = f"IF({usual},LAST_INSERT_ID(last_number+{count}),last_number)"
        numbers = [f"LAST_INSERT_ID()-{back}" for back in reversed(range(count))]
        numbers[0] = "0*(~0+(LAST_INSERT_ID()=0))+" + numbers[0]  # ~0 is the largest integer.
        if series.prefix.isascii() and not series.suffix:  # One function instead of two saves the server a tenth.
            before, after = "LPAD(", f",{len(series.prefix) + width},{link.text(series.prefix + '0' * width)})"
        else:  # Some charsets count bytes, not characters.
            before, after = f"CONCAT({link.text(series.prefix)},LPAD(", f",{width},0),{link.text(series.suffix)})"
        return _Request(
            shape,
            identity,
            f"{source.upsert(series, 'LAST_INSERT_ID(0)', counted)};{source.table.insert_sql(batch, ())}",
            [f"({before}{n}{after}" for n in numbers],
        )
