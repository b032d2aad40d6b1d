"""The other locks that members wait for. Two groups that each wait for the other's lock would never end."""

import random
import time
from contextlib import suppress
from typing import NamedTuple

import pymysql
from airflow.sdk.exceptions import AirflowFailException

from airflow_provider_mysqllock._airflow.record import WAITING
from airflow_provider_mysqllock._airflow.run import records_of, takes_a_lock
from airflow_provider_mysqllock._core.lock.members import Members
from airflow_provider_mysqllock._core.lock.names import LockName, parse_names
from airflow_provider_mysqllock._groups.layout import FINISHED, GroupRun
from airflow_provider_mysqllock.errors import LockError

REFRESH = 5
"""Seconds between two readings of the members' records."""
_CERTAIN_AFTER = 3 * REFRESH
"""For how long a cycle must be seen. Another group may be acting on records that it read a moment ago."""


class _Need(NamedTuple):
    task_id: str
    name: LockName
    max_holders: int | None


class Needs:
    """In the hold task: the names on its connection for which members wait without a limit."""

    def __init__(self, run: GroupRun, members: Members, conn_id: str) -> None:
        self._run, self._members, self._conn_id = run, members, conn_id
        self._task_ids = [task_id for task_id, task in run.roster.members.items() if takes_a_lock(task)]
        self._cycle_since: dict[_Need, float | None] = {}

    def refresh(self) -> None:
        before, self._cycle_since = self._cycle_since, {}
        states = self._run.states(*self._task_ids)
        # A mapped task has no state of its own.
        for task_id in (one for one in self._task_ids if states.get(one, "mapped") not in (None, *FINISHED)):
            needs = [
                _Need(task_id, name, record.get("max_holders", 1))
                for record in records_of(self._run.ti, task_id)
                if record["state"] in WAITING
                and record.get("reason")
                and record["conn_id"].lower() == self._conn_id.lower()
                for name in parse_names(record["names"])
            ]
            if needs and self._run.unfinished([task_id]):  # A record outlives a task that is killed.
                self._cycle_since |= {need: before.get(need) for need in needs}

    def refuse_a_deadlock(self, seconds: float) -> None:
        """Spend up to this long on a look for one, and fail the group if it is in one."""
        if not self._cycle_since:
            return
        need = random.choice(list(self._cycle_since))
        with suppress(pymysql.Error, LockError):  # The lease reports a session in trouble.
            if self._members.wait_closes_a_cycle(need.name, need.max_holders, seconds):
                since = self._cycle_since[need] = self._cycle_since[need] or time.monotonic()
                if time.monotonic() - since >= _CERTAIN_AFTER:
                    raise AirflowFailException(
                        f"Group {self._run.layout.group_id!r} gave up its lock to end a deadlock: its task "
                        f"{need.task_id!r} waits for lock {need.name}, whose holder waits for this group's. Nest locks "
                        "in the same order everywhere, or give one group a list of names. Then clear the tasks that "
                        "are to run again."
                    )
