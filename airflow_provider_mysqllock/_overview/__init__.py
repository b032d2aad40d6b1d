"""Who holds each lock, who waits and what was skipped: gathered once, for the page and the CLI."""

import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from airflow_provider_mysqllock._airflow import metadata
from airflow_provider_mysqllock._airflow.metadata import TaskRow
from airflow_provider_mysqllock._core.names import LockName
from airflow_provider_mysqllock._overview import connections, live, skips
from airflow_provider_mysqllock._overview.model import Lock, Overview, Server, Unlisted


def gather(
    conn_ids: Sequence[str], *, name: LockName | None = None, task: Mapping[str, object] | None = None
) -> Overview:
    """
    :param name: narrow it to this lock.
    :param task: narrow it to the locks of this task instance, if it has left a record.
    """
    running, skipped = metadata.live_tasks(), metadata.latest_skips(skips.LIMIT)
    focus = [name] if name else []
    users = [*running, *skipped]
    # The names of the latest skips are asked about too, or a lock that another program sits on would not show.
    asked = list(skipped)
    for row in metadata.one_task(task) if task else ():
        focus += row.names
        users.append(row)
        asked.append(row)
        if row.record and row.record.state == "skipped" and row not in skipped:
            skipped.append(row)
    also = {
        conn_id: [*filter(None, [name])]
        + [one for row in asked if row.record and row.record.conn_id == conn_id for one in row.names]
        for conn_id in conn_ids
    }
    answers = _ask_all(running, also)
    locks = [lock for _, found in answers for lock in found]
    if keys := {one.key for one in focus}:
        locks = [lock for lock in locks if lock.key in keys]
        skipped = [row for row in skipped if row.names and row.names[0].key in keys]
    unlisted = {(row.record.conn_id, row.task.dag_id) for row in users if row.record}
    return Overview(
        now=time.time(),
        servers=[server for server, _ in answers],
        locks=sorted(locks, key=_longest_first),
        skips=skips.explain(skipped, running),
        unlisted=[Unlisted(*pair) for pair in sorted(unlisted) if pair[0] not in conn_ids],
        focus=[one.text for one in focus],
    )


def _ask_all(running: Sequence[TaskRow], also: Mapping[str, Collection[LockName]]) -> list[tuple[Server, list[Lock]]]:
    """Side by side and under one deadline, so that a dead server costs only its own locks."""

    def ask(conn_id: str) -> tuple[Server, list[Lock]]:
        try:
            with connections.connect(conn_id) as wire:
                return live.read(wire, conn_id, running, also[conn_id])
        except Exception as error:  # A secrets backend may raise anything.
            return Server(conn_id, str(error)), []

    pool = ThreadPoolExecutor(len(also) or 1, "mysqllock-overview")
    futures = {conn_id: pool.submit(ask, conn_id) for conn_id in also}
    pool.shutdown(wait=False)
    wait(futures.values(), timeout=connections.PATIENCE + 1)
    return [
        future.result() if future.done() else (Server(conn_id, "The server did not answer in time."), [])
        for conn_id, future in futures.items()
    ]


def _longest_first(lock: Lock) -> tuple[float, str]:
    return min((party.since for party in lock.parties if party.since), default=float("inf")), lock.name
