"""Check a task's lock arguments when its DAG is parsed. ``LockOptions.parse`` has their defaults and their rules."""

import inspect
import os
import re
import warnings
from collections.abc import Mapping
from typing import Any, TypedDict

from airflow_provider_mysqllock._core.lock.names import MAX_NAMES, parse_name, parse_names
from airflow_provider_mysqllock._core.lock.options import DEFAULT_CONN_ID, LockOptions, parse_conn_id
from airflow_provider_mysqllock._values.parsing import Seconds
from airflow_provider_mysqllock.errors import PerRunLockNameWarning

_TEMPLATE = re.compile(r"\{[{%].*?[}%]\}", re.DOTALL)
_PER_RUN = re.compile(
    r"""(?<![\w.'"])(?:(?:ti|task_instance|dag_run)\.)?"""
    r"(run_id|ts|ds|[td]s_nodash\w*|logical_date|try_number|run_after|data_interval_(?:start|end))\b"
)
_LIBRARIES = {"airflow", "attr", "airflow_provider_mysqllock"}
"""The packages whose code stands between a DAG file and the checks."""

NOT_GIVEN: Any = ...
"""The default in a signature that leaves an option to ``LockOptions.parse``. For some options ``None`` is a value."""


class LockArguments(TypedDict, total=False):
    """The types of the options besides ``lock_name``. ``MySqlLockMixin`` describes them."""

    lock_timeout: Seconds | None
    on_busy: str | None
    mysql_conn_id: Any
    lease: Seconds | None
    deferrable: bool | None
    max_holders: int | None


OPTIONS = frozenset(LockArguments.__annotations__)


def with_defaults(arguments: Mapping[str, Any], dag: Any, group: Any) -> dict[str, Any]:
    """Fill in options from ``default_args``, as Airflow does for an operator.

    Otherwise a ``mysql_conn_id`` given there would reach only some kinds of locked task, and they would not exclude
    the others.
    """
    merged: dict[str, Any] = {"mysql_conn_id": DEFAULT_CONN_ID}
    for parent in (dag, group):
        if parent and parent.default_args:
            merged |= {key: parent.default_args[key] for key in OPTIONS & parent.default_args.keys()}
    return {**merged, **arguments, "lock_name": renderable(arguments["lock_name"])}


def renderable(lock_name: object) -> object:
    """Turn a set of names into a list, because Airflow does not render the templates in a frozenset."""
    return sorted(lock_name, key=str) if isinstance(lock_name, set | frozenset) else lock_name


def check_arguments(arguments: Mapping[str, Any]) -> LockOptions:
    """Check the lock arguments among an operator's. Those that are absent or not yet known pass."""
    if "lock_name" in arguments:
        _check_names(arguments["lock_name"])
    if "mysql_conn_id" in arguments and not _is_late(arguments["mysql_conn_id"]):
        parse_conn_id(arguments["mysql_conn_id"])
    options = {key: arguments[key] for key in OPTIONS & arguments.keys() - {"mysql_conn_id"}}
    return LockOptions.parse(**{key: value for key, value in options.items() if value is not NOT_GIVEN})


def _is_late(value: object) -> bool:
    """Whether a value is known only when the task runs: an XComArg, a DAG parameter, or a mapped group's argument."""
    return hasattr(value, "resolve") and not isinstance(value, os.PathLike)


def _check_names(value: object) -> None:
    is_list = isinstance(value, list | tuple | set | frozenset)
    names: Any = value if is_list else [value]
    if not 0 < len(names) <= MAX_NAMES:
        parse_names(value)  # It raises the error that states the limits.
    for name in names:
        if isinstance(name, str) and (templates := _TEMPLATE.findall(name)):
            if found := _PER_RUN.search(" ".join(templates)):
                warnings.warn(
                    f"Lock name {name!r} changes with the run ({found[1]}), so it does not exclude other runs. "
                    "If one lock per partition is what you want, filter PerRunLockNameWarning.",
                    PerRunLockNameWarning,
                    stacklevel=_dag_file_level(),
                )
        elif not _is_late(name):
            parse_name(name)


def _dag_file_level() -> int:
    """The ``stacklevel`` at which the caller's warning points to the line that made the task."""
    level, frame = 0, inspect.currentframe()
    while frame and (
        frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES
        or frame.f_code.co_name == "__init__"  # The user's own operator class may be in another file.
    ):
        level, frame = level + 1, frame.f_back
    return level
