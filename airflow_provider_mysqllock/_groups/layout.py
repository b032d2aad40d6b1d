"""Who is who in a group, and how its tasks learn of each other in one run."""

import secrets
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from airflow.sdk import Context

from airflow_provider_mysqllock import _airflow
from airflow_provider_mysqllock._airflow import groups as airflow
from airflow_provider_mysqllock._core.lock.names import LockName, parse_name
from airflow_provider_mysqllock._core.lock.options import LockOptions

FAILED = ("failed", "upstream_failed")
FINISHED = ("success", "skipped", "removed", *FAILED)
WORKING = ("running", "restarting", "deferred", "awaiting_input")
WAITING = ("up_for_retry", "up_for_reschedule")
UNFINISHED = (None, "scheduled", "queued", *WORKING, *WAITING)

ASKED = "mysqllock_asked"
"""The hold task's XCom: the rendered ``names`` and ``conn_id``. The gate keeps a copy."""
HELD = "mysqllock_held"
"""The hold task's XCom once it has the lock: ``names``, ``conn_id`` and ``token``. It outlasts the hold."""
_OPENED = "mysqllock_opened"

# The ids travel in a URL, which servers and proxies cut off at about 8 kB.
_IDS_PER_REQUEST = 50

Count = Callable[[str, str, Sequence[str], Collection[str | None]], int]


def new_token() -> LockName:
    """A lock that only one hold ever has, so that a later holder of the name is not taken for it."""
    return parse_name(f"mysqllock:hold:{secrets.token_hex(12)}")


@dataclass(frozen=True)
class Layout:
    group_id: str
    hold_id: str
    gate_id: str
    member_ids: tuple[str, ...]
    working_ids: tuple[str, ...]
    """Those of them that do work: no empty task, and none that an inner group added."""
    outside_ids: tuple[str, ...]
    """Tasks outside the group that end before the lock is asked for."""
    source_ids: tuple[str, ...]
    """Those of them that give the lock's name or connection."""
    depth: int
    """How many hold tasks run while a member does, those of enclosing groups included."""
    options: LockOptions
    max_idle: float


class HoldTask:
    """The base of the operator that holds a group's lock."""

    layout: Layout


class GroupRun:
    """A group in the running task's DAG run."""

    def __init__(self, layout: Layout, context: Context) -> None:
        self.layout = layout
        self.context = context
        self.dag_id, self.run_id = context["ti"].dag_id, context["ti"].run_id
        self.reschedules = context.get("task_reschedule_count") or 0
        """How often the running try has been rescheduled."""

    def states(self, *task_ids: str) -> dict[str, str | None]:
        return {
            task_id: state
            for batch in _batches(task_ids)
            for task_id, state in airflow.task_states(self.dag_id, self.run_id, batch).items()
        }

    def count(self, task_ids: Sequence[str], states: Collection[str | None], ask: Count = airflow.count_tasks) -> int:
        """How many instances are in these states. The answer's size does not depend on how far a task is mapped."""
        return sum(ask(self.dag_id, self.run_id, batch, states) for batch in _batches(task_ids))

    def from_hold(self, key: str) -> Any:
        return airflow.read_xcom(self.dag_id, self.run_id, self.layout.hold_id, key)

    def asked(self) -> Any:
        """The lock that the group asked for. A hold task that is to be tried again loses its XComs."""
        return self.from_hold(ASKED) or airflow.read_xcom(self.dag_id, self.run_id, self.layout.gate_id, ASKED)

    def note_opening(self) -> None:
        """In the gate: record what :meth:`was_cleared` compares with."""
        opening = {"run": _airflow.run_key(self.context), "clears": airflow.times_cleared(self.context)}
        self.context["ti"].xcom_push(_OPENED, opening)

    def was_cleared(self, *, after_skip: bool = False) -> bool:
        """Whether someone cleared the running task, and not the gate with it, since the gate ran."""
        opening = airflow.read_xcom(self.dag_id, self.run_id, self.layout.gate_id, _OPENED)
        if not opening or opening["clears"] == airflow.times_cleared(self.context):
            return False
        # Something in the run was cleared. A task that never ran shows no trace of whether that was itself.
        return after_skip or airflow.was_cleared(self.context) or opening["run"] != _airflow.run_key(self.context)


def _batches(task_ids: Sequence[str]) -> Iterator[Sequence[str]]:
    return (task_ids[start : start + _IDS_PER_REQUEST] for start in range(0, len(task_ids), _IDS_PER_REQUEST))
