"""Do what an `airflow` command or an unlocked task does, then print the seconds spent importing this package.

What the package is the first to import counts against it, even if Airflow would have imported it later.
"""

import sys
import time
from contextlib import redirect_stdout
from importlib.machinery import SourceFileLoader
from types import ModuleType

_execute = SourceFileLoader.exec_module
_spent: list[float] = []
_inside = False


def timed(loader: SourceFileLoader, module: ModuleType) -> None:
    global _inside
    if _inside or not module.__name__.startswith("airflow_provider_mysqllock"):
        return _execute(loader, module)
    _inside, began = True, time.perf_counter()
    try:
        return _execute(loader, module)
    finally:
        _inside = False
        _spent.append(time.perf_counter() - began)


def command() -> None:
    from airflow.__main__ import main

    sys.argv = ["airflow", "providers", "list"]
    main()


def unlocked_task() -> None:
    """The steps at which a task's process loads providers and plugins."""
    from airflow.sdk import DAG, task
    from airflow.sdk.execution_time import task_runner
    from airflow.sdk.plugins_manager import integrate_macros_plugins

    task_runner.get_listener_manager()
    with DAG("unlocked"):
        task(task_id="work")(lambda: None)()
    integrate_macros_plugins()


if __name__ == "__main__":
    SourceFileLoader.exec_module = timed
    with redirect_stdout(sys.stderr):
        {"command": command, "task": unlocked_task}[sys.argv[1]]()
    if not _spent:
        sys.exit("Airflow loaded none of the package's entry points.")
    print(sum(_spent))
