"""The private parts of Airflow's operators that running one under a guard has to touch."""

import ast
import asyncio
import inspect
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pkgutil import resolve_name
from typing import Any

from airflow.sdk import exceptions
from airflow.sdk.bases import decorator as task_decorators
from airflow.sdk.bases import operator
from airflow.sdk.bases.decorator import DecoratedOperator
from airflow.sdk.definitions import xcom_arg
from airflow.sdk.definitions.mappedoperator import MappedOperator, OperatorPartial

from airflow_provider_mysqllock._airflow import selfcheck
from airflow_provider_mysqllock._airflow.version import AIRFLOW_VERSION

__all__ = ["DecoratedOperator", "MappedOperator"]

selfcheck.require("parsing")

RESUME = "resume_lock_wait"
"""The method named by a task that defers to wait for its lock. Airflow stores it, so it must never change."""
TRIGGER_FAILED = operator.TRIGGER_FAIL_REPR
"""The method with which Airflow resumes a task whose trigger raised or timed out."""

LEAVING: dict[type[BaseException], str] = {
    exceptions.TaskDeferred: "defer",
    exceptions.AirflowRescheduleException: "be rescheduled",
    exceptions.DagRunTriggerException: "trigger a DAG run",
}
"""The exceptions with which a task leaves ``execute`` while its work goes on, and what each asks for."""
if AIRFLOW_VERSION >= (3, 3):
    LEAVING[exceptions.TaskAwaitingInput] = "wait for input"


@contextmanager
def shadowed(task: object, **attributes: object) -> Iterator[None]:
    """Replace some of an object's attributes for the length of a ``with`` block."""
    own = vars(task)
    before = {key: own[key] for key in attributes if key in own}
    own.update(attributes)
    try:
        yield
    finally:
        for key in attributes:
            del own[key]
        own.update(before)


class NameTemplates:
    """Special rendering for ``_name_fields``, the template fields that hold a lock's name and connection id.

    They are rendered last, so that they can use the other fields. A name such as ``job.sql`` is not read as a file.
    """

    _name_fields: tuple[str, ...] = ()

    def _other_fields(self, fields: Iterable[str]) -> list[str]:
        return [field for field in fields if field not in self._name_fields]

    def resolve_template_files(self: Any) -> None:
        with shadowed(self, template_fields=self._other_fields(self.template_fields)):
            super().resolve_template_files()  # type: ignore[misc]

    def _do_render_template_fields(
        self, parent: Any, template_fields: Iterable[str], *args: Any, **kwargs: Any
    ) -> None:
        render = super()._do_render_template_fields  # type: ignore[misc]
        if parent is not self:  # Airflow is rendering an object inside one of the fields.
            render(parent, template_fields, *args, **kwargs)
            return
        render(self, self._other_fields(template_fields), *args, **kwargs)
        with shadowed(self, template_ext=()):
            render(self, self._name_fields, *args, **kwargs)


class ShippedSource:
    """For ``@task.virtualenv`` and its kind, which send the function's source to another interpreter."""

    def get_python_source(self: Any) -> str:
        """Leave out the decorators above ``@task``, which the other interpreter could not import.

        All of them go, because ``locked`` may have been imported under any name.
        """
        source: str = super().get_python_source()  # type: ignore[misc]
        # Airflow has taken `@task` out of `source`, so its position comes from the function as it was written. The
        # `if` lets an indented function parse.
        written = inspect.getsource(self.python_callable)
        decorators = list(map(ast.unparse, _decorators(f"if 1:\n{textwrap.indent(written, ' ')}")))
        is_task = re.compile(rf"{re.escape(self.custom_operator_name.lstrip('@'))}(\(|$)").match
        above = decorators[: next((index for index, text in enumerate(decorators) if is_task(text)), 0)]
        lines = source.split("\n")
        for decorator in reversed(_decorators(source)):
            if ast.unparse(decorator) in above:
                del lines[decorator.lineno - 1 : decorator.end_lineno]
        return "\n".join(lines)


def _decorators(source: str) -> list[ast.expr]:
    functions = (n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef))
    return next((function.decorator_list for function in functions), [])


def is_factory(value: object) -> bool:
    """Whether this makes operators: a ``@task`` function, or what ``Operator.partial()`` gives."""
    return isinstance(value, OperatorPartial | task_decorators._TaskDecorator)


def operator_of(value: object) -> Any:
    """The operator behind the result of calling a ``@task`` function. Any other value is returned as it is."""
    return value.operator if isinstance(value, xcom_arg.PlainXComArg) else value


