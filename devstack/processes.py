"""Real processes that start in milliseconds, because they are forked from one that has imported Airflow."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["airflow_provider_mysqllock.hooks", "airflow.sdk.definitions.connection"])


def start(target: Callable[..., object], *args: Any, log: Path) -> BaseProcess:
    """Run `target(*args)` like a task: in a process group of its own, which SIGTERM alone does not end."""
    process = _context.Process(target=_run, args=(target, args, log))
    process.start()
    return process


def _run(target: Callable[..., object], args: tuple[Any, ...], log: Path) -> None:
    os.setsid()
    multiprocessing.set_start_method("fork", force=True)
    signal.signal(signal.SIGTERM, lambda *_: None)
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    target(*args)


def make_hook(connection_json: str, **options: Any) -> Any:
    """A hook for a server that no environment variable names."""
    from airflow.sdk import Connection

    from airflow_provider_mysqllock.hooks import MySqlLockHook

    return MySqlLockHook("direct", connection=Connection.from_json(connection_json, "direct"), **options)
