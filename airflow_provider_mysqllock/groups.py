"""A task group that runs under one MySQL named lock."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from airflow.sdk import TaskGroup

from airflow_provider_mysqllock._airflow import groups as airflow
from airflow_provider_mysqllock._core.lock.options import LockOptions
from airflow_provider_mysqllock._groups import wiring
from airflow_provider_mysqllock._groups.layout import HOLD_TYPE, Layout, Roster, needs_guard
from airflow_provider_mysqllock._groups.tasks import JoinGroup, MySqlLockGateOperator, MySqlLockHoldOperator
from airflow_provider_mysqllock._tasks.arguments import OPTIONS, check_arguments, with_defaults
from airflow_provider_mysqllock._tasks.guards import guard_task
from airflow_provider_mysqllock._values.parsing import Seconds, parse_timeout

__all__ = ["MySqlLockTaskGroup"]

_SHORTEST_IDLE = 5


class MySqlLockTaskGroup(TaskGroup):
    """Hold a MySQL named lock from before the group's first task until after its last.

    .. code-block:: python

        with MySqlLockTaskGroup("load", lock_name="warehouse.orders", lock_timeout=600):
            truncate() >> load() >> publish()

    The group adds two tasks: ``lock_hold``, which takes a worker slot for as long as it has the lock, and
    ``lock_gate``, which takes none. It takes the arguments of ``MySqlLockMixin`` and all those of ``TaskGroup``.

    :param max_idle: fail and free the lock when no task of the group has been running, deferred or waiting to
        retry for this long. ``None`` or negative: no limit.
    """

    def __init__(self, group_id: str, *, lock_name: Any, max_idle: Seconds | None = 3600, **kwargs: Any) -> None:
        if not group_id:
            raise ValueError("A MySqlLockTaskGroup needs a group_id.")
        given = {key: kwargs.pop(key) for key in OPTIONS & kwargs.keys()}
        super().__init__(group_id=group_id, **kwargs)
        arguments = with_defaults({**given, "lock_name": lock_name}, self.dag, self)
        options = check_arguments(arguments)
        if (idle := parse_timeout("max_idle", max_idle)) < _SHORTEST_IDLE:
            raise ValueError(
                f"max_idle must be at least {_SHORTEST_IDLE} seconds, as tasks take time to start, not {max_idle!r}. "
                "None sets no limit."
            )
        if repeated := next(filter(airflow.repeats, self._ancestors()), None):
            raise ValueError(
                f"Group {self.group_id!r} cannot be inside the mapped or looping group {repeated.group_id!r}. "
                "Put that group inside this one, or lock single tasks."
            )
        lock = {key: arguments[key] for key in ("lock_name", "mysql_conn_id")}
        outer = next((group._builders for group in self._ancestors() if isinstance(group, MySqlLockTaskGroup)), [])
        self._builders: list[_Builder] = outer
        """One for each lock that its tasks run under, the outermost first."""
        # If an enclosing group holds this lock, add no second hold task.
        if holder := next((builder for builder in outer if builder.lock == lock), None):
            self._refuse_narrower(holder, options.max_holders)
            return
        builder = _Builder(self, lock, options, idle, len(outer) + 1)
        self._builders = [*outer, builder]
        # Edges may be added after the `with` block, and must meet only the user's own tasks.
        airflow.before_validation(self.dag, builder.complete)
        airflow.before_each_task(self.dag, builder.guard_starting_task)

    def _refuse_narrower(self, holder: _Builder, max_holders: int | None) -> None:
        if (max_holders or math.inf) < (holder.options.max_holders or math.inf):
            raise ValueError(
                f"Group {self.group_id!r} cannot take its lock with max_holders={max_holders} inside group "
                f"{holder.group.group_id!r}, which shares it with max_holders={holder.options.max_holders}. Move it "
                f"out of that group, or give both max_holders={max_holders}."
            )

    def _ancestors(self) -> Iterator[TaskGroup]:
        group = self.parent_group
        while group is not None:
            yield group
            group = group.parent_group


@dataclass
class _Builder:
    """Adds a group's own tasks, and guards its members."""

    group: TaskGroup
    lock: dict[str, Any]
    options: LockOptions
    max_idle: float
    depth: int
    """How many hold tasks run while a member does, those of enclosing groups included."""
    hold: MySqlLockHoldOperator | None = None
    seen: set[str] = field(default_factory=set)
    """The ids of the members that have been given their guard, or need none."""

    def complete(self) -> None:
        """It may be called again, and then guards the members that have joined since."""
        if not self.hold:
            if not (members := {member.task_id: member for member in self.group}):
                return
            self.hold = self._add_tasks(members)
        for task_id, member in Roster(self.hold).members.items():
            if task_id not in self.seen:
                self._guard(member)
                self.seen.add(task_id)

    def guard_starting_task(self) -> None:
        """Guard a task that joined after the DAG was validated, as one that a cluster policy adds does."""
        task = airflow.starting_task(self.group.dag)
        if task is None or task.task_id in self.seen or all(member.task_id != task.task_id for member in self.group):
            return
        self.complete()
        if task.task_id in self.seen and task is not self.group.dag.get_task(task.task_id):
            self._guard(task)  # Airflow has made the copy that it runs already.

    def _guard(self, member: Any) -> None:
        assert self.hold
        if needs_guard(member):
            guard_task(member, JoinGroup(self.hold.layout), must_stay=False)

    def _add_tasks(self, members: wiring.Tasks) -> MySqlLockHoldOperator:
        group = self.group
        if group.dag.max_active_tasks <= self.depth:
            raise ValueError(
                f"Group {group.group_id!r} needs max_active_tasks of at least {self.depth + 1}, not "
                f"{group.dag.max_active_tasks}: the task that holds a group's lock counts as one."
            )
        sources = wiring.sources(self.lock)
        outside = wiring.outside_upstream(group, members, sources)
        # A deferred task resumes without the scheduler's admission, which keeps slots free for inner groups.
        has_inner_groups = any(member.task_type == HOLD_TYPE for member in members.values())
        options = replace(self.options, deferrable=False) if has_inner_groups else self.options
        hold = MySqlLockHoldOperator(**wiring.helper_arguments(group, "lock_hold"), **self.lock)
        gate = MySqlLockGateOperator(**wiring.helper_arguments(group, "lock_gate"), **wiring.GATE_RETRIES)
        hold.layout = gate.layout = Layout(
            group_id=str(group.group_id),
            hold_id=hold.task_id,
            gate_id=gate.task_id,
            outside_ids=tuple(outside),
            source_ids=tuple(sorted(sources)),
            options=options,
            max_idle=self.max_idle,
        )
        wiring.connect(group, members, outside, hold, gate)
        return hold
