"""The options that every way of locking takes, read as people type them."""

from dataclasses import dataclass
from typing import Any, Self

from airflow_provider_mysqllock._values.parsing import parse_flag, parse_seconds, parse_timeout

DEFAULT_CONN_ID = "mysql_default"
DEFAULT_LEASE = 300
DEFAULT_FAILOVER_DELAY = 30
MAX_LEASE = 86_400


def parse_lease(value: object, option: str = "lease") -> float:
    seconds = parse_seconds(option, value)
    if not 1 <= seconds <= MAX_LEASE:
        raise ValueError(f"{option} must be between 1 and {MAX_LEASE} seconds, not {value!r}.")
    return seconds


def parse_failover_delay(value: object) -> float:
    seconds = parse_seconds("[mysqllock] failover_delay", value)
    if seconds and not 1 <= seconds <= MAX_LEASE:
        raise ValueError(f"[mysqllock] failover_delay must be 0, or between 1 and {MAX_LEASE} seconds, not {value!r}.")
    return seconds


def parse_conn_id(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"mysql_conn_id must be the id of an Airflow connection, not {value!r:.80}.")
    return value.strip()


@dataclass(frozen=True)
class LockOptions:
    """How a task waits for its lock and keeps it. The name and the connection are templates, kept apart."""

    timeout: float
    skip_when_busy: bool
    lease: float | None
    """``None``: the configured lease."""
    deferrable: bool | None = None
    """``None``: as ``[operators] default_deferrable`` says."""

    @classmethod
    def parse(cls, *, lock_timeout: Any = 0, on_busy: Any = "skip", lease: Any = None, deferrable: Any = None) -> Self:
        action = str(on_busy).strip().lower()
        if action not in ("skip", "fail"):
            raise ValueError(f"on_busy must be 'skip' or 'fail', not {on_busy!r:.80}.")
        return cls(
            timeout=parse_timeout("lock_timeout", lock_timeout),
            skip_when_busy=action == "skip",
            lease=None if lease is None else parse_lease(lease),
            deferrable=None if deferrable is None else parse_flag("deferrable", deferrable),
        )
