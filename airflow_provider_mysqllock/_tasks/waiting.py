"""A task's wait for its lock, over all of its starts: on its worker, in the triggerer or rescheduled."""

import math
import random
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, NoReturn

from airflow.sdk import Context, conf
from airflow.sdk.exceptions import AirflowRescheduleException, AirflowTaskTimeout, TaskDeferred

from airflow_provider_mysqllock import _airflow
from airflow_provider_mysqllock._airflow import run
from airflow_provider_mysqllock._airflow.wrapping import RESUME
from airflow_provider_mysqllock._core.lock import blockers, line, notices
from airflow_provider_mysqllock._core.lock.names import LockName, describe
from airflow_provider_mysqllock._core.lock.options import LockOptions
from airflow_provider_mysqllock._core.lock.waiting import Obstacle, Verdict, Wait
from airflow_provider_mysqllock._tasks import membership
from airflow_provider_mysqllock._tasks.guards import is_locked
from airflow_provider_mysqllock._tasks.own_work import reason_to_wait
from airflow_provider_mysqllock.errors import LockError
from airflow_provider_mysqllock.triggers import MySqlLockTrigger

_LINE_MOVES = 2
"""How long a waiter keeps its slot while the lock is free and those ahead of it are taking it."""
_ALONE_IN_LINE = 60
"""How long the first in line keeps its slot at a stretch if nobody stands behind it, so that it loses no place."""
_PARENT_ENDS = 25
"""How long a child run waits for its own parent, which may be about to end, before it fails."""


