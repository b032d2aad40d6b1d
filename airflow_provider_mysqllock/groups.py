"""A task group that runs under one MySQL named lock."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from airflow.sdk import TaskGroup

from airflow_provider_mysqllock._airflow import groups as airflow
from airflow_provider_mysqllock._core.lock.options import LockOptions
from airflow_provider_mysqllock._groups import wiring
from airflow_provider_mysqllock._groups.layout import Layout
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
    ``lock_gate``. It takes the arguments of ``MySqlLockMixin`` and all those of ``TaskGroup``.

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
        outer = next((group._locks for group in self._ancestors() if isinstance(group, MySqlLockTaskGroup)), [])
        self._locks: list[dict[str, Any]] = outer if lock in outer else [*outer, lock]
        if lock not in outer:  # Or its tasks are under that lock already.
            # Edges may be added after the `with` block, and must meet the group's own tasks only.
            airflow.before_validation(self.dag, partial(_complete, self, lock, options, idle, len(self._locks)))

    def _ancestors(self) -> Iterator[TaskGroup]:
        group = self.parent_group
        while group is not None:
            yield group
            group = group.parent_group


def _complete(group: TaskGroup, lock: dict[str, Any], options: LockOptions, max_idle: float, depth: int) -> None:
    """Add the hold task and the gate, and guard the members."""
    members: wiring.Tasks = {member.task_id: member for member in group}
    if not members or any(type(child) is MySqlLockHoldOperator for child in group.children.values()):
        return
    if group.dag.max_active_tasks <= depth:
        raise ValueError(
            f"Group {group.group_id!r} needs max_active_tasks of at least {depth + 1}, not "
            f"{group.dag.max_active_tasks}: the task that holds a group's lock counts as one."
        )
    sources = wiring.sources(lock)
    outside = wiring.outside_upstream(group, members, sources)
    # The scheduler ends an empty task by itself, and the gate of an inner group does no work.
    guarded = [
        member
        for member in members.values()
        if not (member.inherits_from_empty_operator or type(member) is MySqlLockGateOperator)
    ]
    hold = MySqlLockHoldOperator(**wiring.helper_arguments(group, "lock_hold"), **lock)
    gate = MySqlLockGateOperator(**wiring.helper_arguments(group, "lock_gate"), **wiring.GATE_RETRIES)
    hold.layout = gate.layout = layout = Layout(
        group_id=str(group.group_id),
        hold_id=hold.task_id,
        gate_id=gate.task_id,
        member_ids=tuple(members),
        working_ids=tuple(member.task_id for member in guarded if type(member) is not MySqlLockHoldOperator),
        outside_ids=tuple(outside),
        source_ids=tuple(sorted(sources)),
        depth=depth,
        options=options,
        max_idle=max_idle,
    )
    wiring.connect(group, members, outside, hold, gate)
    guard = JoinGroup(layout)
    for member in guarded:
        airflow.start_on_worker(member)
        guard_task(member, guard, must_stay=False)
