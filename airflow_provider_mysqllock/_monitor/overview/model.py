"""What the page and the CLI show. The page's API gives these as JSON; times are Unix times."""

from dataclasses import dataclass, field
from typing import Literal

from pydantic import computed_field

from airflow_provider_mysqllock._values.holder import TaskIdentity


@dataclass(frozen=True)
class Party:
    """A holder, a waiter or a task that skipped. What is not known is ``None``."""

    task: TaskIdentity | None = None
    url: str | None = None
    """The task's log, if it is a task of this Airflow."""
    host: str | None = None
    user: str | None = None
    connection_id: int | None = None
    since: float | None = None
    at_least: bool = False
    """``since`` is when the connection fell idle. It took the lock some time before."""
    deferred: bool = False
    rescheduled: bool = False
    place: int | None = None
    """A waiter's place in the line, from 1."""
    reason: str | None = None
    """Why a waiter waits past its ``lock_timeout``, to follow "since"."""
    paused: bool = False
    """A waiter that has no worker slot, and will get none while its DAG is paused."""
    waits_for: list[str] = field(default_factory=list)
    """Up to three other names that a waiter needs, and that are busy."""
    hidden: bool = False
    """A task of a DAG that the user may not read."""


@dataclass(frozen=True)
class Lock:
    name: str
    server_name: str
    key: str
    """Equal for every spelling of the name."""
    conn_id: str
    team: str | None
    max_holders: int | None
    """The most that any of its holders allows. ``None``: they are readers."""
    holders: list[Party]
    members: list[Party]
    """The tasks of a group that work under the holder's lock."""
    waiters: list[Party]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def holder(self) -> Party | None:
        return self.holders[0] if self.holders else None

    @property
    def parties(self) -> list[Party]:
        return [*self.holders, *self.members, *self.waiters]


@dataclass(frozen=True)
class Skip:
    name: str
    key: str
    conn_id: str
    at: float
    skipped: Party
    holder: Party | None


@dataclass(frozen=True)
class Server:
    conn_id: str
    team: str | None = None
    """The team whose connection it is."""
    error: str | None = None
    lists_all: bool = False
    """Whether it lists every lock, so that those of other programs show even when no task wants them."""
    no_work_until: float | None = None
    """Set while tasks wait out ``failover_delay``, because the server has only just started or become writable."""


@dataclass(frozen=True)
class Unlisted:
    """A connection that a task uses, and that is not contacted because ``[mysqllock] conn_ids`` lacks it."""

    conn_id: str
    dag_id: str


@dataclass(frozen=True)
class Overview:
    now: float
    servers: list[Server]
    locks: list[Lock]
    skips: list[Skip]
    unlisted: list[Unlisted]
    focus: list[str] = field(default_factory=list)
    """The names to which the locks and the skips are narrowed."""


@dataclass(frozen=True)
class Event:
    """What one try of a task did about a lock. It waited from ``asked`` to ``since``."""

    kind: Literal["held", "lost", "skipped", "failed", "waiting"]
    asked: float
    since: float
    until: float | None
    """When a hold ended. ``None``: the hold, or the wait, goes on."""
    task: TaskIdentity | None = None
    task_state: str | None = None
    url: str | None = None


@dataclass(frozen=True)
class Lane:
    """The events of one task of a DAG, over all its runs. The tasks that the user may not read share a nameless one."""

    dag_id: str | None
    task_id: str | None
    skipped_in_a_row: int
    last_ran: float | None
    """When its latest hold ended, or the span's end if one goes on."""
    events: list[Event]


@dataclass(frozen=True)
class Timeline:
    name: str
    key: str
    conn_id: str
    lanes: list[Lane]


@dataclass(frozen=True)
class History:
    now: float
    since: float
    until: float
    complete_since: float
    """Later than ``since`` if the span has more tasks than are read."""
    total: int
    """How many locks have a timeline. Only the first few are given."""
    timelines: list[Timeline]