def after_building(factory: Any, finish: Callable[[Any], Any]) -> Any:
    """A factory like this one that passes what it makes through ``finish``, after ``.override()`` too."""
    if isinstance(factory, OperatorPartial):
        # It is changed in place, because Airflow warns about one that is never expanded. Its slots leave no room
        # for an attribute, so `finish` goes into a class of its own.
        base: Any = type(factory)
        methods = {"__slots__": (), "_expand": lambda *args, **kwargs: finish(base._expand(*args, **kwargs))}
        factory.__class__ = type(base.__name__, (base,), methods)
        return factory
    finished = object.__new__(_finishing_class(factory.__class__))
    vars(finished).update(vars(factory), kwargs=dict(factory.kwargs))
    finished._finishers += (finish,)
    return finished


@cache
def _finishing_class(base: Any) -> Any:
    """A subclass of a ``@task`` function's class that passes each task it makes through ``_finishers``."""
    if hasattr(base, "_finishers"):
        return base

    class Finishing(base):  # type: ignore[misc]
        _finishers: tuple[Callable[[Any], Any], ...] = ()

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            return self._finish(super().__call__(*args, **kwargs))

        def _expand(self, *args: Any, **kwargs: Any) -> Any:
            return self._finish(super()._expand(*args, **kwargs))

        def override(self, **kwargs: Any) -> Any:
            return self._hand_on(super().override(**kwargs))

        def partial(self, **kwargs: Any) -> Any:
            return self._hand_on(super().partial(**kwargs))

        def _finish(self, made: Any) -> Any:
            for finish in self._finishers:
                made = finish(made)
            return made

        def _hand_on(self, other: Any) -> Any:
            other._finishers = self._finishers
            return other

    return Finishing


def check_overrides(decorator: Any, check: Callable[[Mapping[str, Any]], object]) -> Any:
    """Have a ``@task`` object check its arguments now and after each ``.override()``.

    Airflow builds no operator for a mapped task until it runs, so nothing else would at parse time.
    """
    decorator.__class__ = _checking_class(decorator.__class__, check)
    check(decorator.kwargs)
    return decorator


@cache
def _checking_class(base: Any, check: Callable[[Mapping[str, Any]], object]) -> type:
    def post_init(self: Any) -> None:
        base.__attrs_post_init__(self)
        check(self.kwargs)

    return type(base.__name__, (base,), {"__attrs_post_init__": post_init})


class AlwaysFalse:
    """An attribute that is false on a class and on its instances, whatever is assigned to it."""

    def __get__(self, instance: object, owner: type | None = None) -> bool:
        return False

    def __set__(self, instance: object, value: object) -> None:
        pass


def start_on_worker(mapped: MappedOperator) -> None:
    """Keep a mapped operator's instances from starting in the triggerer."""
    mapped.start_from_trigger = False
    if "start_from_trigger" in mapped.partial_kwargs:
        mapped.partial_kwargs["start_from_trigger"] = False


def execute_or_defer(task: Any, execute: Callable[[], Any]) -> Any:
    """An operator that starts in the triggerer need not have an ``execute``. It then defers to its start trigger."""
    try:
        return execute()
    except NotImplementedError:
        if not (start := task.start_trigger_args):
            raise
    arguments = start.trigger_kwargs or {}
    rendered = {key: getattr(task, key) for key in task.template_fields if key in arguments}
    trigger = resolve_name(start.trigger_cls)(**arguments | rendered)
    task.defer(trigger=trigger, method_name=start.next_method, kwargs=start.next_kwargs, timeout=start.timeout)


def end_coroutines_after(task: Any, work: Callable[[], Any]) -> Any:
    """Do a task's work. If it is async and is cut short, cancel its coroutines and let them clean up.

    Airflow does that itself from 3.4. Before, it leaves them suspended, to clean up after the lock is gone or never.
    """
    if AIRFLOW_VERSION >= (3, 4) or not task.is_async:
        return work()
    with asyncio.Runner():  # Its loop becomes the current one, which Airflow then uses.
        return work()


def sql_conn_id(task: Any) -> object:
    """The connection id of a common.sql operator, or ``None`` for any other operator."""
    # The class is known by its name, so that other tasks need not import it.
    if not any(base.__name__ == "BaseSQLOperator" for base in type(task).__mro__):
        return None
    selfcheck.require("sql")
    return getattr(task, task.conn_id_field)


def lend_sql_hook(task: Any, hook: object) -> Any:
    """Have a common.sql operator use this hook for a ``with`` block."""
    return shadowed(task, _hook=hook, get_db_hook=lambda: hook)
