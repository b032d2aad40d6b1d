"""What the page and the CLI show. The page's API gives these as JSON; times are Unix times."""

from dataclasses import dataclass, field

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
    """``since`` is when the session fell idle. It took the lock some time before."""
    deferred: bool = False
    hidden: bool = False
    """A task of a DAG that the user may not read."""


@dataclass(frozen=True)
class Lock:
    name: str
    server_name: str
    key: str
    """Equal for every spelling of the name."""
    conn_id: str
    holder: Party | None
    members: list[Party]
    """The tasks of a group that work under the holder's lock."""
    waiters: list[Party]

    @property
    def parties(self) -> list[Party]:
        return [*filter(None, [self.holder]), *self.members, *self.waiters]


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
    error: str | None = None
    lists_all: bool = False
    """Whether it lists every lock, so that those of other programs show even when no task wants them."""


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
    """The names to which a task's link has narrowed the locks and the skips."""
