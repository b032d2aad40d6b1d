"""An Airflow that lacks a private name which the package relies on gives a clear error, never an unlocked task.

Run as a script, this file takes each name out of Airflow in a process of its own, and prints what a user then sees.
"""

import inspect
import json
import os
import subprocess
import sys
from importlib import import_module
from pkgutil import resolve_name
from unittest import mock

import airflow
import pytest
from airflow.providers.common.sql.operators.sql import BaseSQLOperator
from airflow.sdk import DAG, BaseOperator
from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import CommsDecoder
from airflow.sdk.execution_time.context import set_current_context

from airflow_provider_mysqllock import _airflow
from airflow_provider_mysqllock._airflow import selfcheck, supervisor
from airflow_provider_mysqllock._airflow.version import AIRFLOW_VERSION
from devstack import ROOT

IN_USE = [
    (part, name) for part, names in selfcheck.NAMES.items() for name, since in names.items() if since <= AIRFLOW_VERSION
]


def remove(name):
    """Take a name out of Airflow, in whichever way it is defined there."""
    module, _, path = name.partition(":")
    owner_path, _, attribute = path.rpartition(".")
    owner = resolve_name(f"{module}:{owner_path}")
    if not inspect.isclass(owner):
        vars(owner).pop(attribute, None)
        vars(owner).get("__annotations__", {}).pop(attribute, None)
        return
    for base in owner.__mro__:
        getattr(base, "__annotations__", {}).pop(attribute, None)  # Python makes them on first use.
        for declared in ("__private_attributes__", "_member_map_"):
            vars(base).get(declared, {}).pop(attribute, None)
        if attribute in vars(base):
            type.__delattr__(base, attribute)
    signature = inspect.signature(owner.__init__)
    if attribute in signature.parameters:
        others = [parameter for parameter in signature.parameters.values() if parameter.name != attribute]
        owner.__init__.__signature__ = signature.replace(parameters=others)


class Works(BaseOperator):
    def execute(self, context):
        return "The task ran."


class Queries(Works, BaseSQLOperator):
    pass


def import_module_of_ours(name):
    return lambda: import_module(f"airflow_provider_mysqllock.{name}")


def run_locked_task(kind=Works):
    from airflow_provider_mysqllock.operators import locked

    with DAG("d"):
        task = locked(kind(task_id="t"), lock_name="a")
    return task.execute(mock.MagicMock(__getitem__=lambda _, key: mock.MagicMock(try_number=1)))


def ask_whether_to_start_a_sentinel():
    with set_current_context({"ti": None}):
        return _airflow.in_task_process()


USES = {
    "parsing": [import_module_of_ours(name) for name in ("operators", "decorators", "groups")],
    "running": [run_locked_task, ask_whether_to_start_a_sentinel],
    "sql": [lambda: run_locked_task(Queries)],
    "database": [lambda: selfcheck.require("database")],
}


def outcome(use):
    try:
        return repr(use())
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def print_outcomes():
    for _, name in IN_USE:
        import_module(name.partition(":")[0])
    for part, name in IN_USE:
        if not (child := os.fork()):
            try:
                remove(name)
                os.write(1, f"\noutcome {json.dumps([name, list(map(outcome, USES[part]))])}\n".encode())
            finally:
                os._exit(0)
        os.waitpid(child, 0)


@pytest.fixture(scope="module")
def outcomes():
    output = subprocess.check_output([sys.executable, __file__], text=True, env={**os.environ, "PYTHONPATH": str(ROOT)})
    return dict(
        json.loads(line.removeprefix("outcome ")) for line in output.splitlines() if line.startswith("outcome ")
    )


@pytest.mark.parametrize("part", selfcheck.NAMES)
def test_this_airflow_has_every_name(part):
    assert selfcheck.require(part) is None


@pytest.mark.parametrize(("part", "name"), IN_USE)
def test_without_a_name_every_use_fails_and_says_which_and_on_what_airflow(outcomes, part, name):
    assert len(outcomes[name]) == len(USES[part])
    for seen in outcomes[name]:
        assert seen.startswith("LockError: ")
        missing = seen.partition(f"Airflow {airflow.__version__}, which has no ")[2].partition(". Install")[0]
        assert name in missing.split(", ")  # One name can take others with it.


@pytest.mark.parametrize(
    "name", ["airflow.sdk.moved:CommsDecoder.send", "airflow.sdk.execution_time.comms:Renamed.send"]
)
def test_a_module_or_class_that_is_gone_counts_as_its_names(monkeypatch, name):
    monkeypatch.setitem(selfcheck.NAMES, "new", {name: (3, 2), "airflow:not_there_yet": (99, 0)})
    assert f"which has no {name}. Install" in outcome(lambda: selfcheck.require("new"))


@pytest.mark.parametrize(
    ("comms", "expected"),
    [
        (lambda: CommsDecoder(socket=None), True),
        (lambda: type("Renamed", (CommsDecoder,), {})(socket=None), True),
        (lambda: mock.create_autospec(CommsDecoder, instance=True), False),
        (object, False),
    ],
)
def test_a_task_process_is_known_by_its_socket_to_the_supervisor(monkeypatch, comms, expected):
    monkeypatch.setattr(task_runner, "SUPERVISOR_COMMS", comms(), raising=False)
    monkeypatch.setattr(supervisor, "protect_requests", mock.Mock())
    assert not _airflow.in_task_process()
    assert ask_whether_to_start_a_sentinel() is expected
    assert supervisor.protect_requests.called is expected


if __name__ == "__main__":
    print_outcomes()
