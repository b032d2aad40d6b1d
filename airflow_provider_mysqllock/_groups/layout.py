"""Who is who in a group, and how its tasks learn of each other in one run."""

import re
import secrets
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from airflow.sdk import Context

from airflow_provider_mysqllock._core.lock.names import LockName, parse_name
from airflow_provider_mysqllock._core.lock.options import LockOptions

FAILED = ("failed", "upstream_failed")
FINISHED = ("success", "skipped", "removed", *FAILED)
STARTING = ("scheduled", "queued")
WAITING = ("up_for_retry", "up_for_reschedule")
NOT_WORKING = (None, *STARTING, *WAITING, *FINISHED)
"""Any other state counts as work, also one that a later Airflow adds."""
UNFINISHED = (None, *STARTING, *WAITING, "running", "restarting", "deferred", "awaiting_input")
"""The unfinished states that we know. Only ``FINISHED`` can show that a task has ended."""

HOLD_TYPE = "MySqlLockHoldOperator"
_GATE_TYPE = "MySqlLockGateOperator"

ASKED = "mysqllock_asked"
"""The hold task's XCom with the rendered ``names`` and ``conn_id``. The gate keeps a copy."""
HELD = "mysqllock_held"
"""The hold task's XCom once it has the lock, with which members join it. It outlasts the hold."""

# The ids travel in a URL, which servers and proxies cut off at about 8 kB.
_IDS_PER_REQUEST = 50


def new_proof() -> LockName:
    """A lock that only one hold ever has, so that a later holder of the name is not taken for it."""
    return parse_name(f"mysqllock:hold:{secrets.token_hex(12)}")


@dataclass(frozen=True)
class Layout:
    """What a group's tasks are told when the DAG is parsed."""

    group_id: str
    hold_id: str
    gate_id: str
    outside_ids: tuple[str, ...]
    """Tasks outside the group that end before the lock is asked for."""
    source_ids: tuple[str, ...]
    """Those of them that give the lock's name or connection."""
    options: LockOptions
    max_idle: float


class Roster:
    """The tasks of a group, found from its hold task. Workers and schedulers each read it from their own DAG."""

    def __init__(self, hold: Any) -> None:
        prefix = hold.task_id.removesuffix("lock_hold")
        is_relay = re.compile(rf"{re.escape(prefix)}lock_after_(\d+|past)").fullmatch
        tasks = {task.task_id: task for task in hold.task_group.iter_tasks()}
        self.hold_id: str = hold.task_id
        self.gate_id = f"{prefix}lock_gate"
        self.relay_ids = list(filter(is_relay, tasks))
        """The empty tasks that the group adds before its hold task."""
        added = {self.hold_id, self.gate_id, *self.relay_ids}
        self.members: dict[str, Any] = {task_id: task for task_id, task in tasks.items() if task_id not in added}
        """By task id. The tasks that inner groups add are members too."""
        self.member_ids = self.members.keys()

    @property
    def guarded_ids(self) -> list[str]:
        return [task_id for task_id, task in self.members.items() if needs_guard(task)]

    @property
    def inner_hold_ids(self) -> list[str]:
        return [task_id for task_id, task in self.members.items() if task.task_type == HOLD_TYPE]


def needs_guard(member: Any) -> bool:
    """The scheduler ends an empty task by itself, and the gate of an inner group does no work."""
    return not member.inherits_from_empty_operator and member.task_type != _GATE_TYPE


class GroupRun:
    """A group in the running task's DAG run."""

    def __init__(self, layout: Layout, context: Context) -> None:
        self.layout = layout
        self.context = context
        self.ti: Any = context["ti"]
        self.reschedules = context.get("task_reschedule_count") or 0
        """How often the running try has been rescheduled."""

    @cached_property
    def roster(self) -> Roster:
        return Roster(self.context["dag"].get_task(self.layout.hold_id))

    def states(self, *task_ids: str) -> dict[str, str | None]:
        """By task id. A mapped task that has expanded has no entry under its own id."""
        ti = self.ti
        answers = (ti.get_task_states(ti.dag_id, task_ids=batch, run_ids=[ti.run_id]) for batch in _batches(task_ids))
        return {task_id: state for answer in answers for task_id, state in answer.get(ti.run_id, {}).items()}

    def count(self, task_ids: Iterable[str], states: Collection[str | None] = ()) -> int:
        """How many instances there are, or are in these states. Its cost is the same however far a task is mapped."""
        ti = self.ti
        wanted = {"run_ids": [ti.run_id], "states": [state or "null" for state in states] or None}
        return sum(ti.get_ti_count(ti.dag_id, task_ids=batch, **wanted) for batch in _batches(task_ids))

    def count_other(self, task_ids: Collection[str], states: Collection[str | None]) -> int:
        """How many instances are in none of these states. One that appears between the two requests is counted."""
        in_states = self.count(task_ids, states)
        return self.count(task_ids) - in_states

    def unfinished(self, task_ids: Collection[str]) -> int:
        return self.count(task_ids, UNFINISHED) or self.count_other(task_ids, FINISHED)

    def xcom(self, task_id: str, key: str) -> Any:
        return self.ti.xcom_pull(task_ids=task_id, key=key, map_indexes=-1)

    def own_xcom(self, key: str) -> Any:
        index = self.ti.map_index
        return self.ti.xcom_pull(task_ids=self.ti.task_id, key=key, map_indexes=-1 if index is None else index)

    def is_paused(self) -> bool:
        return bool(self.ti.get_dag(self.ti.dag_id).is_paused)

    def asked(self) -> Any:
        """The lock that the group asked for. A hold task that is to be tried again loses its XComs."""
        return self.xcom(self.layout.hold_id, ASKED) or self.xcom(self.layout.gate_id, ASKED)


def _batches(task_ids: Iterable[str]) -> Iterator[list[str]]:
    ids = list(task_ids)
    return (ids[start : start + _IDS_PER_REQUEST] for start in range(0, len(ids), _IDS_PER_REQUEST))
