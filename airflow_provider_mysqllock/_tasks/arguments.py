"""What can be said about a task's lock arguments at parse time."""

import os
import re
import warnings
from collections.abc import Mapping
from typing import Any, TypedDict

from airflow_provider_mysqllock._core.lock.names import MAX_NAMES, parse_name, parse_names
from airflow_provider_mysqllock._core.lock.options import DEFAULT_CONN_ID, LockOptions, parse_conn_id
from airflow_provider_mysqllock._values.parsing import Seconds
from airflow_provider_mysqllock.errors import PerRunLockNameWarning

_ORDINARY = re.compile(r"[\w.:/-]{1,64}", re.ASCII)
_TEMPLATE = re.compile(r"\{[{%].*?[}%]\}", re.DOTALL)
_PER_RUN = re.compile(
    r"""(?<![\w.'"])(?:(?:ti|task_instance|dag_run)\.)?"""
    r"(run_id|ts|ds|[td]s_nodash\w*|logical_date|try_number|run_after|data_interval_(?:start|end))\b"
)


class LockArguments(TypedDict, total=False):
    """The options besides ``lock_name``. ``MySqlLockMixin`` describes them."""

    lock_timeout: Seconds | None
    on_busy: str
    mysql_conn_id: Any
    lease: Seconds | None
    deferrable: bool | None


OPTIONS = frozenset(LockArguments.__annotations__)
_FIXED = OPTIONS - {"mysql_conn_id"}
_DEFAULTS = LockOptions.parse()


def with_defaults(arguments: Mapping[str, Any], dag: Any, group: Any) -> dict[str, Any]:
    """Fill in options as Airflow does for an operator, or one ``default_args`` would send two tasks to two servers."""
    merged: dict[str, Any] = {"mysql_conn_id": DEFAULT_CONN_ID}
    for parent in (dag, group):
        if parent and parent.default_args:
            merged |= {key: parent.default_args[key] for key in OPTIONS & parent.default_args.keys()}
    return {**merged, **arguments, "lock_name": renderable(arguments["lock_name"])}


def renderable(lock_name: object) -> object:
    """Airflow leaves the templates in a frozenset as they are."""
    return sorted(lock_name, key=str) if isinstance(lock_name, set | frozenset) else lock_name


def check_arguments(arguments: Mapping[str, Any]) -> LockOptions:
    """Check the lock arguments among an operator's. Those that are absent or not yet known pass."""
    if "lock_name" in arguments:
        _check_names(arguments["lock_name"])
    if "mysql_conn_id" in arguments and not _is_late(arguments["mysql_conn_id"]):
        parse_conn_id(arguments["mysql_conn_id"])
    given = {key: arguments[key] for key in _FIXED if key in arguments}
    return LockOptions.parse(**given) if given else _DEFAULTS


def is_template(value: object) -> bool:
    """Whether rendering could change a value."""
    return not isinstance(value, str) or "{" in value


def _is_late(value: object) -> bool:
    """An XComArg, a DAG parameter or an argument of a mapped task group: known only when the task runs."""
    return hasattr(value, "resolve") and not isinstance(value, os.PathLike)


def _check_names(value: object) -> None:
    if type(value) is str and _ORDINARY.fullmatch(value):  # Hashing each name would slow down parsing.
        return
    is_list = isinstance(value, list | tuple | set | frozenset)
    names: Any = value if is_list else [value]
    if not 0 < len(names) <= MAX_NAMES:
        parse_names(value)
    for name in names:
        if isinstance(name, str) and (templates := _TEMPLATE.findall(name)):
            if found := _PER_RUN.search(" ".join(templates)):
                warnings.warn(
                    f"Lock name {name!r} changes with the run ({found[1]}), so it does not exclude other runs. "
                    "If one lock per partition is what you want, filter PerRunLockNameWarning.",
                    PerRunLockNameWarning,
                    stacklevel=2,
                )
        elif not _is_late(name):
            parse_name(name)
