"""Add a run's skips to its note. A run whose tasks were skipped ends green, so this is its mark.

The scheduler does it when the run ends. A task can replace the note but not read it, and would erase what people wrote.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

from airflow_provider_mysqllock._airflow import ended_run
from airflow_provider_mysqllock._airflow.metadata import TaskRow
from airflow_provider_mysqllock._airflow.record import Record
from airflow_provider_mysqllock._airflow.urls import page_path
from airflow_provider_mysqllock._groups.layout import HOLD_TYPE, Roster
from airflow_provider_mysqllock._monitor.overview.parties import Parties
from airflow_provider_mysqllock._values.holder import TaskIdentity
from airflow_provider_mysqllock.links import MySqlLockLink

_NOTE_LENGTH = 1000  # The column's width.
_CODE_LENGTH = 120
_INDEXES_SHOWN = 8


def note_skips(dag_run: Any) -> None:
    """Write the note, and give the members of skipped groups their link to the page."""
    if skips := ended_run.skips(dag_run):
        ended_run.edit_note(dag_run, lambda note: with_skips(note, skips))
        if dag_run.dag:  # A run that someone has marked as ended comes without its DAG.
            holds = (task for task in dag_run.dag.tasks if task.task_type == HOLD_TYPE)
            ended_run.store_link(dag_run, MySqlLockLink(), {id_ for task in holds for id_ in Roster(task).member_ids})


def with_skips(note: str, skips: list[TaskRow]) -> str:
    """The note with the lines that it lacks. If they do not all fit, a last one leads to the rest."""
    page = page_path({"dag_id": skips[0].task.dag_id, "run_id": skips[0].task.run_id})
    lines = [line for line in _lines(skips, page) if line not in note]
    rest = f"[All {len(skips)} skipped tasks]({page})" if len(skips) > 1 else f"[A task was skipped]({page})"
    if rest in note:
        return note
    for kept in range(len(lines), -1, -1):
        longer = "\n\n".join(filter(None, [note, *lines[:kept], rest if kept < len(lines) else ""]))
        if len(longer) <= _NOTE_LENGTH:
            return longer
    return note


def _lines(skips: Iterable[TaskRow], page: str) -> Iterator[str]:
    """One line for each task and name. It is dated, since it stays when the task is cleared."""
    alike: defaultdict[tuple[str, str], list[tuple[TaskIdentity, Record]]] = defaultdict(list)
    for row in skips:
        if row.record:
            alike[row.task.task_id, row.names[0].text].append((row.task, row.record))
    for (task_id, name), found in sorted(alike.items()):
        task, record = min(found, key=lambda one: one[1].since)
        indexes = sorted(one.map_index for one, _ in found if one.map_index >= 0)
        shown = str(indexes) if 0 < len(indexes) <= _INDEXES_SHOWN else ""
        many = f" ({len(indexes)} instances)" if len(indexes) > _INDEXES_SHOWN else ""
        when = f"{datetime.fromtimestamp(record.since, UTC):%Y-%m-%d %H:%M:%S} UTC"
        holder = _holder(task, record, page)
        yield f"Skipped {_as_code(task_id + shown)}{many} at {when}: lock {_as_code(name)} was held by {holder}."


def _holder(skipped: TaskIdentity, record: Record, page: str) -> str:
    """A link to the holder's log, or to the page, which can name a task where the server gave only a connection."""
    holder = record.holder
    # A holder with the same identity as the task that skipped belongs to another deployment.
    if holder and holder.task and holder.task != skipped:
        return f"[{_as_code(str(holder.task))}]({Parties().log_url(holder.task)})"
    return f"[{f'MySQL connection {holder.connection_id}' if holder else 'another'}]({page})"


def _as_code(text: str) -> str:
    """A Markdown code span, in which nothing is markup, not even a bare URL."""
    text = " ".join(text.split())
    text = text if len(text) <= _CODE_LENGTH else f"{text[:_CODE_LENGTH]}…"
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    pad = " " if "`" in text else ""
    return f"{fence}{pad}{text}{pad}{fence}"
