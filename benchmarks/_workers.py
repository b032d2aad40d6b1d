"""Real processes that have every library imported already, and end with the benchmark."""

import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from devstack import processes

multiprocessing.set_forkserver_preload(
    ["benchmarks._libraries", "airflow_provider_mysqllock.hooks", "airflow.sdk.definitions.connection"]
)


class Worker:
    def __init__(self, process: BaseProcess, pipe: Connection, log: Path) -> None:
        self.process, self.pipe, self._log = process, pipe, log

    def receive(self, timeout: float = 180) -> Any:
        with suppress(EOFError):
            if self.pipe.poll(timeout):
                return self.pipe.recv()
        raise RuntimeError(f"A worker did not answer. Its log:\n{self._log.read_text()}")

    def signal(self, number: int) -> None:
        if self.process.is_alive():
            os.kill(self.process.pid, number)


@contextmanager
def worker(target: Callable[..., object], *args: Any) -> Iterator[Worker]:
    """Run `target(pipe, *args)`."""
    ours, theirs = multiprocessing.Pipe()
    with ours, tempfile.NamedTemporaryFile(prefix="benchmark-") as log:
        with theirs:
            process = processes.start(target, theirs, *args, log=Path(log.name))
        try:
            yield Worker(process, ours, Path(log.name))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
