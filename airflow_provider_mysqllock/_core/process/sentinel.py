"""Start a sentinel and give it orders. ``sentinel_main`` is the other end."""

import os
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from airflow_provider_mysqllock._core.process import forks

# Through a shell that exits at once, so that the sentinel is not our child: os.wait() in the work would hang
# on it. It ignores the signals that a service manager sends to every process.
_DETACH = "trap '' TERM INT HUP; \"$@\" >/dev/null & echo $!"
_BOOT = f"import sys; sys.path.append(sys.argv[1]); from {__package__}.sentinel_main import main; main()"
_IMPORT_ROOT = str(Path(__file__).parents[3])


class Sentinel:
    def __init__(self, sockets: Iterable[int], lease: float) -> None:
        theirs, ours = os.pipe()
        self.pipe = open(ours, "wb", buffering=0)  # noqa: SIM115
        forks.on_fork(self, Sentinel.dismiss)
        try:
            command = [sys.executable, "-ISc", _BOOT, _IMPORT_ROOT, str(theirs), str(os.getpid()), str(lease)]
            self.pid = int(
                subprocess.check_output(
                    ["/bin/sh", "-c", _DETACH, "sh", *command],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs, *sockets],
                    start_new_session=True,
                    env={key: os.environ[key] for key in ("LD_LIBRARY_PATH",) if key in os.environ},
                )
            )
        finally:
            os.close(theirs)

    def order(self, deadline: float, tag: int, reason: str) -> None:
        """Kill the holder and its work at the deadline (monotonic; 0 for never), unless a later order comes."""
        # The lease watches the pipe, and reports a sentinel that has died.
        with suppress(BrokenPipeError, ValueError):
            self.pipe.write(f"{deadline} {tag} {' '.join(reason[:900].split())}\n".encode())

    def dismiss(self) -> None:
        self.pipe.close()
