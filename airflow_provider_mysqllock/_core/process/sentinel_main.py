"""The sentinel's own process: it ends the work when the holder dies or freezes, and only then frees the lock.

It inherits copies of both sessions' sockets, so the server sees them close when it exits and no sooner. It
needs no password, and not the holder's GIL. Orders come on a pipe, a line each: ``deadline tag reason``. A
deadline of 0 means that no work is running.
"""

import os
import select
import signal
import sys
import time

from airflow_provider_mysqllock._core.process import children


def watch(orders: int, holder: int) -> tuple[int, bytes] | None:
    """Return the work's tag and why it must be killed, or None if the holder left with no work running."""
    poll = select.poll()
    poll.register(orders, select.POLLIN)
    deadline, tag, reason, unread = 0.0, 0, b"", b""
    while poll.poll(max(0, deadline - time.monotonic()) * 1000 if deadline else None):
        if not (data := os.read(orders, 65536)):
            return (tag, b"") if deadline else None
        *lines, unread = (unread + data).split(b"\n")
        if lines:
            fields = lines[-1].split(b" ", 2)
            deadline, tag, reason = float(fields[0]), int(fields[1]), fields[2]
    children.send({holder}, signal.SIGKILL)
    return tag, reason


def main() -> None:
    orders, holder, lease = int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4])
    if verdict := watch(orders, holder):
        tag, reason = verdict
        # Past one lease the server has freed the lock anyway.
        until = time.monotonic() + lease
        children.wait(tag, holder, until, kill=True)
        if reason:
            os.write(2, b"Killed process %d. %s\n" % (holder, reason))
            death = select.poll()
            death.register(orders, 0)
            death.poll(lease * 1000)
            children.wait(tag, holder, until, kill=True)
    os._exit(0)  # The interpreter's shutdown would delay the sockets' close, and take CPU from the next holder.
