"""What locks add to parsing a large DAG, and what the installed package costs those who do not use it."""

import gc
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.operators.python import PythonOperator
from airflow.sdk import DAG, TaskGroup, task
from airflow.serialization.serialized_objects import DagSerialization

from airflow_provider_mysqllock.groups import MySqlLockTaskGroup
from airflow_provider_mysqllock.operators import MySqlLockOperator, locked
from benchmarks._measure import against, medians, ms, print_table, sample, scale

TASKS = scale(1000, 30)
ROUNDS = scale(5, 1)
IMPORT_ROUNDS = scale(3, 1)
TARGET = 1.2
IMPORT_TARGET = 0.020


def work() -> None:
    """The tasks' callable."""


def parse(add_task: Callable[[str], Any], around: Callable[[], AbstractContextManager[Any]]) -> tuple[float, float]:
    """CPU seconds to run the DAG's file, and to do that and what the DAG processor then does with the DAG."""
    gc.collect()
    began = time.process_time()
    with DAG("parsing") as dag, around():
        for index in range(TASKS):
            add_task(f"task_{index}")
    built = time.process_time()
    dag.validate()
    dag.check_cycle()
    dag.resolve_template_files()
    DagSerialization.to_dict(dag)
    return built - began, time.process_time() - began


def bash(name: str) -> BashOperator:
    return BashOperator(task_id=name, bash_command="true")


def side(add_task: Callable[[str], Any], around: Callable[[], Any] = nullcontext) -> Callable[[], tuple[float, float]]:
    return partial(parse, add_task, around)


PLAIN_BASH = side(bash)
PLAIN_TASK = side(lambda name: task(task_id=name)(work)())
PAIRS = {
    "`MySqlLockOperator`": (
        side(lambda name: PythonOperator(task_id=name, python_callable=work)),
        side(lambda name: MySqlLockOperator(task_id=name, python_callable=work, lock_name=name)),
    ),
    "`@task.mysql_lock`": (PLAIN_TASK, side(lambda name: task.mysql_lock(task_id=name, lock_name=name)(work)())),
    "`@locked` over `@task`": (PLAIN_TASK, side(lambda name: locked(lock_name=name)(task(task_id=name)(work))())),
    "`locked(BashOperator(...))`": (PLAIN_BASH, side(lambda name: locked(bash(name), lock_name=name))),
    "One `MySqlLockTaskGroup`": (
        side(bash, lambda: TaskGroup("group")),
        side(bash, lambda: MySqlLockTaskGroup("group", lock_name="group")),
    ),
}


def print_parsing() -> None:
    samples = sample({one: one for pair in PAIRS.values() for one in pair}, ROUNDS)
    rows = []
    for label, pair in PAIRS.items():
        (plain_file, plain), (file, whole) = (map(statistics.median, zip(*samples[one], strict=True)) for one in pair)
        verdict = against(f"at most {TARGET}x", whole / plain <= TARGET)
        rows.append([label, ms(plain), ms(whole), f"{whole / plain:.2f}x", verdict, f"{file / plain_file:.2f}x"])
    print_table(
        f"CPU milliseconds to build, check and serialise a DAG of {TASKS:,} tasks, median of {ROUNDS} rounds.",
        ["Interface", "Plain", "Locked", "Ratio", "Target", "Ratio for building alone"],
        rows,
    )


def import_cost(case: str) -> float:
    result = subprocess.run([sys.executable, "-m", "benchmarks._import_cost", case], capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr)
    return float(result.stdout.split()[-1])


def print_imports() -> None:
    cases = {"`airflow providers list`": "command", "The start of an unlocked task": "task"}
    costs = medians({label: partial(import_cost, case) for label, case in cases.items()}, IMPORT_ROUNDS)
    print_table(
        f"Milliseconds spent importing the package's entry points in a new process, median of {IMPORT_ROUNDS}.",
        ["In", "Imports", "Target"],
        [[label, ms(cost), against("under 20 ms", cost < IMPORT_TARGET)] for label, cost in costs.items()],
    )


def main() -> None:
    print_parsing()
    print_imports()


if __name__ == "__main__":
    main()
