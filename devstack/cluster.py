"""A primary and its replica behind haproxy, and the ways in which one takes over from the other."""

import socket
import subprocess
from contextlib import ExitStack
from typing import Self

from devstack import HOST, servers
from devstack.network import FaultyNetwork
from devstack.wait import until

_HAPROXY = """\
global
    stats socket {folder}/haproxy.sock level admin
    maxconn 500
defaults
    mode tcp
    timeout connect 2s
    timeout client 1h
    timeout server 1h
listen mysql
    bind {host}:{port}
    server node0 {host}:{ports[0]}
    server node1 {host}:{ports[1]} disabled
"""


class Cluster:
    """Inside a `with` block, `port` leads to `primary`. After a take-over, `rejoin` makes the pair whole again."""

    host = HOST

    def __init__(self, flavor: str) -> None:
        self.flavor = flavor
        self._nodes = [getattr(servers, flavor)(options=["--log-bin=log", f"--server-id={n}"]) for n in (1, 2)]
        self._nodes[1].passwords = self.passwords = self._nodes[0].passwords
        self._active = 0

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._networks = [stack.enter_context(FaultyNetwork(stack.enter_context(node))) for node in self._nodes]
            self.rejoin()
            self.port, self._folder = servers.free_port(), self._nodes[0].directory
            ports = [network.port for network in self._networks]
            config = self._folder / "haproxy.cfg"
            config.write_text(_HAPROXY.format(folder=self._folder, host=HOST, port=self.port, ports=ports))
            haproxy = stack.enter_context(subprocess.Popen([servers.find_program("haproxy"), "-q", "-f", config]))
            stack.callback(haproxy.kill)
            until((self._folder / "haproxy.sock").exists, what="haproxy")
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._cleanup.close()

    @property
    def primary(self) -> servers.Server:
        return self._nodes[self._active]

    @property
    def replica(self) -> servers.Server:
        return self._nodes[1 - self._active]

    def connection_json(self, port: int | None = None) -> str:
        """For an account with no grants. `port` may be that of a proxy in front of haproxy."""
        return self.primary.connection_json("nogrants", port=port or self.port)

    def crash_and_restart(self) -> None:
        self.primary.stop(crash=True)
        self.primary.start()

    def switch_over(self) -> None:
        """As planned: the primary turns read-only, and its connections stay open."""
        self.primary.sql("SET GLOBAL read_only = ON")
        self._promote()

    def fall_silent(self) -> None:
        """The primary's connections hang, and the replica, which has been up all along, is promoted."""
        self._networks[self._active].partition()
        self._promote()

    def fall_silent_and_start_a_standby(self) -> None:
        """The same, but the other server starts only then, as on RDS Multi-AZ."""
        self.replica.stop(crash=True)
        self._networks[self._active].partition()
        self.replica.start()
        self._promote()

    def rejoin(self) -> None:
        """Have the other node follow the primary."""
        primary, replica = self.primary, self.replica
        replica.sql("SET GLOBAL read_only = ON")
        self._networks[1 - self._active].heal()
        mariadb = self.flavor == "mariadb"
        *_, (file, position, *_) = primary.sql("SHOW BINARY LOGS")
        source = (
            f"X_HOST='{HOST}', X_PORT={primary.port}, X_USER='admin', X_PASSWORD=%s, X_SSL=1,"
            f" X_LOG_FILE='{file}', X_LOG_POS={position}"
        ).replace("X_", "MASTER_" if mariadb else "SOURCE_")
        replica.sql(f"CHANGE {'MASTER' if mariadb else 'REPLICATION SOURCE'} TO {source}", [self.passwords["admin"]])
        replica.sql("START REPLICA")
        until(lambda: "Waiting for" in replica.sql("SHOW REPLICA STATUS")[0][0], what="replication")

    def _promote(self) -> None:
        for statement in ("STOP REPLICA", "RESET REPLICA ALL", "SET GLOBAL read_only = OFF"):
            self.replica.sql(statement)
        with socket.socket(socket.AF_UNIX) as admin:
            admin.connect(str(self._folder / "haproxy.sock"))
            admin.sendall(
                f"disable server mysql/node{self._active};enable server mysql/node{1 - self._active}\n".encode()
            )
            if answer := admin.makefile().read().strip():
                raise RuntimeError(f"haproxy says: {answer}")
        self._active = 1 - self._active
