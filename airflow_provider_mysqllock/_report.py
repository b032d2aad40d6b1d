"""Tell people what became of a task's lock."""

import logging
import re
from collections.abc import Sequence

from airflow.sdk import Context

from airflow_provider_mysqllock import _airflow
from airflow_provider_mysqllock._core.names import LockName, describe
from airflow_provider_mysqllock.errors import LockBusyError
from airflow_provider_mysqllock.hooks import MySqlLockHook

log = logging.getLogger(__name__)

_NOTE_LENGTH = 1000  # The column's width.


class Report:
    """Entered before a task asks for its lock, and left after the release. It never fails the task."""

    def __init__(self, context: Context, hook: MySqlLockHook, names: Sequence[LockName]) -> None:
        self._context = context
        self._hook = hook
        self._names = names

    def __enter__(self) -> None:
        log.debug("Asking for %s.", describe(self._names))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        log.debug("Done with %s.", describe(self._names))

    def acquired(self) -> None:
        log.info("Holding %s.", describe(self._names))

    def deferred(self, busy: LockBusyError) -> None:
        log.info("%s; waiting in the triggerer.", busy)

    def skipped(self, busy: LockBusyError) -> None:
        _note_skip(self._context, str(busy))


def _note_skip(context: Context, reason: str) -> None:
    """Add to the run's note. A run whose tasks were skipped ends green, so this is its mark."""
    try:
        existing = _airflow.run_note(context)
        line = f"Skipped {_as_code(context['ti'].task_id)}: {_as_code(reason[:400])}"
        if line not in existing and len(note := f"{existing}\n\n{line}".lstrip("\n")) <= _NOTE_LENGTH:
            _airflow.set_run_note(context, note)
    except Exception as error:
        log.warning("Could not add the skip to the run's note: %s", error)


def _as_code(text: str) -> str:
    """A Markdown code span, in which nothing is markup, not even a bare URL."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    pad = " " if "`" in text else ""
    return f"{fence}{pad}{' '.join(text.split())}{pad}{fence}"
