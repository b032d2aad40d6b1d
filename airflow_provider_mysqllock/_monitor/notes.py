"""Add a run's skips to its note. A run whose tasks were skipped ends green, so this is its mark.

The scheduler does it when the run ends. A task can replace the note but not read it, and would erase what people wrote.
"""

import re
from collections.abc import Mapping
from typing import Any

from airflow_provider_mysqllock._airflow import metadata

_NOTE_LENGTH = 1000  # The column's width.
_REASON_LENGTH = 400


def note_skips(dag_run: Any) -> None:
    if reasons := {row.task.task_id: row.record.reason for row in metadata.skips_of(dag_run) if row.record}:
        metadata.edit_note(dag_run, lambda note: with_skips(note, reasons))


def with_skips(note: str, reasons: Mapping[str, str]) -> str:
    """The note with a line for each task that has none yet, as far as they fit."""
    for task_id, reason in sorted(reasons.items()):
        start = f"Skipped {_as_code(task_id)}: "
        longer = "\n\n".join(filter(None, [note, start + _as_code(reason[:_REASON_LENGTH])]))
        if start not in note and len(longer) <= _NOTE_LENGTH:
            note = longer
    return note


def _as_code(text: str) -> str:
    """A Markdown code span, in which nothing is markup, not even a bare URL."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    pad = " " if "`" in text else ""
    return f"{fence}{pad}{' '.join(text.split())}{pad}{fence}"
