"""Lock, count, write and commit in one request, so that no writer waits for another's network.

This covers only the usual case: one series, which this session has issued from before. If anything is unusual,
the request fails with nothing written, and ``issuing.py`` does the work step by step.
"""

from collections.abc import Callable

import pymysql
from pymysql.constants import ER

from airflow_provider_mysqllock._core.lock.transient import Inline, inline
from airflow_provider_mysqllock._core.mysql.connection import has_code
from airflow_provider_mysqllock._serials import SerialNumberError
from airflow_provider_mysqllock._serials.client import BRIEF_WAIT, CONFLICTS, Client
from airflow_provider_mysqllock._serials.largest import Search, around_sql
from airflow_provider_mysqllock._serials.numbering import Known, Numbering
from airflow_provider_mysqllock._serials.writes import Write

_OUT_OF_RANGE = 1690


def _require(condition: str) -> str:
    """An expression that is 0 if the condition holds, and else fails: outside a stored program, SQL has no IF."""
    return f"0*(~0+(({condition}) IS NOT TRUE))"  # ~0 is the largest integer, so adding 1 overflows.


def _check(condition: str) -> str:
    """A statement that fails, and so ends the request, unless the condition holds."""
    return f"SELECT {_require(condition)} INTO @mysqllock_checked FROM DUAL LIMIT 1"


def issue(client: Client, numbering: Numbering, plan: Callable[[], Write]) -> list[str] | None:
    """The rows' numbers, or ``None`` if this is not the usual case."""
    try:
        # A longer wait is left to issuing.py, which holds up no writer of another series meanwhile.
        with client.brief_waits():
            return _issue(client, numbering, plan())
    except SerialNumberError:  # The hook may use another schema by now, which only issuing.py finds out.
        return None
    except pymysql.Error as error:
        # A ProgrammingError may mean that a table was dropped.
        if has_code(error, _OUT_OF_RANGE, ER.DUP_ENTRY, *CONFLICTS) or type(error) is pymysql.ProgrammingError:
            return None
        raise


def _issue(client: Client, numbering: Numbering, write: Write) -> list[str] | None:
    table, counters, once, count = numbering.table, numbering.counters, write.once, len(write.series)
    if len(set(write.series.values())) != 1 or (once and count > 1):
        return None
    series = write.series[0]
    if not (known := numbering.known.get(series)) or not known.last:
        return None

    # The request works if the series' last number is in this range, where it and the new ones are equally wide.
    width = max(series.padding, len(str(known.last)))
    usual = range(known.last, min(10**width - 1, table.capacity(series)) - count + 1)
    # An earlier statement leaves the last of the new numbers in LAST_INSERT_ID(), or 0 if anything is unusual.
    numbers = [f"LAST_INSERT_ID()-{back}" for back in reversed(range(count))]
    numbers[0] = f"{_require('LAST_INSERT_ID()')}+{numbers[0]}"
    around = around_sql(client, series, width)
    writes = write.statements({place: n.join(around) for place, n in enumerate(numbers)})
    if not usual or len(writes) > 1:
        return None

    locks = _locks(client, numbering, known, write)
    first = f"DATABASE()<=>{client.literal(numbering.database)} AND {client.isolation_sql}<>'READ-UNCOMMITTED'"
    ready = "@mysqllock_first" + (f" AND NOT EXISTS(SELECT 1 {once.rows_sql[0]})" if once else "")
    variables: dict[str, str] = {}
    if counters:
        # As part of the counter's update, the look-up for once_per would lock what it reads.
        counting = [_check(ready)] if once else []
        counting.append(counters.add_sql(numbering.counter_names(known)[0], usual, count, "@mysqllock_first"))
    else:
        search = Search(client, table, series)
        counting = [search.add_sql(usual, count, ready)]
        is_free, variables = search.is_free_sql(f"LAST_INSERT_ID()-{count - 1}", known.last + 1, width)
        writes.insert(0, _check(is_free))
    if once:
        writes.append(_check(f"{once.stored_sql(0)} AND {locks.still_held}"))
    if write.may_miss:
        writes.append(_check("ROW_COUNT()=1"))

    variables["@mysqllock_first"] = f"{first} AND {locks.take}"
    results = client.results(*counting, *writes, variables=variables, last=locks.release)
    counted = results[len(counting) - 1]
    known.last = counted.insert_id if counters else counted.rows[0][0]
    return [series.number(n) for n in range(known.last - count + 1, known.last + 1)]


def _locks(client: Client, numbering: Numbering, known: Known, write: Write) -> Inline:
    """The locks of ``issuing.py``, in the same order."""
    names, seconds = [lock.sql for lock in (known.lock, *known.spelling_locks)], int(min(BRIEF_WAIT, client.timeout))
    if write.once:
        return inline([*names, write.once.lock_sql(0)], write.once.table_lock, seconds)
    return inline([] if numbering.counters else names, None, seconds)  # A counter's row lock is enough.
