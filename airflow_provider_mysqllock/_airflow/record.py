"""What a locked task leaves in Airflow's database about itself. This is a stored format.

A record says which names to ask the server about, which task is behind a connection, and how the task's wait and its
hold ended. It never says who holds a lock now: it may be late, and it outlives a task that is killed.
"""

from dataclasses import dataclass
from typing import Literal

from airflow_provider_mysqllock._values.holder import Holder

XCOM_KEY = "_mysqllock"
"""Its value is a list of records: a locked task in a locked group has two. A skip comes first."""

State = Literal["waiting", "deferred", "rescheduled", "holding", "member", "skipped", "failed"]
"""``"failed"`` means that the task failed without getting the lock."""

AWAY = ("deferred", "rescheduled")
"""The states of a waiter that has no worker slot, and so no session."""
WAITING = ("waiting", *AWAY)


@dataclass(frozen=True)
class Record:
    """Times are Unix times."""

    state: State
    since: float
    """When that state began."""
    try_number: int
    conn_id: str
    names: tuple[str, ...]
    sessions: tuple[int, ...] = ()
    """The ids of the session's two connections, the main one first."""
    tag: str | None = None
    """A lock that the main connection holds while it is open. Connection ids repeat across servers; this cannot."""
    holder: Holder | None = None
    """Who had the lock when the task gave up."""
    reason: str = ""
    """Why the task gave up, as its log has it, or why it waits without a limit."""
    max_holders: int | None = 1
    asked: float | None = None
    """When the task began to wait."""
    until: float | None = None
    """When its hold ended."""
    lost: bool = False
