"""Durations and flags, read as people type them."""

import math
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal

Seconds = float | timedelta | str


def parse_seconds(option: str, value: object) -> float:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, int | float | Decimal | str) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            if not math.isnan(seconds := float(value)):
                return seconds
    raise ValueError(f"{option} must be a number of seconds or a timedelta, not {value!r:.80}.")


def parse_timeout(option: str, value: object) -> float:
    """Seconds to wait: infinite for ``None`` or a negative value."""
    seconds = -1 if value is None else parse_seconds(option, value)
    return math.inf if seconds < 0 else seconds


def parse_flag(option: str, value: object) -> bool:
    text = str(value).strip().lower()
    if text not in ("true", "1", "yes", "on", "false", "0", "no", "off"):
        raise ValueError(f"{option} must be true or false, not {value!r:.80}.")
    return text in ("true", "1", "yes", "on")
