"""A real Postgres with a private data directory and a loopback port."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from devstack import HOST, servers
from devstack.wait import until


@contextmanager
def postgres() -> Iterator[dict[str, Any]]:
    """Yield the fields of an Airflow connection to it."""
    user = "nobody" if os.geteuid() == 0 else None  # Postgres refuses to run as root.
    initdb, server, is_ready = map(servers.find_program, ("initdb", "postgres", "pg_isready"))
    password, port = secrets.token_hex(12), servers.free_port()
    with tempfile.TemporaryDirectory(prefix="postgres-", dir="/tmp") as folder:
        Path(folder, "password").write_text(password)
        if user:
            shutil.chown(folder, user)
        place: dict[str, Any] = {"user": user, "cwd": folder, "stdout": subprocess.DEVNULL}
        subprocess.run([initdb, "-D", "data", "-U", "app", "--pwfile=password", "-A", "md5", "-N"], check=True, **place)
        with subprocess.Popen([server, "-D", "data", "-h", HOST, "-p", str(port), "-k", "", "-F"], **place) as process:
            try:
                until(lambda: not subprocess.call([is_ready, "-q", "-h", HOST, "-p", str(port)]), 60, "Postgres", 0.1)
                yield {
                    "conn_type": "postgres",
                    "host": HOST,
                    "port": port,
                    "login": "app",
                    "password": password,
                    "schema": "postgres",
                }
            finally:
                process.send_signal(signal.SIGQUIT)
