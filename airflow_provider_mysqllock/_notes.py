"""Add a skip to the note of its DAG run. A run whose tasks were skipped ends green, so this is its mark."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import pymysql
from airflow.sdk import Context

from airflow_provider_mysqllock import _airflow
from airflow_provider_mysqllock._airflow import records
from airflow_provider_mysqllock._core import survey
from airflow_provider_mysqllock._core.names import digest, parse_name
from airflow_provider_mysqllock.errors import LockError
from airflow_provider_mysqllock.hooks import MySqlLockHook

_NOTE_LENGTH = 1000  # The column's width.
_REASON_LENGTH = 400
_PATIENCE = 5


def note_skip(context: Context, hook: MySqlLockHook, reason: str) -> None:
    if not records.can_write_note(context):
        return
    ti = context["ti"]
    start = f"Skipped {_as_code(ti.task_id)}: "
    with _one_writer(context, hook):
        existing = records.read_note(context)
        note = f"{existing}\n\n{start}{_as_code(reason[:_REASON_LENGTH])}".lstrip("\n")
        # One line stands for all the instances of a mapped task.
        if start not in existing and len(note) <= _NOTE_LENGTH:
            records.write_note(context, note)


@contextmanager
def _one_writer(context: Context, hook: MySqlLockHook) -> Iterator[None]:
    """Airflow can only replace a note, so tasks that skip side by side take turns. If they cannot, they go on."""
    with ExitStack() as stack:
        with suppress(LockError, pymysql.Error):
            wire = stack.enter_context(survey.connect(hook._endpoint(), _PATIENCE))
            wire.get_lock(parse_name(f"mysqllock:note:{digest(_airflow.run_key(context))}"), _PATIENCE)
        yield


def _as_code(text: str) -> str:
    """A Markdown code span, in which nothing is markup, not even a bare URL."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    pad = " " if "`" in text else ""
    return f"{fence}{pad}{' '.join(text.split())}{pad}{fence}"
