"""What the scheduler does for groups: it brings the hold task back after a clear, and keeps waiting tasks off workers.

No safety rests on this. A member that starts too soon finds for itself that the lock is not held.
"""

import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any

from airflow_provider_mysqllock._airflow.scheduler import ScheduledRun, Usage
from airflow_provider_mysqllock._groups.layout import ASKED, FINISHED, HELD, HOLD_TYPE, UNFINISHED, Roster

log = logging.getLogger(__name__)

_WAIT = "wait"
_RAMP = 10
"""Seconds between two hold tasks past half of the slots. In that time the members of the first show what they need."""


def steer(run: ScheduledRun, find_ready: Callable[[], list[Any]]) -> list[Any]:
    """Choose the task instances to schedule among those that Airflow finds ready."""
    rosters = [Roster(task) for task in run.dag.tasks if task.task_type == HOLD_TYPE]
    if not rosters:
        return find_ready()
    rosters.sort(key=lambda roster: -len(roster.member_ids))  # A group comes before those inside it.
    for group in _load(run, rosters):
        group.follow_clear()
    ready = find_ready()
    if not ready:
        return ready
    groups = _load(run, rosters)
    chosen = _decide(groups, ready)
    if any(group.opened_now for group in groups):  # The first members need not wait for the next pass.
        chosen = _decide(groups, find_ready())
    return _admit(run, groups, chosen)


class _Group:
    def __init__(self, run: ScheduledRun, roster: Roster, hold: Any, gate: Any) -> None:
        self.run, self.roster, self.hold, self.gate = run, roster, hold, gate
        self.opened_now = False

    def follow_clear(self) -> None:
        """Clear what has to run again with the tasks that someone cleared."""
        run, roster = self.run, self.roster
        if self._members_need_new_hold():
            log.info("Clearing %s, since tasks of its group are to run again.", self.hold)
            more = [self.hold]
        elif self.hold.state is None and self.gate.state in FINISHED:
            more = self._stopped_with_group()
            # Airflow also resets a running task whose scheduler has died. An open gate tells the hold task then that
            # the group had begun.
            if self.gate.state == "success" and not more:
                return
        else:
            return
        gate = [self.gate] if self.gate.state in FINISHED else []
        run.clear([*more, *gate, *run.instances(roster.relay_ids, ["skipped"])])

    def _members_need_new_hold(self) -> bool:
        hold = self.hold
        # A retry of a hold task that has had the lock only fails.
        if hold.state not in FINISHED and (hold.state, self.gate.state) != ("up_for_retry", "success"):
            return False
        unfinished = self.run.instances(self.roster.member_ids, UNFINISHED)
        if hold.state == "success":  # It succeeds only when every member has ended.
            return bool(unfinished)
        return any(self.run.was_cleared_after(member, hold) for member in unfinished)

    def _stopped_with_group(self) -> list[Any]:
        """If no member has run, the members and the later tasks that did not run either.

        Whoever clears only the hold task of a group that never got its lock wants those to run.
        """
        run, member_ids = self.run, self.roster.member_ids
        if run.instances(member_ids, (*UNFINISHED, "success", "failed")):
            return []
        later = (run.dag.get_task(task_id).get_flat_relative_ids(upstream=False) for task_id in member_ids)
        return run.instances(set(member_ids).union(*later), ["skipped", "upstream_failed"])

    @cached_property
    def _holds(self) -> bool:
        return self.hold.state == "running" and bool(self.run.xcom(self.hold.task_id, HELD))

    def verdict(self, ti: Any) -> str | None:
        """For a task instance that is ready: ``_WAIT``, a state to end it in, or ``None`` to let it start."""
        is_gate = ti.task_id == self.roster.gate_id
        if not is_gate and ti.task_id not in self.roster.member_ids:
            return None
        if self._holds:
            return "success" if is_gate else None
        if self.hold.state not in FINISHED:
            return _WAIT
        # Behind an open gate the hold task was skipped by marking the run, and a teardown still has to run.
        return "skipped" if self.hold.state == "skipped" and self.gate.state != "success" else None

    def end(self, ti: Any, state: str) -> None:
        run = self.run
        run.set_state(ti, state)
        if ti.task_id != self.roster.gate_id:
            return
        if state == "success":
            run.set_xcom(ti.task_id, ASKED, run.xcom(self.hold.task_id, ASKED))
            self.opened_now = True
        else:  # One green task would make Airflow show the whole group as green.
            for relay in run.instances(self.roster.relay_ids, ["success"]):
                run.set_state(relay, state)


def _load(run: ScheduledRun, rosters: list[Roster]) -> list[_Group]:
    ids = [task_id for roster in rosters for task_id in (roster.hold_id, roster.gate_id)]
    found = {ti.task_id: ti for ti in run.instances(ids)}
    return [
        _Group(run, roster, found[roster.hold_id], found[roster.gate_id])
        for roster in rosters
        if roster.hold_id in found and roster.gate_id in found
    ]


def _decide(groups: list[_Group], ready: list[Any]) -> list[Any]:
    """The task instances that may start. The outermost group that has a verdict on one decides."""
    chosen = []
    for ti in ready:
        for group in groups:
            if verdict := group.verdict(ti):
                if verdict != _WAIT:
                    group.end(ti, verdict)
                break
        else:
            chosen.append(ti)
    return chosen


def _admit(run: ScheduledRun, groups: list[_Group], chosen: list[Any]) -> list[Any]:
    """Leave out the hold tasks that would take the slots which members need."""
    rosters = {group.roster.hold_id: group.roster for group in groups}
    holds = [ti for ti in chosen if ti.task_id in rosters]
    if not holds:
        return chosen
    depths = {hold_id: sum(hold_id in roster.member_ids for roster in rosters.values()) for hold_id in rosters}
    usages = [run.own_usage(HOLD_TYPE), run.shared_usage(HOLD_TYPE)]
    admitted: list[Any] = []
    for hold in sorted(holds, key=lambda ti: -depths[ti.task_id]):  # A group that has begun comes before a new one.
        above = depths[hold.task_id]
        levels = 1 + max((depths[inner] for inner in rosters[hold.task_id].inner_hold_ids), default=above) - above
        if all(has_room(usage, len(admitted), above, levels) for usage in usages):
            admitted.append(hold)
            if run.xcom(hold.task_id, HELD):  # It is from an earlier hold, and would open the gate too soon.
                run.set_xcom(hold.task_id, HELD, None)
    return [*(ti for ti in chosen if ti.task_id not in rosters), *admitted]


def has_room(usage: Usage, admitted: int, above: int, levels: int) -> bool:
    """Whether one more hold task may start. Hold tasks get half of the slots, and more only while slots lie idle.

    :param admitted: hold tasks that this pass has let through already.
    :param above: how many groups enclose its group.
    :param levels: how many hold tasks its deepest member needs from here down, itself included.
    """
    needed = usage.holds + admitted + levels
    if needed <= max(usage.slots // 2, above + levels):
        return True
    return needed + usage.others < usage.slots and not admitted and usage.newest_hold_age >= _RAMP
