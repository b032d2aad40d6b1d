"""The sentinel's own process: it ends the work when the holder cannot, and only then frees the lock.

It inherits copies of both connections' sockets, so the server sees them close when it exits and no sooner. It needs
no password, and not the holder's GIL. Orders come on a pipe, a line each, as ``Sentinel.order`` writes them.
"""

import _socket
import math
import os
import select
import signal
import sys
import time

from airflow_provider_mysqllock._core.process import children, tags

# Only the peer's close sets this. An answer to the user's own query does not.
PEER_CLOSED = select.POLLRDHUP if sys.platform == "linux" else select.POLLHUP
# This signal is ignored by default, so one that arrives after the holder's handler is gone does no harm.
SIGNAL = signal.SIGURG

_BUSY = b"and the process was too busy or too frozen to stop its work."
_CLOSED = b"It held a MySQL lock and lost its connection to the server, " + _BUSY
_SILENT = b"It held a MySQL lock whose server stopped answering, " + _BUSY


class Watch:
    """Times are in seconds.

    :param main: one socket. Once it is closed, the work has ``main_grace`` to stop.
    :param marker: the other, with ``marker_grace``. Once both are closed, the work has ``unguarded_grace``.
    :param heartbeat_thread: the thread that gets our signals, so that they cut no system call of the work short.
    :param overdue: how long after one order the next is late.
    :param probe_timeout: how long the server's machine may fail to acknowledge the kernel's probes.
    """

    def __init__(
        self,
        *,
        orders: float,
        holder: float,
        heartbeat_thread: float,
        main: float,
        marker: float,
        lease: float,
        main_grace: float,
        marker_grace: float,
        unguarded_grace: float,
        overdue: float,
        probe_timeout: float,
    ) -> None:
        self._orders, self._holder = int(orders), int(holder)
        self._heartbeat_thread = int(heartbeat_thread if sys.platform == "linux" else holder)
        self._graces = {int(main): main_grace, int(marker): marker_grace}
        self._marker = _socket.socket(fileno=int(marker))
        self._lease, self._unguarded_grace = lease, unguarded_grace
        self._overdue, self._probe_timeout = overdue, probe_timeout
        self._closed_at: dict[int, float] = {}
        self._unread = b""
        self._deadline, self._tag, self._reason = 0.0, 0, b""
        self._unanswered, self._answer_by = -1, math.inf
        self._late_at = math.inf
        self._probing = False
        self._children_killed = False

    def run(self) -> None:
        if (reason := self._watch()) is None:
            return
        # Past one lease the server has freed the lock anyway.
        until = time.monotonic() + self._lease
        if reason:
            children.send({self._holder}, signal.SIGKILL)
            self._children().wait(until, kill=True)
            os.write(2, b"Killed process %d. %s\n" % (self._holder, reason))
            death = select.poll()
            death.register(self._orders, 0)
            death.poll(self._lease * 1000)
        self._children().wait(until, kill=True)

    def _children(self) -> children.Children:
        return children.Children(tags.with_borrowed(self._tag), self._holder)

    def _watch(self) -> bytes | None:
        """Return why the holder must be killed, b"" if it died at work, or None if it left with no work running."""
        while True:
            kill_at, reason = self._verdict()
            children_due = self._deadline and self._is_unguarded() and not self._children_killed
            # We act only after a wait in which nothing happened, so never on an order that has been replaced.
            if ready := self._wait(0 if children_due else min(kill_at, self._late_at)):
                if self._orders in ready and not self._read_orders():
                    return b"" if self._deadline else None
            elif children_due:
                found = self._children().find()
                if not self._wait(0):  # If the work has ended meanwhile, these may be a later lock's.
                    children.send(found, signal.SIGKILL)
                    self._children_killed = True
            elif time.monotonic() >= kill_at:
                return reason
            else:
                self._hurry_the_holder()

    def _verdict(self) -> tuple[float, bytes]:
        if not self._deadline:
            return math.inf, b""
        ends = [at + self._graces[socket] for socket, at in self._closed_at.items()]
        if self._is_unguarded():
            ends.append(max(self._closed_at.values()) + self._unguarded_grace)
        ordered = self._deadline, self._reason
        own = min((self._answer_by, _SILENT), (min(ends, default=math.inf), _CLOSED))
        # A holder that is stopping its work has ordered nearly the same time, with a more exact reason.
        return ordered if self._deadline < own[0] + self._overdue / 2 else own

    def _is_unguarded(self) -> bool:
        return len(self._closed_at) == len(self._graces)

    def _wait(self, until: float) -> list[int]:
        masks = {socket: PEER_CLOSED for socket in self._graces if socket not in self._closed_at}
        if self._unanswered in masks:
            masks[self._unanswered] |= select.POLLIN
        poll = select.poll()
        for descriptor, mask in {**masks, self._orders: select.POLLIN}.items():
            poll.register(descriptor, mask)
        events = poll.poll(None if until == math.inf else max(0, until - time.monotonic()) * 1000)
        now = time.monotonic()
        for descriptor, event in events:
            if descriptor == self._unanswered:
                self._unanswered, self._answer_by, self._late_at = -1, math.inf, now
            if descriptor in masks and event != select.POLLIN:
                self._closed_at[descriptor] = now
                if self._deadline:
                    self._late_at = now
        return [descriptor for descriptor, _ in events]

    def _read_orders(self) -> bool:
        """False once the holder has closed the pipe."""
        data = os.read(self._orders, 65536)
        *lines, self._unread = (self._unread + data).split(b"\n")
        if lines:
            deadline, tag, socket, answer_by, self._reason = lines[-1].split(b" ", 4)
            self._deadline, self._tag = float(deadline), int(tag)
            self._unanswered, self._answer_by = int(socket), float(answer_by) or math.inf
            # While the holder waits for the server, it is not the holder that is late.
            waits = self._unanswered >= 0
            self._late_at = time.monotonic() + self._overdue if self._deadline and not waits else math.inf
            self._probe(on=False)
        return bool(data)

    def _hurry_the_holder(self) -> None:
        """The heartbeat is late, most likely because the work keeps the GIL.

        The signal's handler runs between two calls of the work, and waits for the heartbeat.
        """
        self._late_at = time.monotonic() + self._overdue
        children.send({self._heartbeat_thread}, SIGNAL)
        self._probe(on=True)

    def _probe(self, *, on: bool) -> None:
        """While the holder asks the server nothing, have the kernel do so. It closes the socket if no answer comes."""
        if on != self._probing and sys.platform == "linux":
            self._probing = on
            timeout = int(self._probe_timeout * 1000)
            try:  # Off means Linux's defaults.
                self._marker.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_USER_TIMEOUT, timeout if on else 0)
                self._marker.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_KEEPINTVL, 1 if on else 75)
                self._marker.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_KEEPIDLE, 1 if on else 7200)
                self._marker.setsockopt(_socket.SOL_SOCKET, _socket.SO_KEEPALIVE, 1)
            except OSError:  # A Unix socket has no such options.
                pass


def main() -> None:
    Watch(**{key: float(value) for key, _, value in (argument.partition("=") for argument in sys.argv[2:])}).run()
    os._exit(0)  # The interpreter's shutdown would delay the sockets' close, and take CPU from the next holder.
