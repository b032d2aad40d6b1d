"""The hold task's watch over the members, from the moment that it has the lock until they have ended."""

import logging
import random
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NoReturn

import pymysql
from airflow.sdk.exceptions import AirflowFailException

from airflow_provider_mysqllock._core.lock.members import Members
from airflow_provider_mysqllock._core.process.interrupts import interruptible
from airflow_provider_mysqllock._groups import children, needs
from airflow_provider_mysqllock._groups.layout import HELD, NOT_WORKING, STARTING, WAITING, GroupRun
from airflow_provider_mysqllock._tasks.waiting import reschedule

log = logging.getLogger(__name__)

_TICK = 0.05
"""Seconds between two looks at the members' markers, which are cheap. Their states come from the API server."""
_POLL, _QUICK_POLL = 1.0, 0.1
"""Seconds between two counts of the unfinished members. The quick one is for a group that is about to end."""
_FEW = 2
"""With no more unfinished members than these, the group is about to end."""
_REVIEW = 2
"""Seconds between two closer looks at the states, while no member has a marker."""
_CROWDED_AFTER = 3
"""Seconds that members have been seen to get no slot, before waiters are asked for theirs."""
_TIME_TO_BEGIN, _TIME_TO_BEGIN_QUEUED = 15, 120
"""Seconds that a group may take to begin, before a random factor of up to 2. A queued member may wait for a pod."""


class Watch:
    """Lets the members in, and follows them through their markers and their states.

    :param held: what members need in order to join.
    :param returning: whether this task has had the lock before, and gave it back. It waits longer each time.
    """

    def __init__(self, run: GroupRun, members: Members, held: Mapping[str, Any], *, returning: bool) -> None:
        self._run, self._members, self._held, self._returning = run, members, held, returning
        self._member_ids, self._guarded_ids = run.roster.member_ids, run.roster.guarded_ids
        self._ended_before = run.count(self._guarded_ids, ("success", "failed"))
        self._backoff = random.uniform(1, 2) * 2 ** (min(run.reschedules, 20) if self._returning else 0)
        self._left = -1
        self._begun = self._at_work = self._crowded = False
        self._busy_at = self._reviewed_at = self._refreshed_at = time.monotonic()
        self._starved_since: float | None = None
        self._children: set[tuple[str, str]] = set()
        self._needs = needs.Needs(run, members, held["conn_id"])

    @interruptible
    def until_ended(self) -> None:
        """Return when every member has ended. Raise if they stall, or reschedule if they cannot begin."""
        self._run.ti.xcom_push(HELD, self._held)
        while True:
            give_back = False
            try:
                if self._have_ended():
                    return
                if time.monotonic() - self._refreshed_at >= needs.REFRESH:
                    self._refreshed_at = time.monotonic()
                    self._announce_children()
                    self._needs.refresh()
                give_back = self._review() and self._withdraw()
            except EOFError, ConnectionError:
                raise AirflowFailException(
                    f"Group {self._run.layout.group_id!r} gave up its lock, since this task's supervisor is gone."
                ) from None
            except Exception as error:  # The members may well be working, so this is no reason to stop them.
                log.warning("Could not read the states of the group's tasks: %s", error)
            if give_back:
                log.info("No task of the group has begun, so this task gives its lock and its slot back for now.")
                reschedule(self._run.reschedules)
            if self._idle > self._run.layout.max_idle:
                self._give_up()
            self._pause()

    @property
    def _idle(self) -> float:
        return time.monotonic() - self._busy_at

    def _have_ended(self) -> bool:
        before, self._left = self._left, self._run.unfinished(self._member_ids)
        if self._left != before:  # A short task can start and end between two looks.
            self._busy_at = time.monotonic()
            self._note_slots(starved=False)
        return not self._left

    def _pause(self) -> None:
        began = time.monotonic()
        self._needs.refuse_a_deadlock(_POLL)
        while True:
            time.sleep(_TICK)
            with suppress(pymysql.Error):  # The lease reports a session in trouble.
                self._at_work = self._members.any_at_work()
            if self._at_work:
                self._begun, self._busy_at = True, time.monotonic()
            ending = self._left <= _FEW and not self._at_work and self._idle < _REVIEW
            if time.monotonic() - began >= (_QUICK_POLL if ending else _POLL):
                return

    def _review(self) -> bool:
        """Find out why no member has a marker. True if the group has had its time to begin."""
        run, ids, now = self._run, self._member_ids, time.monotonic()
        if self._at_work:
            self._note_slots(starved=False)
        if now - max(self._busy_at, self._reviewed_at) < _REVIEW:
            return False
        self._reviewed_at = now
        working = run.count_other(ids, NOT_WORKING) > 0
        # In a paused DAG, no retry ever comes.
        waiting = not working and run.count(ids, WAITING) > 0 and not run.is_paused()
        if working or waiting:
            self._busy_at = now
            # A member that found the lock given back is rescheduled, and has not begun.
            self._begun |= working or not self._returning
        # The scheduler holds an inner group's hold task back while slots are short, and no state shows that.
        held_back = not (working or waiting) and run.count(run.roster.inner_hold_ids, [None]) > 0
        self._note_slots(starved=held_back or (run.count(ids, STARTING) > 0 and not run.count(ids, ["running"])))
        if self._begun or self._idle < _TIME_TO_BEGIN * self._backoff:
            return False
        return self._idle >= _TIME_TO_BEGIN_QUEUED * self._backoff or not run.count(ids, ["queued"])

    def _note_slots(self, *, starved: bool) -> None:
        """While members get no slot, tell the tasks that wait for any lock on this server to give theirs up."""
        now = time.monotonic()
        self._starved_since = (self._starved_since or now) if starved else None
        crowded = now - (self._starved_since or now) >= _CROWDED_AFTER
        if crowded and not self._crowded:
            log.warning(
                "Group %r holds its lock, but its tasks get no worker slot. Check parallelism, max_active_tasks, "
                "their pools and their workers.",
                self._run.layout.group_id,
            )
        # The notice is a lock, which another group may have held at the last try, so it is asked for each time.
        if crowded or self._crowded:
            self._members.say_crowded(crowded)
        self._crowded = crowded

    def _withdraw(self) -> bool:
        """Stop members from joining, unless one has begun after all.

        A member is running before it reads the XCom. So either it finds none, or the count below finds it.
        """
        run, ids = self._run, self._guarded_ids
        withdrawn = False
        try:
            run.ti.xcom_push(HELD, None)
            under_way = run.count_other(ids, NOT_WORKING) or run.count(ids, ["up_for_retry"])
            self._begun = bool(under_way) or run.count(ids, ("success", "failed")) != self._ended_before
            withdrawn = not self._begun
        finally:
            if not withdrawn:
                run.ti.xcom_push(HELD, self._held)
        return withdrawn

    def _announce_children(self) -> None:
        ti = self._run.ti
        for child in set(children.triggered_runs(self._run)) - self._children:
            parent = f"group {self._run.layout.group_id!r} of DAG {ti.dag_id!r}, run {ti.run_id!r}"
            self._members.announce_child(*child, parent)
            self._children.add(child)

    def _give_up(self) -> NoReturn:
        layout = self._run.layout
        cause = (
            "Its DAG is paused."
            if self._run.is_paused()
            else "They may be waiting for a slot (a pool, max_active_tasks, parallelism) or for an earlier run."
        )
        raise AirflowFailException(
            f"Group {layout.group_id!r} gave up its lock: none of its {self._left} unfinished tasks has run for "
            f"{layout.max_idle:g} s (max_idle). {cause} Clear the tasks that are to run again."
        )
