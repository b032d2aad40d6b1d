"""Put a tag on this process while it holds a lock, so that the processes that it starts can be found.

The tag is a number in a soft resource limit that has no effect at that size. Every child inherits it. Unlike parentage
or an environment variable, it survives the parent's death, ``setsid``, ``env -i`` and a fork without exec.

From its high bits to its low ones, a tag has a random family, the number of the limit, and a count. A lock owns the
processes of its family that have its own count or a later one, so an outer lock owns what was started under an inner
one. Processes from before the lock that may do its work get the count just below the lock's own.

The sentinel imports this, so it imports little.
"""

import os
import resource
import sys

# RLIMIT_LOCKS and RLIMIT_RSS are not enforced, and RLIMIT_RTTIME counts microseconds. gVisor allows only the second.
_LIMITS = {10: b"Max file locks", 5: b"Max resident set", 15: b"Max realtime timeout"}
_LIMIT_BITS = 4
_COUNT_BITS = 28
_RANDOM_BITS = 29


def _limit_of(tag: int) -> int:
    return (tag >> _COUNT_BITS) % (1 << _LIMIT_BITS)


def _is_kin(value: int, tag: int) -> bool:
    return value >> _COUNT_BITS == tag >> _COUNT_BITS


def with_borrowed(tag: int) -> int:
    """The tag that also covers the processes which its lock has borrowed."""
    return tag and tag - 1


def is_on(pid: int, tag: int) -> bool:
    """Whether a process carries this tag or a later one. Raises ``OSError`` if it is gone or cannot be read."""
    try:
        value = resource.prlimit(pid, _limit_of(tag))[0]
    except PermissionError:  # Another user's limits show only in /proc.
        with open(f"/proc/{pid}/limits", "rb", buffering=0) as file:
            text = b"".join(file.read().partition(_LIMITS[_limit_of(tag)])[2].split()[:1])
        value = int(text) if text.isdigit() else 0
    return value >= tag and _is_kin(value, tag)


class Tagger:
    """Tags this process while any lock is held in it. Its callers must take turns."""

    def __init__(self) -> None:
        self.last = 0
        """The latest tag that was given out."""
        self._users: set[object] = set()
        self._original = (0, 0)

    def begin(self, user: object) -> int:
        """Give this process a new tag. Raises ``OSError`` if no limit can hold one."""
        if not self._users:
            if not self.last or self.last & 1 << _COUNT_BITS - 1:  # Half of the family's counts are used up.
                self.last = _new_family()
            self._original = resource.getrlimit(_limit_of(self.last))
        self.last += 2
        self._users.add(user)
        self._set(0, self.last)
        return self.last

    def end(self, user: object) -> None:
        if self._users == {user}:
            self.untag(0)
        self._users.discard(user)

    def retag(self, pid: int, tag: int) -> None:
        """Tag an older child, unless it holds a lock itself and so has a tag of another family."""
        try:
            value = resource.prlimit(pid, _limit_of(tag))[0]
            if value == self._original[0] or _is_kin(value, tag):
                self._set(pid, tag)
        except OSError:  # It has ended, or has become another user's.
            pass

    def untag(self, pid: int) -> None:
        if self._users:
            self._set(pid, self._original[0])

    def _set(self, pid: int, value: int) -> None:
        resource.prlimit(pid, _limit_of(self.last), (value, self._original[1]))


def _new_family() -> int:
    family = 1 << _RANDOM_BITS | int.from_bytes(os.urandom(4)) % (1 << _RANDOM_BITS)
    for limit in _LIMITS:
        try:
            limits = resource.getrlimit(limit)
            if limits[1] == resource.RLIM_INFINITY:
                resource.prlimit(0, limit, limits)
                return (family << _LIMIT_BITS | limit) << _COUNT_BITS
        except OSError, ValueError:  # A sandbox does not allow this one.
            continue
    raise OSError("one of `ulimit -x`, `-m` and `-R` must have no hard limit, and be settable")


def supported() -> bool:
    return sys.platform == "linux"
