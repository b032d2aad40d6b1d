"""The locks on one server. The server says who holds what; the tasks' records say who that is."""

import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from airflow_provider_mysqllock._airflow.metadata import TaskRow
from airflow_provider_mysqllock._airflow.record import Record
from airflow_provider_mysqllock._core.lock import holders, survey
from airflow_provider_mysqllock._core.lock.names import LockName
from airflow_provider_mysqllock._core.mysql.connection import Connection
from airflow_provider_mysqllock._monitor.overview.model import Lock, Party, Server
from airflow_provider_mysqllock._monitor.overview.parties import Parties


@dataclass
class _Entry:
    """One lock, under all its spellings."""

    spellings: list[LockName] = field(default_factory=list)
    tasks: list[tuple[TaskRow, Record]] = field(default_factory=list)
    holder_id: int | None = None


def read(
    conn: Connection, conn_id: str, live: Sequence[TaskRow], also: Collection[LockName]
) -> tuple[Server, list[Lock]]:
    """:param also: more names to ask about than the live tasks'."""
    recorded = [(row, row.record) for row in live if row.record]
    # Whichever connection a task names, its tag tells whether its session is alive and on this server.
    tags = survey.held(conn, {record.tag for _, record in recorded if record.tag})
    here = [
        (row, record)
        for row, record in recorded
        if record.tag in tags or (record.state == "deferred" and record.conn_id == conn_id)
    ]
    names = dict.fromkeys([*(name for row, record in here if record.conn_id == conn_id for name in row.names), *also])
    listed = survey.listed_names(conn)
    # The server lists a shortened name as it stands, and MySQL in lower case.
    known = {name.server.lower(): name for row, _ in here for name in row.names}
    known |= {name.server.lower(): name for name in names}
    for name in listed or ():
        ours = known.get(name.server.lower())
        names[ours if ours and (not conn.mariadb or ours.server == name.server) else name] = None

    entries: defaultdict[str, _Entry] = defaultdict(_Entry)
    for name in names:
        entries[name.key].spellings.append(name)
    for row, record in here:
        for key in {name.key for name in row.names} & entries.keys():
            entries[key].tasks.append((row, record))
    sessions = {id_: (row, record) for row, record in here for id_ in record.sessions}
    claims = survey.claims(conn, names)
    for entry in entries.values():
        entry.holder_id = _holder_id([claims[name] for name in entry.spellings], sessions)
    strangers = holders.describe_holders(
        conn, {entry.holder_id for entry in entries.values() if entry.holder_id and entry.holder_id not in sessions}
    )

    now, parties = time.time(), Parties()
    # A member that locks its group's own name takes a companion instead.
    labels = {name.companion("members"): f"{name.text} (within its group)" for name in names}

    def lock(entry: _Entry) -> Lock:
        holder: Party | None = None
        holding: TaskRow | None = None
        if entry.holder_id in sessions:
            holding, record = sessions[entry.holder_id]
            # One that waits for a second name has not said when it got the first.
            holder = parties.of_task(holding, None if record.state == "waiting" else record.since)
        elif entry.holder_id:
            # Two deployments can run tasks of the same identity. Ours is not the holder if it waits for this lock.
            candidates = (row for row in live if all(row.task != other.task for other, _ in entry.tasks))
            holder = parties.of_holder(strangers[entry.holder_id], now, candidates)
        others = sorted((task for task in entry.tasks if task[0] is not holding), key=lambda task: task[1].since)
        members = [parties.of_task(row, record.since) for row, record in others if record.state == "member"]
        waiters = [
            parties.of_task(row, record.since) for row, record in others if record.state in ("waiting", "deferred")
        ]
        name = entry.spellings[0]
        return Lock(labels.get(name.text, name.text), name.server, name.key, conn_id, holder, members, waiters)

    return Server(conn_id, lists_all=listed is not None), [one for one in map(lock, entries.values()) if one.parties]


def _holder_id(claims: Sequence[survey.Claim], sessions: dict[int, tuple[TaskRow, Record]]) -> int | None:
    """Whose work runs under the lock, or else who has the name. They differ while a lost holder's work stops."""
    marker = claims[0].marker
    if marker in sessions and sessions[marker][1].state != "member":
        return marker
    return next((claim.name for claim in claims if claim.name), marker)
