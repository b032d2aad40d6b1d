"""The private parts of Airflow's operators that running one under a guard has to touch."""

import ast
import copy
import inspect
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from airflow.sdk import exceptions
from airflow.sdk.bases.decorator import DecoratedOperator
from airflow.sdk.definitions.mappedoperator import MappedOperator, OperatorPartial

__all__ = ["DecoratedOperator", "MappedOperator"]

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
        fields = self.template_fields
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
    base = type(factory)

    def finishing(method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, /, *args, **kwargs: finish(method(self, *args, **kwargs))

    methods = {name: finishing(getattr(base, name)) for name in ("__call__", "_expand") if name in dir(base)}
    if not isinstance(factory, OperatorPartial):  # One of those warns unless it is itself expanded.
        factory = copy.copy(factory)
        factory.kwargs = dict(factory.kwargs)
    factory.__class__ = type(base.__name__, (base,), {"__slots__": (), **methods})
    return factory


def parameters(cls: type) -> set[str]:
    """The names of the arguments that an operator class itself takes."""
    return getattr(vars(cls).get("__init__"), "_BaseOperatorMeta__param_names", set())


def known_arguments(task: Any) -> Mapping[str, Any]:
    """An operator's attributes, or those arguments of a mapped one that all its instances share."""
    return task.partial_kwargs if isinstance(task, MappedOperator) else vars(task)  # type: ignore[no-any-return]


def sql_conn_id(task: Any) -> object:
    """The connection id of a common.sql operator, or ``None`` for any other operator."""
    return getattr(task, task.conn_id_field, None) if hasattr(type(task), "conn_id_field") else None


def lend_sql_hook(task: Any, hook: object) -> Any:
    """Have a common.sql operator use this hook for a ``with`` block."""
    return shadowed(task, _hook=hook, get_db_hook=lambda: hook)
