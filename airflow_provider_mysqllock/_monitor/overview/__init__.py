"""Who holds each lock, who waits and what was skipped: gathered once, for the page and the CLI."""

import threading
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

from airflow_provider_mysqllock._airflow import metadata
from airflow_provider_mysqllock._airflow.metadata import TaskRow
from airflow_provider_mysqllock._core.lock.names import LockName
from airflow_provider_mysqllock._monitor.overview import connections, focus, live, skips
from airflow_provider_mysqllock._monitor.overview.model import Lock, Overview, Server, Unlisted

_DEADLINE = connections.ANSWER_TIMEOUT + 1
_slots: defaultdict[str, threading.Semaphore] = defaultdict(lambda: threading.Semaphore(2 * connections.READERS))
"""Limits the threads for each connection. A secrets backend that hangs keeps one for every request of the page."""

_Answer = tuple[Server, list[Lock]]


def gather(
    conn_ids: Sequence[str], *, name: LockName | None = None, task: Mapping[str, object] | None = None
) -> Overview:
    """
    :param name: narrow it to this lock.
    :param task: narrow it to the locks of these task instances, as :func:`focus.tasks` finds them.
    """
    running, skipped = metadata.live_tasks(), metadata.latest_skips(skips.LIMIT)
    focused = focus.tasks(task) if task else []
    keys = {(conn_id, name.key) for conn_id in conn_ids} if name else focus.keys(focused)
    if name or task:
        own = [row for row in focused if row.record and row.record.state == "skipped" and row not in skipped]
        skipped = [row for row in [*skipped, *own[: skips.LIMIT]] if focus.keys([row]) & keys]
    # The names of the latest skips are asked about too, or a lock that another program sits on would not show.
    answers = _ask_all(conn_ids, running, [*focused, *skipped], name, focused if task else None)
    locks = [lock for _, found in answers for lock in found]
    if name:
        locks = [lock for lock in locks if lock.key == name.key]
    unlisted = {(row.record.conn_id, row.task.dag_id) for row in [*running, *skipped, *focused] if row.record}
    return Overview(
        now=time.time(),
        servers=[server for server, _ in answers],
        locks=sorted(locks, key=_longest_first),
        skips=skips.explain(skipped, running),
        unlisted=[Unlisted(*pair) for pair in sorted(unlisted) if pair[0] not in conn_ids],
        focus=[name.text] if name else list(dict.fromkeys(one.text for row in focused for one in row.names)),
    )


def _ask_all(
    conn_ids: Sequence[str],
    running: Sequence[TaskRow],
    earlier: Sequence[TaskRow],
    name: LockName | None,
    only_of: Sequence[TaskRow] | None = None,
) -> list[_Answer]:
    """Ask the servers side by side and under one deadline, so that a dead one costs only its own locks.

    :param only_of: keep only these tasks' locks. The same name on another connection or on another team's server is
        another lock, which their readers may have no right to see.
    """
    silent = f"Its server, or the secrets backend, did not answer within {_DEADLINE} s."
    answers: dict[str, list[_Answer]] = {conn_id: [(Server(conn_id, error=silent), [])] for conn_id in conn_ids}

    def read(source: connections.Source) -> _Answer:
        also = [*filter(None, [name]), *(one for row in earlier if source.serves(row) for one in row.names)]
        try:
            with source.connect() as conn:
                server, locks = live.read(conn, source, running, also)
        except Exception as error:
            return Server(source.conn_id, source.team, connections.explain(error)), []
        if only_of is None:
            return server, locks
        keys = focus.keys(filter(source.serves, only_of))
        return server, [lock for lock in locks if (lock.conn_id, lock.key) in keys]

    def ask(conn_id: str) -> None:
        if not (slots := _slots[conn_id]).acquire(blocking=False):
            return
        try:
            answers[conn_id] = list(map(read, connections.sources(conn_id, [*running, *earlier])))
        except Exception as error:  # A secrets backend may raise anything.
            answers[conn_id] = [(Server(conn_id, error=connections.explain(error)), [])]
        finally:
            slots.release()

    # A pool's threads would keep a command from exiting.
    threads = [threading.Thread(target=ask, args=[one], name="mysqllock-overview", daemon=True) for one in conn_ids]
    deadline = time.monotonic() + _DEADLINE
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(deadline - time.monotonic())
    return [answer for found in answers.values() for answer in found]


def _longest_first(lock: Lock) -> tuple[float, str]:
    return min((party.since for party in lock.parties if party.since), default=float("inf")), lock.name
