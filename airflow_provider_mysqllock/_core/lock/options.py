"""The options that every way of locking takes, read as people type them."""

import re
from dataclasses import dataclass
from typing import Any, Literal, Self, cast, get_args

from airflow_provider_mysqllock._values.parsing import parse_flag, parse_seconds, parse_timeout

DEFAULT_CONN_ID = "mysql_default"
DEFAULT_LEASE = 300
DEFAULT_FAILOVER_DELAY = 30
MAX_LEASE = 86_400
MAX_HOLDERS = 128

OnBusy = Literal["skip", "fail", "wait"]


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


def parse_max_holders(value: object) -> int | None:
    """``None`` is a reader, which shares the lock with as many others as there can be."""
    if value is None:
        return None
    if not (whole := re.fullmatch(r"(-?[0-9]{1,30})(\.0*)?", str(value).strip())):
        raise ValueError(f"max_holders must be a whole number, or None for a reader, not {value!r:.80}.")
    if not 1 <= int(whole[1]) <= MAX_HOLDERS:
        raise ValueError(f"max_holders must be between 1 and {MAX_HOLDERS}, or None for a reader, not {value!r}.")
    return int(whole[1])


def _parse_on_busy(value: object) -> OnBusy | None:
    if value is None:
        return None
    if (action := str(value).strip().lower()) not in get_args(OnBusy):
        raise ValueError(f"on_busy must be 'skip', 'fail' or 'wait', not {value!r:.80}.")
    return cast(OnBusy, action)


def parse_conn_id(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"mysql_conn_id must be the id of an Airflow connection, not {value!r:.80}.")
    return value.strip()


@dataclass(frozen=True)
class LockOptions:
    """How a task waits for its lock and keeps it. The name and the connection are templates, kept apart."""

    timeout: float
    on_busy: OnBusy | None
    """``None``: skip if another run can stand in for this one, and otherwise wait."""
    lease: float | None
    """``None``: the configured lease."""
    deferrable: bool | None = None
    """``None``: as ``[operators] default_deferrable`` says."""
    max_holders: int | None = 1

    @classmethod
    def parse(
        cls,
        *,
        lock_timeout: Any = 0,
        on_busy: Any = None,
        lease: Any = None,
        deferrable: Any = None,
        max_holders: Any = 1,
    ) -> Self:
        return cls(
            timeout=parse_timeout("lock_timeout", lock_timeout),
            on_busy=_parse_on_busy(on_busy),
            max_holders=parse_max_holders(max_holders),
            lease=None if lease is None else parse_lease(lease),
            deferrable=None if deferrable is None else parse_flag("deferrable", deferrable),
        )
