"""Wait for a lock in the triggerer. This is not for DAGs, which say ``deferrable=True``.

The trigger's path, arguments and event are a stored format: a task may stay deferred through an upgrade.
"""

import asyncio
import math
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from airflow.triggers.base import BaseTrigger, TriggerEvent
from asgiref.sync import sync_to_async

from airflow_provider_mysqllock._core.lock.names import describe, parse_names
from airflow_provider_mysqllock.errors import LockError

if TYPE_CHECKING:
    from airflow_provider_mysqllock._core.mysql.endpoint import Endpoint


class MySqlLockTrigger(BaseTrigger):
    """Fires when its task should ask for the lock again. It takes no lock for the task: ``deferrable=True`` does.

    The event is ``{"error": message}``, or ``{"timed_out": bool, "since": ..., "deadline": ...}``. It is all
    that the task is resumed with, since ``dag.test()`` on Airflow 3.2 drops a deferral's own arguments.

    :param lock_names: the names, all of which have to be free.
    :param mysql_conn_id: an ordinary MySQL connection.
    :param run_key: identifies the task's DAG run. A holder from that run lifts the deadline.
    :param since: when the task began to wait, in seconds since the epoch. The longest waiter is woken first.
    :param deadline: when it stops waiting, likewise. ``None``: never.
    :param timeout: not used. Waiters that release 0.1 stored have it.
    :param max_holders: as the task has it.
    :param holds_up_others: the holder of another lock may be waiting for the task, so it may go ahead of a stuck line.
    """

    def __init__(
        self,
        lock_names: list[str],
        mysql_conn_id: str,
        run_key: str = "",
        since: float = 0,
        deadline: float | None = None,
        timeout: float | None = None,
        max_holders: int | None = 1,
        holds_up_others: bool = False,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.lock_names = lock_names
        self.mysql_conn_id = mysql_conn_id
        self.run_key = run_key
        self.since = since
        self.deadline = deadline
        self.timeout = timeout
        self.max_holders = max_holders
        self.holds_up_others = holds_up_others

    def serialize(self) -> tuple[str, dict[str, Any]]:
        keys = ("lock_names", "mysql_conn_id", "run_key", "since", "deadline", "timeout")
        # The later arguments are stored only where they matter, so that a triggerer of release 0.1 can run the rest.
        later = ("max_holders",) * (self.max_holders != 1) + ("holds_up_others",) * self.holds_up_others
        return f"{__name__}.MySqlLockTrigger", {key: getattr(self, key) for key in (*keys, *later)}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        endpoint = await sync_to_async(self._endpoint)()
        from airflow_provider_mysqllock._core.lock import claims, waitlist

        deadline = math.inf if self.deadline is None else self.deadline
        names = parse_names(self.lock_names)
        waiter = waitlist.Waiter(
            claims.claims_for(names, self.max_holders), self.run_key, self.since, deadline, self.holds_up_others
        )
        waitlist.join(endpoint, waiter)
        self.log.info("Watching %s.", describe(names))
        try:
            in_turn = await asyncio.wrap_future(waiter.woken)
        except LockError as error:
            event: dict[str, Any] = {"error": str(error)}
        else:
            kept = None if math.isinf(waiter.deadline) else waiter.deadline
            event = {"timed_out": not in_turn, "since": self.since, "deadline": kept}
        yield TriggerEvent(event)

    def _endpoint(self) -> Endpoint:
        # Imported here, in a thread: it takes long enough to stall the event loop.
        from airflow_provider_mysqllock.hooks import MySqlLockHook, internals

        return internals(MySqlLockHook(self.mysql_conn_id, force_stop=False)).endpoint()
