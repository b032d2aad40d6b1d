"""Find and end the processes that were started under a lock. Linux only: elsewhere none are found.

While a lock is held, the process carries a tag in its soft RLIMIT_LOCKS, which Linux has not enforced since
2.4.25. Every child inherits it. Unlike parentage or an environment variable, it survives the parent's death,
``setsid``, ``env -i`` and a fork without exec, and ``/proc`` shows it to everyone.

A tag is a random family in the high bits and a count in the low ones. A lock owns the processes of its family
with its own count or a later one, so an outer lock owns what was started under an inner one.

The sentinel imports this, so it imports little.
"""

import os
import resource
import signal
import sys
import time

_RLIMIT_LOCKS = 10
_COUNT_BITS = 24


class Tagger:
    """Tags this process while any lock is held in it."""

    def __init__(self) -> None:
        self._users: set[object] = set()
        self._last = 0
        self._original = (0, 0)

    def begin(self, user: object) -> int:
        if sys.platform != "linux":
            return 0
        if not self._users:
            self._original = resource.getrlimit(_RLIMIT_LOCKS)
            self._last = (1 << 37 | int.from_bytes(os.urandom(5)) >> 3) << _COUNT_BITS
        self._last += 1
        self._users.add(user)
        resource.setrlimit(_RLIMIT_LOCKS, (self._last, self._original[1]))
        return self._last

    def end(self, user: object) -> None:
        if self._users == {user}:
            self.untag(0)
        self._users.discard(user)

    def untag(self, pid: int) -> None:
        if self._users and sys.platform == "linux":
            resource.prlimit(pid, _RLIMIT_LOCKS, self._original)


def _read(pid: int, name: str) -> bytes:
    with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.read()


def find(tag: int, owner: int) -> set[int]:
    """The live processes that carry the tag, and their descendants (``sudo`` resets limits), but not the owner."""
    found: set[int] = set()
    children: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc") if tag else ())):
        try:
            state, parent = _read(pid, "stat").rpartition(b")")[2].split()[:2]
            if state in b"ZX" or pid == owner:
                continue
            limit = _read(pid, "limits").partition(b"Max file locks")[2].split()[0]
            if limit.isdigit() and int(limit) >= tag and int(limit) >> _COUNT_BITS == tag >> _COUNT_BITS:
                # multiprocessing's janitor does no work, ignores SIGTERM, and has to outlive the others.
                if b".resource_tracker import main" not in _read(pid, "cmdline"):
                    found.add(pid)
            else:
                children.setdefault(int(parent), []).append(pid)
        except (OSError, IndexError, ValueError):  # It ended while we looked.
            continue
    queue = list(found)
    while queue:
        descendants = children.pop(queue.pop(), [])
        found.update(descendants)
        queue += descendants
    return found


def send(pids: set[int], signum: int) -> None:
    for pid in pids:
        try:  # noqa: SIM105
            os.kill(pid, signum)
        except OSError:  # Gone already, or another user's.
            pass


def wait(tag: int, owner: int, until: float, *, kill: bool = False) -> bool:
    """Wait until the tagged processes are gone, killing them if asked. False if time ran out."""
    pause, clear = 0.002, 0
    # One look can miss a child that is forked, by a parent that then exits, while we read the list.
    while clear < 2:
        pids = find(tag, owner)
        clear = 0 if pids else clear + 1
        if pids:
            if kill:
                send(pids, signal.SIGKILL)
            if time.monotonic() >= until:
                return False
            time.sleep(pause)
            pause = min(2 * pause, 0.05)
    return True
