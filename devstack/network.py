"""A loopback TCP proxy that can be slow, fall silent or drop its connections.

It always runs in a process of its own, so a test that forks cannot keep its sockets open, and one that
holds the GIL cannot stall it.
"""

import asyncio
import enum
import selectors
import socket
import struct
import subprocess
import sys
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

from devstack import HOST, ROOT

if TYPE_CHECKING:
    from devstack.cluster import Cluster
    from devstack.servers import Server


class FaultyNetwork:
    """Inside a `with` block, `port` leads to `server`. Each fault is in force when its method returns.

    :param delay: seconds added to each round trip.
    :param idle_timeout: reset a connection that has carried nothing for this many seconds.
    """

    host = HOST

    def __init__(self, server: Server | Cluster, *, delay: float = 0, idle_timeout: float | None = None) -> None:
        self._arguments = [str(server.port), str(delay), str(idle_timeout or 0)]

    def __enter__(self) -> Self:
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, *self._arguments],
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.port = int(self._ask("port"))
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._process:
            self._process.kill()

    def partition(self) -> None:
        """Fall silent both ways: no data and no close gets through, and new connections hang."""
        self._ask("partition")

    def heal(self) -> None:
        """End a partition, and deliver the data and closes that it held."""
        self._ask("heal")

    def cut(self) -> None:
        """Reset every open connection, on both sides. New ones work."""
        self._ask("cut")

    def _ask(self, command: str) -> str:
        assert self._process.stdin
        assert self._process.stdout
        print(command, file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise RuntimeError("The proxy has exited")
        return answer


class _Close(enum.Enum):
    FIN = enum.auto()
    RESET = enum.auto()


class _End(asyncio.Protocol):
    """One of a link's two sockets. What it receives queues in `outbox` on the way to `peer`."""

    peer: _End

    def __init__(self, link: _Link) -> None:
        self.link = link
        self.transport: Any = None
        self.outbox: deque[tuple[float, bytes | _Close]] = deque()
        self.finished = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport
        self.link.advance()

    def data_received(self, data: bytes) -> None:
        self.link.send(self, data)

    def eof_received(self) -> bool:
        self.link.send(self, _Close.FIN)
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        if exc:
            self.link.send(self, _Close.RESET)

    def pause_writing(self) -> None:
        self.peer.transport.pause_reading()

    def resume_writing(self) -> None:
        self.peer.transport.resume_reading()


class _Link:
    """A client's connection, and the one to the server that continues it."""

    def __init__(self, proxy: _Proxy) -> None:
        self.proxy = proxy
        self.loop = asyncio.get_running_loop()
        self.client, self.server = _End(self), _End(self)
        self.client.peer, self.server.peer = self.server, self.client
        self.dialing: asyncio.Task[None] | None = None
        self.last_used = self.loop.time()
        proxy.links.add(self)
        if proxy.idle_timeout:
            self._drop_if_idle()

    def send(self, source: _End, item: bytes | _Close) -> None:
        self.last_used = self.loop.time()
        due = self.last_used + self.proxy.delay / 2
        source.outbox.append((due, item))
        if self.proxy.delay:
            self.loop.call_at(due + 1e-6, self.advance)
        else:
            self.advance()

    def advance(self) -> None:
        """Deliver all that is due."""
        if self.proxy.partitioned:
            return
        if self not in self.proxy.links:
            self.reset()
        elif not self.dialing:
            self.dialing = self.loop.create_task(self._dial())
        elif self.server.transport and self.client.transport:
            now = self.loop.time()
            for source in (self.client, self.server):
                while source.outbox and source.outbox[0][0] <= now:
                    self._deliver(source, source.outbox.popleft()[1])

    def reset(self) -> None:
        self.proxy.links.discard(self)
        for end in (self.client, self.server):
            end.outbox.clear()
            if end.transport and not end.transport.is_closing():
                # Closing with a linger time of zero sends RST instead of FIN.
                linger = struct.pack("ii", 1, 0)
                end.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
                end.transport.abort()

    def _deliver(self, source: _End, item: bytes | _Close) -> None:
        target = source.peer.transport
        if item is _Close.RESET:
            self.reset()
        elif item is _Close.FIN:
            source.finished = True
            with suppress(OSError):  # The other side has gone too.
                target.write_eof()
            if source.peer.finished:
                self.proxy.links.discard(self)
                source.transport.close()
                target.close()
        elif not target.is_closing():
            target.write(item)

    async def _dial(self) -> None:
        try:
            await self.loop.create_connection(lambda: self.server, HOST, self.proxy.server_port)
        except OSError:
            self.reset()

    def _drop_if_idle(self) -> None:
        left = self.last_used + self.proxy.idle_timeout - self.loop.time()
        if left > 0:
            self.loop.call_later(left, self._drop_if_idle)
        elif self.proxy.partitioned:
            self.send(self.client, _Close.RESET)
        else:
            self.reset()


class _Proxy:
    def __init__(self, server_port: int, delay: float, idle_timeout: float) -> None:
        self.server_port = server_port
        self.delay = delay
        self.idle_timeout = idle_timeout
        self.partitioned = False
        self.links: set[_Link] = set()

    async def serve(self) -> None:
        """Obey the commands on standard input until it closes."""
        listener = await asyncio.get_running_loop().create_server(lambda: _Link(self).client, HOST, 0)
        while command := (await asyncio.to_thread(sys.stdin.readline)).strip():
            if command in ("partition", "heal"):
                self.partitioned = command == "partition"
            for link in list(self.links):
                (link.reset if command == "cut" else link.advance)()
            await asyncio.sleep(0)  # An aborted transport closes its socket on the loop's next turn.
            print(listener.sockets[0].getsockname()[1], flush=True)


if __name__ == "__main__":
    # epoll rounds its timeout up to a millisecond, which would double a short delay; select does not.
    event_loop = asyncio.SelectorEventLoop(selectors.SelectSelector())
    with suppress(KeyboardInterrupt):
        event_loop.run_until_complete(_Proxy(int(sys.argv[1]), *map(float, sys.argv[2:])).serve())
