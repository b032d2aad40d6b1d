"""The private parts of Airflow's operators that running one under a guard has to touch."""

import ast
import inspect
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from airflow.sdk import exceptions
from airflow.sdk.bases.decorator import DecoratedOperator
from airflow.sdk.definitions.mappedoperator import MappedOperator, OperatorPartial

__all__ = ["DecoratedOperator", "MappedOperator"]

_PARAMETERS = "_BaseOperatorMeta__param_names"

RESUME = "resume_lock_wait"
"""The method named by a task that defers to wait for its lock. Its work has not begun."""
TRIGGER_FAILED = "__fail__"
"""The method with which Airflow resumes a task whose trigger raised."""

LEAVING: dict[type[BaseException], str] = {
    getattr(exceptions, name): verb
    for name, verb in {
        "TaskDeferred": "defer",
        "TaskAwaitingInput": "wait for input",
        "AirflowRescheduleException": "be rescheduled",
        "DagRunTriggerException": "trigger a DAG run",
    }.items()
    if hasattr(exceptions, name)
}
"""The exceptions with which a task leaves ``execute`` while its work goes on."""


@contextmanager
def shadowed(task: object, **attributes: object) -> Iterator[None]:
    """Give an object other attributes for a while."""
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
    """Renders ``_name_fields`` last, so that they can use the others, and never takes one for a template file."""

    _name_fields: tuple[str, ...] = ()

    def _other_fields(self, fields: Iterable[str]) -> list[str]:
        return [field for field in fields if field not in self._name_fields]

    def resolve_template_files(self: Any) -> None:
        fields = self.template_fields  # Not shadowed(), which is slow for something done to every parsed task.
        vars(self)["template_fields"] = self._other_fields(fields)
        try:
            super().resolve_template_files()  # type: ignore[misc]
        finally:
            vars(self)["template_fields"] = fields

    def _do_render_template_fields(
        self, parent: Any, template_fields: Iterable[str], *args: Any, **kwargs: Any
    ) -> None:
        render = super()._do_render_template_fields  # type: ignore[misc]
        if parent is not self:
            render(parent, template_fields, *args, **kwargs)
            return
        render(self, self._other_fields(template_fields), *args, **kwargs)
        with shadowed(self, template_ext=()):
            render(self, self._name_fields, *args, **kwargs)


class ShippedSource:
    """For ``@task.virtualenv`` and its kind, which send the function's source to another interpreter."""

    def get_python_source(self: Any) -> str:
        """Leave out the decorators above ``@task``. They act on the task, and ``locked`` may go by any name."""
        source: str = super().get_python_source()  # type: ignore[misc]
        written = inspect.getsource(self.python_callable)
        marks = list(map(ast.unparse, _decorators(f"if 1:\n{textwrap.indent(written, ' ')}")))
        task_mark = re.compile(rf"{re.escape(self.custom_operator_name.lstrip('@'))}(\(|$)")
        above = marks[: next((at for at, mark in enumerate(marks) if task_mark.match(mark)), 0)]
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
    return isinstance(value, OperatorPartial) or getattr(value, "_airflow_is_task_decorator", False) is True


def after_building(factory: Any, finish: Callable[[Any], Any]) -> Any:
    """A factory like this one that passes what it makes through ``finish``, after ``.override()`` too."""
    if isinstance(factory, OperatorPartial):  # It has slots, and warns unless it is itself expanded.
        base: Any = type(factory)
        methods = {"__slots__": (), "_expand": lambda *args, **kwargs: finish(base._expand(*args, **kwargs))}
        factory.__class__ = type(base.__name__, (base,), methods)
        return factory
    finished = object.__new__(_finishing_class(factory.__class__))
    finishers = (*getattr(factory, "_finishers", ()), finish)
    vars(finished).update(vars(factory), kwargs=dict(factory.kwargs), _finishers=finishers)
    return finished


@cache
def _finishing_class(base: Any) -> Any:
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


def parameters(cls: type) -> set[str]:
    """The names of the arguments that an operator class itself takes."""
    return getattr(vars(cls).get("__init__"), _PARAMETERS, set())


def initialise(base_init: Any, arguments: dict[str, Any]) -> None:
    """Call an operator's ``super().__init__`` without merging the DAG's defaults and params once more.

    Airflow does that for each ``__init__`` on the way up, at a fifth of the cost of a whole task.
    """
    if (names := getattr(base_init, _PARAMETERS, None)) is None:
        base_init(**arguments)
    else:
        defaults = arguments.get("default_args", {})
        base_init.__wrapped__(base_init.__self__, **{key: defaults[key] for key in names & defaults.keys()} | arguments)


def known_arguments(task: Any) -> Mapping[str, Any]:
    """An operator's attributes, or those arguments of a mapped one that all its instances share."""
    return task.partial_kwargs if isinstance(task, MappedOperator) else vars(task)


def sql_conn_id(task: Any) -> object:
    """The connection id of a common.sql operator, or ``None`` for any other operator."""
    return getattr(task, task.conn_id_field, None) if hasattr(type(task), "conn_id_field") else None


def lend_sql_hook(task: Any, hook: object) -> Any:
    """Have a common.sql operator use this hook for a ``with`` block."""
    return shadowed(task, _hook=hook, get_db_hook=lambda: hook)
