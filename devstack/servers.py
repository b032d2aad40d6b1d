"""Real MySQL and MariaDB servers, each with a private data directory and a loopback port."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import pymysql
import trustme

from devstack import HOST, conda
from devstack.wait import until

MYSQL_VERSION = os.environ.get("MYSQL_VERSION", "8.4")

_NOT_DURABLE = ("--innodb-flush-log-at-trx-commit=0", "--sync-binlog=0")


class NotInstalledError(Exception):
    """The server's program is not on this machine."""


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


class Server:
    """A server that runs inside a `with` block and leaves nothing behind.

    Accounts: `admin` (everything), `app` (everything in the database `app`) and `nogrants`.
    Their passwords are in `passwords`.

    :param options: more server options, such as `["--wait-timeout=2"]`.
    :param tls: offer TLS, with a certificate for localhost and 127.0.0.1 signed by `ca_file`.
    :param durable: flush every commit to disk, as a production server does.
    """

    host = HOST

    def __init__(
        self,
        flavor: str,
        program: Path,
        *,
        options: Sequence[str] = (),
        tls: bool = True,
        durable: bool = False,
    ) -> None:
        self.flavor = flavor
        self.passwords = {user: secrets.token_hex(12) for user in ("admin", "app", "nogrants")}
        self._program = program
        self._options = [*(() if durable else _NOT_DURABLE), *options]
        self._tls = tls
        self._process: subprocess.Popen[bytes] | None = None

    def __repr__(self) -> str:
        return f"<{self.flavor} server>"

    def __enter__(self) -> Self:
        # Not under TMPDIR, which can be longer than a socket's path may be.
        self.directory = Path(tempfile.mkdtemp(prefix=f"{self.flavor}-", dir="/tmp"))
        self.port = free_port()
        self.socket = str(self.directory / "server.sock")
        self.ca_file = str(self.directory / "ca.pem")
        self.log_file = self.directory / "server.log"
        try:
            self._create_data()
            self._create_certificate()
            self.start(f"--init-file={self._write_accounts()}")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop(crash=True)
        shutil.rmtree(self.directory)

    def start(self, *options: str) -> None:
        """Start a stopped server on the same port and data."""
        command = [
            self._program,
            *self._data_options(),
            # Not for mariadb-install-db, which would give one of the system's directories to that user.
            *(["--user=root"] if os.geteuid() == 0 else []),
            f"--bind-address={self.host}",
            f"--port={self.port}",
            f"--socket={self.socket}",
            f"--pid-file={self.directory}/server.pid",
            "--max-connections=500",
            *(["--mysqlx=OFF"] if self.flavor == "mysql" else []),
            *self._tls_options(),
            *self._options,
            *options,
        ]
        with self.log_file.open("ab") as log:
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        until(self._is_up, timeout=120, what=f"{self.flavor} to start", interval=0.05)

    def stop(self, *, crash: bool = False) -> None:
        if self._process:
            (self._process.kill if crash else self._process.terminate)()
            self._process.wait()
            self._process = None

    def restart(self) -> None:
        self.stop()
        self.start()

    def connect(self, **kwargs: Any) -> pymysql.Connection:
        """Open an autocommit connection to the database `app`, as `admin` unless `user` says otherwise."""
        user = kwargs.get("user", "admin")
        defaults = {
            "host": self.host,
            "port": self.port,
            "user": user,
            "password": self.passwords.get(user, ""),
            "database": self._schema(user),
            "autocommit": True,
        }
        return pymysql.connect(**defaults | kwargs)

    def sql(self, query: str, args: Any = None, database: str = "app") -> list[tuple[Any, ...]]:
        """Run one statement as `admin`, in a session of its own, and return its rows."""
        with self.connect(unix_socket=self.socket, database=database) as connection, connection.cursor() as cursor:
            cursor.execute(query, args)
            return list(cursor.fetchall())

    def connection_json(self, user: str = "app", port: int | None = None, **extra: Any) -> str:
        """Describe this server as an Airflow connection. `port` may be that of a proxy."""
        return json.dumps(
            {
                "conn_type": "mysql",
                "host": self.host,
                "port": port or self.port,
                "login": user,
                "password": self.passwords[user],
                "schema": self._schema(user),
                "extra": extra,
            }
        )

    @staticmethod
    def _schema(user: str) -> str | None:
        return "app" if user in ("admin", "app") else None

    def _data_options(self) -> list[str]:
        return [
            "--no-defaults",
            f"--datadir={self.directory}/data",
            f"--tmpdir={self.directory}",
            "--innodb-log-file-size=16M" if self.flavor == "mariadb" else "--innodb-redo-log-capacity=16M",
        ]

    def _tls_options(self) -> list[str]:
        if self._tls:
            return [f"--ssl-{part}={self.directory}/server.pem" for part in ("cert", "key")]
        return ["--tls-version=" if self.flavor == "mysql" else "--skip-ssl"]

    def _create_data(self) -> None:
        if self.flavor == "mysql":
            command = [self._program, *self._data_options(), "--initialize-insecure"]
        else:
            command = [find_program("mariadb-install-db"), *self._data_options(), "--skip-test-db"]
        result = subprocess.run([*command, *_NOT_DURABLE], capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"{self.flavor} could not create its data:\n{result.stdout}{result.stderr}")

    def _create_certificate(self) -> None:
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca_file)
        certificate = authority.issue_cert("localhost", self.host, common_name="localhost")
        certificate.private_key_and_cert_chain_pem.write_to_path(self.directory / "server.pem")

    def _write_accounts(self) -> Path:
        statements = [
            "CREATE DATABASE app CHARACTER SET utf8mb4",
            *(f"CREATE USER {user} IDENTIFIED BY '{secret}'" for user, secret in self.passwords.items()),
            "GRANT ALL ON *.* TO admin WITH GRANT OPTION",
            "GRANT ALL ON app.* TO app",
            "DROP USER root@localhost",  # It has no password.
        ]
        path = self.directory / "accounts.sql"
        path.write_text("".join(f"{statement};\n" for statement in statements))
        return path

    def _is_up(self) -> bool:
        assert self._process
        if self._process.poll() is not None:
            raise RuntimeError(f"{self.flavor} exited:\n{self.log_file.read_text()[-3000:]}")
        try:
            return bool(self.sql("SELECT 1"))
        except pymysql.OperationalError:
            return False


def mysql(version: str = MYSQL_VERSION, **kwargs: Any) -> Server:
    """A MySQL server from conda-forge, downloaded on first use. See `Server` for the options."""
    return Server("mysql", conda.programs("mysql-server", version) / "mysqld", **kwargs)


def mariadb(**kwargs: Any) -> Server:
    """This machine's MariaDB with stock settings. See `Server` for the options."""
    return Server("mariadb", find_program("mariadbd"), **kwargs)


def find_program(program: str) -> Path:
    # Debian keeps servers in folders that are not on an ordinary user's PATH.
    folders = [*os.get_exec_path(), "/usr/sbin", *map(str, Path("/usr/lib/postgresql").glob("*/bin"))]
    if not (found := shutil.which(program, path=os.pathsep.join(folders))):
        raise NotInstalledError(f"{program} is not installed (.ci/run lists the Debian packages that the tests use)")
    return Path(found)
