"""How a lock name maps to locks on the server.

This mapping is a stored format: workers of different releases exclude each other only while it stays the
same. ``tests/test_names.py`` pins it.
"""

import hashlib
import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, lru_cache

MAX_NAME_LENGTH = 1000
MAX_NAMES = 1000
MEMBER_MARKERS = 32

# MySQL takes 64 characters of utf8mb3, which is also MariaDB's 192 bytes at most.
_PORTABLE = re.compile("[^\U00010000-\U0010ffff]{1,64}")
_LIST_AS_TEXT = re.compile(r"""[\[({]\s*['"].*['"]\s*,?\s*[\])}]|\[\]""", re.DOTALL)

Names = str | int | Collection[str | int]


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:24]


def literal(server_name: str) -> str:
    """Spell a name in SQL so that no charset, quote or ``sql_mode`` changes its bytes."""
    if server_name.isascii() and not re.search(r"['\\]", server_name):
        return f"'{server_name}'"
    return f"_utf8mb4 X'{server_name.encode().hex()}'"


@dataclass(frozen=True, order=True)
class LockName:
    """One name. Sorting gives the order in which several are taken."""

    key: str
    """A hash of the folded name: equal for every spelling that differs only in letter case."""
    server: str
    """What ``GET_LOCK`` gets."""
    text: str

    def __hash__(self) -> int:
        return hash(self.server)

    def __str__(self) -> str:
        return repr(self.text) if self.server == self.text else f"{self.text!r} (on the server: {self.server!r})"

    def companion(self, role: str) -> str:
        """The name of a server lock that goes with this one."""
        return f"mysqllock:{self.key}:{role}"

    @cached_property
    def sql(self) -> str:
        return literal(self.server)

    @cached_property
    def marker_sql(self) -> str:
        """The marker: held on the holder's second session for as long as its work runs."""
        return literal(self.companion("work"))


def run_badge_prefix(run: str) -> str:
    """Every session of a DAG run holds this prefix plus its connection id, so a waiter can tell whose it is."""
    return f"mysqllock:run:{digest(run)}:"


def parse_name(value: object) -> LockName:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError(f"A lock name must be text, not {value!r:.80}.")
    if isinstance(value, Enum) and str(value) != str(value.value):  # A template would render it so too.
        raise ValueError(f"Lock name {value!r} would be read as {str(value)!r}. Pass its .value, or use StrEnum.")
    text = str(value).strip()
    if len(text) > MAX_NAME_LENGTH:
        raise ValueError(f"A lock name may have {MAX_NAME_LENGTH} characters; {text[:40]!r}... has {len(text)}.")
    return _map_name(text)


@lru_cache(maxsize=2 * MAX_NAMES)
def _map_name(text: str) -> LockName:
    if not text:
        raise ValueError("A lock name must not be empty.")
    if re.search("[\0\ud800-\udfff]", text):
        raise ValueError(f"Lock name {text!r} contains a NUL or a character that is not valid Unicode.")
    if _LIST_AS_TEXT.fullmatch(text):
        raise ValueError(
            f"Lock name {text!r} looks like a list rendered as text. Pass a list of names or an XComArg, "
            "or set render_template_as_native_obj on the DAG."
        )
    text = unicodedata.normalize("NFC", text)
    folded = unicodedata.normalize("NFC", unicodedata.normalize("NFD", text).casefold())
    key = digest(folded)
    if _PORTABLE.fullmatch(text):
        return LockName(key, text, text)
    prefix = re.sub(r"[^a-z0-9._:/-]+", "_", folded)[:39]
    return LockName(key, f"{prefix}~{key}", text)


def parse_names(value: object) -> tuple[LockName, ...]:
    """Read a name or a collection of names. The result has no repeats and is in locking order."""
    if isinstance(value, str | bytes | dict) or not isinstance(value, Collection):
        return (parse_name(value),)
    if not 0 < len(value) <= MAX_NAMES:
        raise ValueError(f"A list of lock names must have 1 to {MAX_NAMES} names, not {len(value)}.")
    return tuple(sorted({name.server: name for name in map(parse_name, value)}.values()))


def describe(names: Collection[LockName]) -> str:
    """The names for a message: ``lock 'a'``, ``locks 'a', 'b', 'c' and 7 more``."""
    shown = ", ".join(str(name) for name in sorted(names, key=lambda name: name.text)[:3])
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f"lock{'s' if len(names) > 1 else ''} {shown}{more}"
