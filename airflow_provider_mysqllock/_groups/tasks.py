"""The tasks that a group adds, and its members' guard. Their work is imported late, so that parsing loads no driver."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from airflow.sdk import BaseOperator, Context

from airflow_provider_mysqllock._groups.layout import Layout
from airflow_provider_mysqllock._tasks.guards import Guarded

_FIXED = {"pool": "default_pool", "pool_slots": 1, "execution_timeout": None, "max_active_tis_per_dag": None}
"""Other values are meant for tasks that do work. In the members' pool, a hold task would take a slot that they need."""


class _Helper(BaseOperator):
    """A task that a group adds. Neither ``default_args`` nor a cluster policy changes its fixed settings."""

    layout: Layout

    def __setattr__(self, key: str, value: Any) -> None:
        super().__setattr__(key, _FIXED.get(key, value))


class MySqlLockHoldOperator(Guarded, _Helper):
    """Holds a group's lock until the group's tasks have ended."""

    template_fields: Sequence[str] = ("lock_name", "mysql_conn_id")

    def __init__(self, *, lock_name: Any, mysql_conn_id: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.lock_name = lock_name
        self.mysql_conn_id = mysql_conn_id

    def execute(self, context: Context) -> None:
        from airflow_provider_mysqllock._groups.hold import run_hold

        run_hold(self, context)


class MySqlLockGateOperator(_Helper):
    """Lets a group's tasks start once its lock is held."""

    def execute(self, context: Context) -> None:
        self.look(context)

    def look(self, context: Context, event: object = None) -> None:
        """A gate that release 0.1 deferred resumes here."""
        from airflow_provider_mysqllock._groups.gate import run_gate

        run_gate(self, context)


@dataclass(frozen=True)
class JoinGroup:
    """The guard of a member."""

    layout: Layout

    def __call__(self, task: BaseOperator, context: Context, work: Callable[[], Any]) -> Any:
        from airflow_provider_mysqllock._groups.member import run_member

        return run_member(self.layout, task, context, work)
