"""Each waiter's place in the lines of its names. The server knows only which connection has each place."""

from collections import Counter
from collections.abc import Mapping, Sequence

from airflow_provider_mysqllock._airflow.metadata import TaskRow
from airflow_provider_mysqllock._values.holder import TaskIdentity

Places = dict[tuple[str, TaskIdentity], int]
"""By the name's key and the task. The first place is 1."""


def find(lines: Mapping[str, Sequence[int]], waiters: Mapping[str, Sequence[TaskRow]]) -> Places:
    """Both arguments go by the name's key. The waiters come longest first."""
    places: Places = {}
    for key in sorted(waiters):  # This is the order in which a waiter for several names joins their lines.
        on_workers = {row.record.sessions[0]: row for row in waiters[key] if row.record and row.record.sessions}
        # A waiter on a worker has two places for a moment as it closes a gap.
        line = [id_ for at, id_ in enumerate(lines[key]) if id_ not in on_workers or id_ not in lines[key][:at]]
        places |= {(key, on_workers[id_].task): place for place, id_ in enumerate(line, 1) if id_ in on_workers}
        deferred = [
            row
            for row in waiters[key]
            if row.record
            and row.record.state == "deferred"
            and all(places.get((name.key, row.task)) == 1 for name in row.names if name.key < key)
        ]
        others = {place: id_ for place, id_ in enumerate(line, 1) if id_ not in on_workers}
        places |= {(key, row.task): place for row, place in _in_triggerers(deferred, others)}
    return places


def _in_triggerers(deferred: Sequence[TaskRow], others: Mapping[int, int]) -> list[tuple[TaskRow, int]]:
    """A triggerer's connection has a place for each of its waiters, longest first, but a script's looks the same.

    So places are given only where the numbers leave no doubt.
    """
    # The place of a waiter that was woken is kept only for a while.
    for rows in (deferred, [row for row in deferred if row.state == "deferred"]):
        if len(rows) == len(others):
            return list(zip(rows, others, strict=True))
    fitting = [id_ for id_, count in Counter(others.values()).items() if count == len(rows)]
    if len(fitting) == 1:
        return list(zip(rows, (place for place, id_ in others.items() if id_ in fitting), strict=True))
    return []
