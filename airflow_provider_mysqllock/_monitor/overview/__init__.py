"""Who holds each lock, who waits and what was skipped: gathered once, for the page and the CLI."""

import threading
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from airflow_provider_mysqllock._airflow import metadata
from airflow_provider_mysqllock._airflow.metadata import TaskRow
from airflow_provider_mysqllock._core.lock.names import LockName
from airflow_provider_mysqllock._monitor.overview import connections, live, skips
from airflow_provider_mysqllock._monitor.overview.model import Lock, Overview, Server, Unlisted

_DEADLINE = connections.ANSWER_TIMEOUT + 1
_slots: defaultdict[str, threading.Semaphore] = defaultdict(lambda: threading.Semaphore(2 * connections.READERS))
"""For each connection. A secrets backend or a resolver that hangs keeps a thread, and the page asks again and again."""


def gather(
    conn_ids: Sequence[str], *, name: LockName | None = None, task: Mapping[str, object] | None = None
) -> Overview:
    """
    :param name: narrow it to this lock.
    :param task: narrow it to the locks of this task instance, if it has left a record.
    """
    running, skipped = metadata.live_tasks(), metadata.latest_skips(skips.LIMIT)
    focused = metadata.one_task(task) if task else []
    skipped += [row for row in focused if row.record and row.record.state == "skipped" and row not in skipped]
    users = [*running, *skipped, *focused]
    focus = [(conn_id, name) for conn_id in conn_ids] if name else _wanted(focused)
    # The names of the latest skips are asked about too, or a lock that another program sits on would not show.
    asked = [*focus, *_wanted(skipped)]
    answers = _ask_all(running, {conn_id: [one for on, one in asked if on == conn_id] for conn_id in conn_ids})
    locks = [lock for _, found in answers for lock in found]
    # The same name on another connection is another lock, which the task's readers may have no right to see.
    if keys := {(conn_id, one.key) for conn_id, one in focus}:
        locks = [lock for lock in locks if (lock.conn_id, lock.key) in keys]
        skipped = [row for row in skipped if row.record and (row.record.conn_id, row.names[0].key) in keys]
    unlisted = {(row.record.conn_id, row.task.dag_id) for row in users if row.record}
    return Overview(
        now=time.time(),
        servers=[server for server, _ in answers],
        locks=sorted(locks, key=_longest_first),
        skips=skips.explain(skipped, running),
        unlisted=[Unlisted(*pair) for pair in sorted(unlisted) if pair[0] not in conn_ids],
        focus=list(dict.fromkeys(one.text for _, one in focus)),
    )


def _wanted(rows: Sequence[TaskRow]) -> list[tuple[str, LockName]]:
    return [(row.record.conn_id, name) for row in rows if row.record for name in row.names]


def _ask_all(running: Sequence[TaskRow], also: Mapping[str, Collection[LockName]]) -> list[tuple[Server, list[Lock]]]:
    """Side by side and under one deadline, so that a dead server costs only its own locks."""
    silent = f"Its server, or the secrets backend, did not answer within {_DEADLINE} s."
    answers: dict[str, tuple[Server, list[Lock]]] = {conn_id: (Server(conn_id, silent), []) for conn_id in also}

    def ask(conn_id: str) -> None:
        if not (slots := _slots[conn_id]).acquire(blocking=False):
            return
        try:
            with connections.connect(conn_id) as conn:
                answers[conn_id] = live.read(conn, conn_id, running, also[conn_id])
        except Exception as error:  # A secrets backend may raise anything.
            answers[conn_id] = Server(conn_id, connections.explain(error)), []
        finally:
            slots.release()

    # Not a pool, whose threads would keep a command from exiting.
    threads = [threading.Thread(target=ask, args=[one], name="mysqllock-overview", daemon=True) for one in also]
    deadline = time.monotonic() + _DEADLINE
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(deadline - time.monotonic())
    return list(answers.values())


def _longest_first(lock: Lock) -> tuple[float, str]:
    return min((party.since for party in lock.parties if party.since), default=float("inf")), lock.name
