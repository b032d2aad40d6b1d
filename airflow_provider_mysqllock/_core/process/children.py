"""Find and end the processes that carry a lock's tag. With a tag of 0, none are found.

The sentinel imports this, so it imports little.
"""

import os
import select
import signal
import time

from airflow_provider_mysqllock._core.process import tags

TYPE_CHECKING = False  # Importing it from typing would slow the sentinel's start.
if TYPE_CHECKING:
    from collections.abc import Callable

_MOST_PIDS = 1 << 22
_NEARBY_PIDS = 1 << 15
_THIS_THREAD_ONLY = 0x20000000  # Linux's __WNOTHREAD.
_PIDFD_OPEN = 434  # The number of Linux's system call.


def _read(path: str) -> bytes:
    with open(f"/proc/{path}", "rb", buffering=0) as file:
        return file.read()


def are_hidden() -> bool:
    """Whether /proc leaves out other users' processes, and those that are not dumpable, such as a task's forks."""
    mounts = [line for line in _read("self/mounts").splitlines() if b" /proc proc " in line]
    return bool(mounts) and b"hidepid=" in mounts[-1]


def check_platform() -> None:
    """Raise ``OSError`` if this process's children could not be found."""
    if not os.path.exists("/proc/self") or os.readlink("/proc/self") != str(os.getpid()):
        raise OSError("/proc is not mounted for this process's namespace")
    if are_hidden():
        try:
            _is_live_process(os.getpid())
        except OSError:
            raise OSError("/proc is mounted with hidepid, and this kernel refuses pidfd_open") from None


def _find_hidden(tag: int, owner: int, *, everywhere: bool) -> set[int]:
    """Try process ids one by one. Trying them all can take seconds, so most looks try those just after the owner's."""
    try:
        pid_max, newest = int(_read("sys/kernel/pid_max")), int(_read("loadavg").split()[-1])
    except OSError:
        pid_max, newest = _MOST_PIDS, owner + _NEARBY_PIDS
    found = set()
    for step in range(1, pid_max if everywhere else 1 + min((newest - owner) % pid_max, _NEARBY_PIDS)):
        pid = (owner + step) % pid_max
        try:
            if pid and tags.is_on(pid, tag) and _is_live_process(pid):
                found.add(pid)
        except OSError:
            continue
    return found


def _is_live_process(pid: int) -> bool:
    """False for a zombie. Raises ``OSError`` for the id of a thread."""
    import ctypes  # The portable builds of Python, which uv installs, have no os.pidfd_open.

    if (descriptor := ctypes.CDLL(None).syscall(_PIDFD_OPEN, pid, 0)) < 0:
        raise OSError(f"pidfd_open failed for {pid}")
    try:
        poll = select.poll()
        poll.register(descriptor, select.POLLIN)
        return not poll.poll(0)
    finally:
        os.close(descriptor)


def _is_resource_tracker(pid: int) -> bool:
    """The resource tracker of multiprocessing does no work, ignores SIGTERM, and has to outlive the others."""
    return b".resource_tracker import main" in _read(f"{pid}/cmdline")


def _is_another_threads_child(pid: int) -> bool:
    try:
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT | _THIS_THREAD_ONLY)
    except ChildProcessError:
        return True
    return False


def started_by(thread_id: int | None) -> set[int]:
    """The children of one of this process's threads, if the kernel tells."""
    try:
        return set(map(int, _read(f"self/task/{thread_id}/children").split()))
    except OSError:
        return set()


def _with_descendants(pids: set[int], children: dict[int, list[int]]) -> set[int]:
    found, queue = set(pids), list(pids)
    while queue:
        descendants = set(children.get(queue.pop(), ())) - found
        found |= descendants
        queue += descendants
    return found


class Children:
    """The live processes that carry a tag, and their descendants (``sudo`` resets limits), but not their owner.

    :param spared: processes to leave out, although they carry the tag.
    :param this_thread: leave out those that other threads of the owner have started. Only the owner can tell.
    :param not_work: gives children of the owner to leave out, with their descendants.
    """

    def __init__(
        self,
        tag: int,
        owner: int,
        *,
        spared: tuple[int, ...] = (),
        this_thread: bool = False,
        not_work: Callable[[], set[int]] = set,
    ) -> None:
        self._tag, self._owner, self._spared, self._this_thread = tag, owner, spared, this_thread
        self._not_work = not_work

    def find(self, *, everywhere: bool = False) -> set[int]:
        if not self._tag:
            return set()
        tagged: set[int] = set()
        listed = {self._owner}
        children: dict[int, list[int]] = {}
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            try:
                state, parent = _read(f"{pid}/stat").rpartition(b")")[2].split()[:2]
                listed.add(pid)
                if state in b"ZX" or pid == self._owner:
                    continue
                if tags.is_on(pid, self._tag):
                    if pid in self._spared or _is_resource_tracker(pid):
                        continue
                    tagged.add(pid)
                children.setdefault(int(parent), []).append(pid)
            except OSError, ValueError:  # It ended while we looked.
                continue
        if are_hidden():
            tagged |= _find_hidden(self._tag, self._owner, everywhere=everywhere) - listed
        direct = set(children.get(self._owner, ()))
        others = set(filter(_is_another_threads_child, direct)) if self._this_thread else direct & self._not_work()
        return _with_descendants(tagged, children) - _with_descendants(others, children)

    def wait(self, until: float, *, kill: bool = False) -> bool:
        """Wait until they are gone, killing them if asked. False if time ran out."""
        pause, clear = 0.002, 0
        # One look can miss a child that is forked, by a parent that then exits, while we read the list.
        while clear < 2:
            pids = self.find(everywhere=kill and clear == 1)
            clear = 0 if pids else clear + 1
            if pids:
                if kill:
                    send(pids, signal.SIGKILL)
                if time.monotonic() >= until:
                    return False
                time.sleep(pause)
                pause = min(2 * pause, 0.05)
        return True


def send(pids: set[int], signum: int) -> None:
    for pid in pids:
        try:  # noqa: SIM105
            os.kill(pid, signum)
        except OSError:  # It is gone already, or is another user's.
            pass
