"""The locks on one server. The server says who holds what; the tasks' records say who that is."""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from airflow_provider_mysqllock._airflow.metadata import TaskRow
from airflow_provider_mysqllock._airflow.record import AWAY, WAITING, Record
from airflow_provider_mysqllock._core.lock import holders, survey
from airflow_provider_mysqllock._core.lock.names import LockName
from airflow_provider_mysqllock._core.mysql.age import age
from airflow_provider_mysqllock._core.mysql.connection import Connection
from airflow_provider_mysqllock._monitor.overview import places
from airflow_provider_mysqllock._monitor.overview.connections import Source
from airflow_provider_mysqllock._monitor.overview.model import Lock, Party, Server
from airflow_provider_mysqllock._monitor.overview.parties import Parties
from airflow_provider_mysqllock.hooks import configured_failover_delay

_Task = tuple[TaskRow, Record]


@dataclass
class _Entry:
    """One lock, under all its spellings."""

    spellings: list[LockName] = field(default_factory=list)
    tasks: list[_Task] = field(default_factory=list)
    """The longest in its state first."""
    holder_ids: list[int] = field(default_factory=list)
    is_shared: bool = False

    def others(self, *states: str) -> list[_Task]:
        """The tasks in these states that are not among the holders."""
        found = (task for task in self.tasks if task[1].state in states)
        return [task for task in found if not any(id_ in self.holder_ids for id_ in task[1].sessions)]

    def keeps_out(self, waiter: Record) -> bool:
        count = sum(id_ not in waiter.sessions for id_ in self.holder_ids)
        return count >= ((waiter.max_holders or math.inf) if self.is_shared else 1)


def read(
    conn: Connection, source: Source, live: Sequence[TaskRow], also: Collection[LockName]
) -> tuple[Server, list[Lock]]:
    """:param also: more names to ask about than the live tasks'."""
    recorded = sorted(((row, row.record) for row in live if row.record), key=lambda task: task[1].since)
    # Whichever connection id a task names, the lock in its `tag` tells whether its session is open on this server.
    alive = survey.held(conn, {record.tag for _, record in recorded if record.tag})
    here = [(row, one) for row, one in recorded if one.tag in alive or (one.state in AWAY and source.serves(row))]
    listed = survey.listed_names(conn)
    asked = [*(name for row, _ in here if source.serves(row) for name in row.names), *also]
    entries = _entries(conn, here, asked, listed or [])
    delay = configured_failover_delay()
    left = delay and delay - age(conn).seconds
    no_work_until = time.time() + left if left > 0 else None
    server = Server(source.conn_id, source.team, lists_all=listed is not None, no_work_until=no_work_until)
    return server, _Reading(conn, entries, live).locks(source)


def _entries(
    conn: Connection, here: Sequence[_Task], asked: Iterable[LockName], listed: Iterable[LockName]
) -> dict[str, _Entry]:
    """The locks by their keys, each with the tasks that want it."""
    names = dict.fromkeys(asked)
    # The server lists a shortened name as it stands, and MySQL in lower case.
    known = {name.server.lower(): name for row, _ in here for name in row.names}
    known |= {name.server.lower(): name for name in names}
    for name in listed:
        ours = known.get(name.server.lower())
        names[ours if ours and (not conn.mariadb or ours.server == name.server) else name] = None
    entries: defaultdict[str, _Entry] = defaultdict(_Entry)
    for name in names:
        entries[name.key].spellings.append(name)
    for row, record in here:
        for key in {name.key for name in row.names} & entries.keys():
            entries[key].tasks.append((row, record))
    return dict(entries)


class _Reading:
    """Asks the server who holds the locks and who stands in their lines, and puts tasks to the answers."""

    def __init__(self, conn: Connection, entries: dict[str, _Entry], live: Sequence[TaskRow]) -> None:
        self._entries, self._live, self._parties = entries, live, Parties()
        self._tasks = {id_: task for entry in entries.values() for task in entry.tasks for id_ in task[1].sessions}
        shared = {name for row, record in self._tasks.values() if record.max_holders != 1 for name in row.names}
        usage = survey.usage(conn, [name for entry in entries.values() for name in entry.spellings], shared)
        for entry in entries.values():
            entry.holder_ids = self._holder_ids([usage[name] for name in entry.spellings])
            entry.is_shared = bool(usage[entry.spellings[0]].seats)
        ids = {id_ for entry in entries.values() for id_ in entry.holder_ids}
        self._strangers, self._now = holders.describe_holders(conn, ids - self._tasks.keys()), time.time()
        waiters = {key: rows for key, entry in entries.items() if (rows := [row for row, _ in entry.others(*WAITING)])}
        lines = survey.lines(conn, [entries[key].spellings[0] for key in waiters])
        self._places = places.find({name.key: line for name, line in lines.items()}, waiters)

    def _holder_ids(self, usage: Sequence[survey.Usage]) -> list[int]:
        first = usage[0]
        owner = next((one.owner for one in usage if one.owner), None)
        if first.seats:  # A task that wants the name for itself takes it for a moment, but cannot work yet.
            return first.seats if owner is None or owner in self._tasks else [*first.seats, owner]
        # While the work of a holder that has lost the name is stopping, the next holder has the name already.
        id_ = first.marker if first.marker in self._tasks else owner or first.marker or first.member
        return [id_] if id_ else []

    def locks(self, source: Source) -> list[Lock]:
        # A member that locks its group's own name takes a companion instead.
        names = [entry.spellings[0] for entry in self._entries.values()]
        labels = {name.companion("members"): f"{name.text} (within its group)" for name in names}
        locks = (
            Lock(
                labels.get(name.text, name.text),
                name.server,
                name.key,
                source.conn_id,
                source.team,
                self._max_holders(entry),
                sorted((self._holder(entry, id_) for id_ in entry.holder_ids), key=lambda one: one.since or math.inf),
                [self._parties.of_task(row, record.since) for row, record in entry.others("member")],
                sorted(
                    (self._waiter(name.key, *task) for task in entry.others(*WAITING)),
                    key=lambda one: one.place or math.inf,
                ),
            )
            for name, entry in zip(names, self._entries.values(), strict=True)
        )
        return [lock for lock in locks if lock.parties]

    def _max_holders(self, entry: _Entry) -> int | None:
        limits = [self._tasks[id_][1].max_holders for id_ in entry.holder_ids if id_ in self._tasks]
        return max(limits, key=lambda limit: limit or math.inf, default=None) if entry.is_shared else 1

    def _holder(self, entry: _Entry, id_: int) -> Party:
        if id_ in self._tasks:
            row, record = self._tasks[id_]
            # A task that has only just got the lock has not yet said when.
            return self._parties.of_task(row, None if record.state == "waiting" else record.since)
        # Two deployments can run tasks of the same identity. Ours is not the holder if it waits for this lock.
        candidates = (row for row in self._live if all(row.task != other.task for other, _ in entry.tasks))
        return self._parties.of_holder(self._strangers[id_], self._now, candidates)

    def _waiter(self, key: str, row: TaskRow, record: Record) -> Party:
        others = (name for name in row.names if name.key != key and name.key in self._entries)
        return replace(
            self._parties.of_task(row, record.since),
            deferred=record.state == "deferred",
            rescheduled=record.state == "rescheduled",
            place=self._places.get((key, row.task)),
            reason=record.reason or None,
            paused=row.paused and record.state in AWAY,
            waits_for=list(islice((name.text for name in others if self._entries[name.key].keeps_out(record)), 3)),
        )
