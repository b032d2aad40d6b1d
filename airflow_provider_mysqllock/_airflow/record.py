"""What a locked task leaves in Airflow's database about itself.

A record says which names to ask the server about and whose a session is. It never says who holds a lock: it may
be late, and it outlives a task that is killed.
"""

from dataclasses import dataclass
from typing import Literal

from airflow_provider_mysqllock._values.holder import Holder

XCOM_KEY = "_mysqllock"
"""Its value is a list of records: a locked task in a locked group has two. A skip stands alone."""

State = Literal["waiting", "deferred", "rescheduled", "holding", "member", "skipped"]


@dataclass(frozen=True)
class Record:
    state: State
    since: float
    """When that state began, in Unix time."""
    try_number: int
    conn_id: str
    names: tuple[str, ...]
    sessions: tuple[int, ...] = ()
    """The connection ids of the main session and the marker's."""
    tag: str | None = None
    """A lock that the main session holds for as long as it lasts. Connection ids repeat across servers; this cannot."""
    holder: Holder | None = None
    """Who caused a skip."""
    reason: str = ""
    """The skip's reason, as the log has it, or why a waiter has no limit."""
    max_holders: int | None = 1
