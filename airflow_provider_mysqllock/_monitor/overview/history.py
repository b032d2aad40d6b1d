"""A timeline for each lock, from the records that tasks have left. No MySQL server is asked."""

import time
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from airflow_provider_mysqllock._airflow import metadata
from airflow_provider_mysqllock._airflow.metadata import TaskRow
from airflow_provider_mysqllock._airflow.record import WAITING, Record
from airflow_provider_mysqllock._core.lock.names import LockName
from airflow_provider_mysqllock._monitor.overview import focus
from airflow_provider_mysqllock._monitor.overview.model import Event, History, Lane, Timeline
from airflow_provider_mysqllock._monitor.overview.parties import Parties

MAX_HOURS = 24 * 31
MAX_TIMELINES = 30

_HOLDS = ("held", "lost")
_NAMELESS = (None, None)


class _Lock(NamedTuple):
    name: LockName
    events: defaultdict[tuple[str | None, str | None], list[Event]]
    """By the lane's DAG and task."""


def read(
    may_read_dag: Callable[[str], bool],
    hours: float,
    until: float | None = None,
    *,
    task: Mapping[str, object] | None = None,
    search: str = "",
) -> History:
    """The timelines of the locks that readable tasks have used. Those with the most skips in a row come first.

    :param task: narrow it to the locks of these task instances, as :func:`focus.tasks` finds them.
    :param search: narrow it to names that contain this.
    """
    now = time.time()
    until = min(until or now, now)
    since = until - 3600 * hours
    search = unicodedata.normalize("NFC", search.strip()).casefold()
    past, complete_since = metadata.tasks_between(since, until)
    # A live task's heartbeat may be older than the span, if it waits without a slot, or far later.
    live = [row for row in metadata.live_tasks() if row.record]
    ongoing = {row.task for row in live}
    wanted = focus.keys(focus.tasks(task)) if task else None

    locks: dict[tuple[str, str], _Lock] = {}
    for row in [*live, *(row for row in past if row.task not in ongoing)]:
        assert row.record
        event = _event(row, row.record, row.task in ongoing, now)
        if not event or event.asked > until or (event.until or now) < since:
            continue
        lane: tuple[str | None, str | None] = row.task.dag_id, row.task.task_id
        if not may_read_dag(row.task.dag_id):
            lane, event = _NAMELESS, replace(event, task=None, task_state=None)
        for key, name in {(row.record.conn_id, name.key): name for name in row.names}.items():
            if wanted is None or key in wanted:
                if key not in locks:
                    locks[key] = _Lock(name, defaultdict(list))
                locks[key].events[lane].append(event)

    timelines = [
        Timeline(name.text, key, conn_id, _lanes(events, until))
        for (conn_id, key), (name, events) in locks.items()
        if list(events) != [_NAMELESS] and search in name.text.casefold()
    ]
    shown = sorted(timelines, key=_most_in_need)[:MAX_TIMELINES]
    return History(now, since, until, complete_since, len(timelines), _with_links(shown))


def _event(row: TaskRow, record: Record, is_live: bool, now: float) -> Event | None:
    """A record as an event. A group's members have none, since their group's hold stands for them."""
    asked, since = record.asked or record.since, record.since
    # A task that was killed, or that an earlier release ran, has not said when it stopped.
    end = record.until or (None if is_live and record.state != "skipped" else max(since, row.ended or since))
    if record.state == "holding":
        return Event("lost" if record.lost else "held", asked, since, end, row.task, row.state)
    if record.state in WAITING:
        return Event("waiting", asked, end or now, end, row.task, row.state)
    if record.state == "skipped" or record.state == "failed":
        return Event(record.state, asked, since, since, row.task, row.state)
    return None


def _lanes(by_task: Mapping[tuple[str | None, str | None], list[Event]], until: float) -> list[Lane]:
    lanes = []
    for (dag_id, task_id), events in by_task.items():
        holds = [event for event in events if event.kind in _HOLDS and event.since <= until]
        began = max((hold.since for hold in holds), default=0)
        skipped = [event for event in events if event.kind == "skipped" and event.since > began]
        runs = _run_ids(skipped) - _run_ids(holds)
        last_ran = max((hold.until or until for hold in holds), default=None)
        lanes.append(Lane(dag_id, task_id, len(runs), last_ran, sorted(events, key=lambda event: event.asked)))
    return sorted(lanes, key=lambda lane: (lane.dag_id is None, lane.dag_id, lane.task_id))


def _run_ids(events: list[Event]) -> set[str]:
    return {event.task.run_id for event in events if event.task}


def _most_in_need(timeline: Timeline) -> tuple[int, bool, str]:
    """An order that seldom changes while someone looks: skips in a row, then any trouble, then the name."""
    calm = all(event.kind in ("held", "waiting") for lane in timeline.lanes for event in lane.events)
    return -max(lane.skipped_in_a_row for lane in timeline.lanes), calm, timeline.name


def _with_links(timelines: list[Timeline]) -> list[Timeline]:
    """Link each event to its log. This is done last, since most events may belong to timelines that are not shown."""
    parties = Parties()
    for timeline in timelines:
        for lane in timeline.lanes:
            lane.events[:] = [replace(one, url=parties.log_url(one.task)) if one.task else one for one in lane.events]
    return timelines