class TaskWait(Wait):
    """
    :param group: it waits for a group, which keeps its slot only while it is first in line.
    :param group_reason: work of its own that the group knows of.
    """

    def __init__(
        self,
        task: Any,
        context: Context,
        names: Sequence[LockName],
        options: LockOptions,
        *,
        group: bool = False,
        group_reason: str | None = None,
    ) -> None:
        super().__init__(options.timeout)
        self._task, self._context, self._names, self._options, self._group = task, context, names, options, group
        self._reschedules = context.get("task_reschedule_count") or 0
        resumed_with: Mapping[str, Any] | None = task._lock_wait
        self._event = resumed_with["event"] if resumed_with else {}
        if error := self._event.get("error"):
            raise LockError(f"The wait for {describe(names)} failed in the triggerer. {error}", names[0].text)
        self.defers = bool(resumed_with) or is_deferrable(options)
        self.in_turn = self._event.get("timed_out") is False
        self._may_have_a_parent = run.may_have_a_parent(context)
        self.holds_up_others = self._may_have_a_parent or membership.is_member()
        self.has_left = False
        """Whether the task is to wait on without its slot."""
        self.since: float | None = self._event.get("since") or run.first_start(context)
        """When it began to wait, in seconds since the epoch."""
        self._reason_if = partial(
            reason_to_wait,
            options.on_busy,
            run.circumstances(context),
            follows_a_lock=membership.is_member() or any(map(is_locked, task.get_flat_relatives(upstream=True))),
            group_reason=group_reason,
        )
        self.reason = self._reason_if(met_own_run=self._waited_without_limit())

    def _waited_without_limit(self) -> bool:
        """Whether an earlier start of this try found a reason to wait without a limit.

        Airflow deletes a task's XComs at each start, so this is read from how the task left: a single task is
        rescheduled, or defers with no deadline, only if it has such a reason.
        """
        if math.isinf(self._options.timeout):
            return False
        if self._event:
            return self._event.get("deadline") is None
        return self._reschedules > 0 and not self._group

    def start(self) -> None:
        self._started_at = time.monotonic()
        self.since = self.since or time.time()
        limit = self.since + self._options.timeout
        # If the triggerer says that time is up, it is. A worker whose clock is behind would defer again and again.
        timed_out = self._event.get("timed_out") and (self._event.get("deadline") or 0) >= limit - 0.001
        self.deadline = 0 if timed_out else self._started_at + limit - time.time()

    @property
    def _waited(self) -> float:
        return time.time() - (self.since or time.time())

    def decide(self, obstacle: Obstacle) -> Verdict:
        if obstacle.blocker and obstacle.blocker.is_of_our_run:
            self.reason = self._reason_if(met_own_run=True)
        # A group is rescheduled for other reasons too, so it has to ask whether it may have met its own run before.
        if not self.seconds_left and self._group and self._reschedules:
            self.reason = self._reason_if(met_own_run=obstacle.name.key in run.held_in_this_run(self._context))
        if not self.seconds_left:
            return Verdict.GIVE_UP
        self._refuse_to_wait_for_the_parent(obstacle)
        self._refuse_to_outlast_the_task()
        self.has_left = not self._keeps_its_slot(obstacle)
        return Verdict.LEAVE if self.has_left else Verdict.STAY

    def _keeps_its_slot(self, obstacle: Obstacle) -> bool:
        stayed, position = time.monotonic() - self._started_at, obstacle.position
        # The lock is free, so the line is about to move. If it does not, a waiter that holds up others overtakes it.
        if not obstacle.blocker and (stayed < _LINE_MOVES or self.holds_up_others):
            return True
        if self.defers:
            return False
        if not _airflow.in_task_process():  # Outside a worker there is no slot to give up.
            return True
        if time.monotonic() < self.deadline and not self._group:
            # A task spends its lock_timeout here. But if it never gives up, it must not keep a slot that a group needs.
            return math.isfinite(self.seconds_left) or not line.is_crowded(obstacle.conn)
        if position.place is None and stayed < _LINE_MOVES:  # It has only just found its reason to join the line.
            return True
        if not position.is_first or line.is_crowded(obstacle.conn):
            return False
        # A writer's place is also what keeps further readers out.
        is_writer = self._options.max_holders == 1 and obstacle.blocker and obstacle.blocker.shares
        return stayed < _ALONE_IN_LINE or bool(is_writer) or position.has_followers()

    def _refuse_to_wait_for_the_parent(self, obstacle: Obstacle) -> None:
        if self._may_have_a_parent and obstacle.blocker and self._waited >= _PARENT_ENDS:
            ti, ids = self._context["ti"], blockers.connection_ids(obstacle.conn, obstacle.name)
            if parent := notices.parent_among(obstacle.conn, ids, ti.dag_id, ti.run_id):
                raise LockError(
                    f"Lock {obstacle.name} is held by {parent}, which triggered this run and may be waiting for it to "
                    "end. Take the lock in only one of the two DAGs, or trigger this one after the locked group.",
                    obstacle.name.text,
                )

    def _refuse_to_outlast_the_task(self) -> None:
        """Airflow starts ``execution_timeout`` anew after each reschedule."""
        limit = self._task.execution_timeout
        if limit and self._reschedules and self._waited > limit.total_seconds():
            raise AirflowTaskTimeout(f"The wait for {describe(self._names)} has outlasted execution_timeout ({limit}).")

    def leave(self, conn_id: str) -> NoReturn:
        """Give up the slot, to wait in the triggerer or to come back later."""
        if self.defers:
            self._defer(conn_id)
        reschedule(self._reschedules, at_most=self.seconds_left)

    def _defer(self, conn_id: str) -> NoReturn:
        assert self.since
        deadline = math.inf if self.reason else self.since + self._options.timeout
        if self._may_have_a_parent and self._waited < _PARENT_ENDS:  # Only the task can find its parent.
            deadline = min(deadline, self.since + _PARENT_ENDS + _LINE_MOVES)
        trigger = MySqlLockTrigger(
            [name.text for name in self._names],
            conn_id,
            _airflow.run_key(self._context),
            self.since,
            deadline if math.isfinite(deadline) else None,  # JSON has no infinity.
            max_holders=self._options.max_holders,
            holds_up_others=self.holds_up_others,
        )
        # execution_timeout ends a wait on a worker, but Airflow does not count the time that a task is deferred.
        limit = self._task.execution_timeout
        time_left = limit and max(limit - timedelta(seconds=self._waited), timedelta(0))
        raise TaskDeferred(trigger=trigger, method_name=RESUME, timeout=time_left)


def is_deferrable(options: LockOptions) -> bool:
    if options.deferrable is None:
        return conf.getboolean("operators", "default_deferrable", fallback=False)
    return options.deferrable


def reschedule(times_before: int, *, at_most: float = math.inf) -> NoReturn:
    """Give up the slot, for longer each time. The lock may lie idle meanwhile, so never for long."""
    spread = random.uniform(0, min(5 + 2 * times_before, 30))  # Tasks that leave together come back apart.
    pause = max(run.SHORTEST_RESCHEDULE, min(run.SHORTEST_RESCHEDULE + spread, at_most))
    raise AirflowRescheduleException(datetime.now(UTC) + timedelta(seconds=pause))
