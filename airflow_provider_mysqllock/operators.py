"""Operators that run under a MySQL named lock, and ``locked``, which makes any operator do so."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack, overload

from airflow.providers.standard.operators.python import PythonOperator
from airflow.sdk import BaseOperator, Context

from airflow_provider_mysqllock._airflow import wrapping
from airflow_provider_mysqllock._core.lock.options import DEFAULT_CONN_ID, LockOptions
from airflow_provider_mysqllock._tasks import refusals
from airflow_provider_mysqllock._tasks.arguments import (
    NOT_GIVEN,
    OPTIONS,
    LockArguments,
    check_arguments,
    renderable,
    with_defaults,
)
from airflow_provider_mysqllock._tasks.guards import Guarded, guard_task
from airflow_provider_mysqllock._values.parsing import Seconds

__all__ = ["MySqlLockMixin", "MySqlLockOperator", "locked"]


_MIXIN_FIELDS = ("lock_name", "mysql_conn_id")
_LOCKED_FIELDS = ("mysql_lock_name", "mysql_lock_conn_id")  # An operator may have a mysql_conn_id of its own.
_NO_TASK: Any = object()


@dataclass(frozen=True)
class _TakeLock:
    """The guard of a locked task. ``fields`` are the task's attributes with the name and the connection id."""

    options: LockOptions
    fields: tuple[str, str]

    def __call__[T](self, task: Any, context: Context, work: Callable[[], T]) -> T:
        # Imported here so that parsing a DAG does not load the MySQL driver.
        from airflow_provider_mysqllock._tasks.locking import run_locked

        name, conn_id = (getattr(task, field) for field in self.fields)
        return run_locked(task, context, work, name=name, conn_id=conn_id, options=self.options)


class MySqlLockMixin(Guarded, BaseOperator, mixin=True):
    """Makes an operator class run under a MySQL named lock: ``class Export(MySqlLockMixin, BashOperator)``.

    If the operator defers or is rescheduled, it stays on its worker instead, and keeps the lock.

    :param lock_name: a name or a list of names. Templated.
    :param lock_timeout: how long to wait for the lock before ``on_busy`` applies. ``None`` or negative: no limit.
        Default: 0.
    :param on_busy: ``"skip"``, ``"fail"`` or ``"wait"``, when the lock is still busy after that. Default: skip if
        another run can stand in for this one, and wait if the task has work of its own, as in a backfill.
    :param max_holders: how many may hold the name at once, from 1 to 128. ``None`` makes a reader, which shares the
        name with any number of others. Default: 1, which excludes everyone else.
    :param mysql_conn_id: an ordinary MySQL connection. Templated.
    :param lease: how long a vanished holder keeps the lock. Default: ``[mysqllock] lease``.
    :param deferrable: wait in the triggerer instead of on a worker. Default: ``[operators] default_deferrable``.
    """

    _name_fields = _MIXIN_FIELDS
    _must_stay = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for base in cls.__mro__:
            if issubclass(base, MySqlLockMixin) or "__init__" not in vars(base):
                continue
            if shared := inspect.signature(vars(base)["__init__"]).parameters.keys() & {"lock_name", *OPTIONS}:
                raise TypeError(
                    f"{cls.__name__} cannot mix in MySqlLockMixin: {base.__name__} has an argument "
                    f"{min(shared)!r} of its own. Use locked(), which keeps the two apart."
                )
        own = [cls.template_fields] if isinstance(cls.template_fields, str) else cls.template_fields
        cls.template_fields = tuple(dict.fromkeys((*own, *_MIXIN_FIELDS)))

    # Airflow fills in from `default_args`, and lets `partial()` take, only the arguments that a signature names.
    def __init__(
        self,
        *,
        lock_name: Any,
        lock_timeout: Seconds | None = NOT_GIVEN,
        on_busy: str | None = NOT_GIVEN,
        mysql_conn_id: str = DEFAULT_CONN_ID,
        lease: Seconds | None = NOT_GIVEN,
        deferrable: bool | None = NOT_GIVEN,
        max_holders: int | None = NOT_GIVEN,
        **kwargs: Any,
    ) -> None:
        guard = _TakeLock(check_arguments(locals()), _MIXIN_FIELDS)
        super().__init__(**kwargs)
        self.lock_name = renderable(lock_name)
        self.mysql_conn_id = mysql_conn_id
        self._guards = (*self._guards, guard)
        refusals.check(self)

    @classmethod
    def partial(cls, **kwargs: Any) -> Any:
        check_arguments(kwargs)
        if "start_from_trigger" in kwargs:  # The work would begin in the triggerer, without the lock.
            kwargs["start_from_trigger"] = False
        return super().partial(**kwargs)


class MySqlLockOperator(MySqlLockMixin, PythonOperator):
    """Call a Python callable while holding a MySQL named lock.

    It takes the arguments of :class:`MySqlLockMixin` and all those of ``PythonOperator``.
    """


@overload
def locked[T](task: T, /, *, lock_name: Any, **options: Unpack[LockArguments]) -> T: ...
@overload
def locked[T](*, lock_name: Any, **options: Unpack[LockArguments]) -> Callable[[T], T]: ...
def locked(task: Any = _NO_TASK, /, *, lock_name: Any, **options: Unpack[LockArguments]) -> Any:
    """Make a task run under a MySQL named lock. The options are those of :class:`MySqlLockMixin`.

    .. code-block:: python

        locked(BashOperator(task_id="export", bash_command="export.sh"), lock_name="exports")

        @locked(lock_name="models")
        @task.virtualenv(requirements=["torch"])
        def train(): ...

    :param task: an operator, a mapped operator or the result of calling a ``@task`` function, which is changed
        in place and returned; or a ``@task`` function, of which a locked copy is returned.
    :raises ValueError: its work cannot be kept on the worker, or it has a lock already.
    """
    if unknown := options.keys() - OPTIONS:
        raise TypeError(f"locked() has no option {min(unknown)!r}. It takes lock_name, {', '.join(sorted(OPTIONS))}.")
    arguments = {"lock_name": lock_name, **options}
    if task is _NO_TASK:
        check_arguments(arguments)
        return partial(_lock, arguments)
    return _lock(arguments, task)


def _lock(arguments: dict[str, Any], target: Any) -> Any:
    task = wrapping.operator_of(target)
    if not isinstance(task, BaseOperator | wrapping.MappedOperator):
        if wrapping.is_factory(task):
            return wrapping.after_building(task, partial(_lock, arguments))
        raise TypeError(
            f"locked() takes an operator or a @task function, not {target!r:.80}. Write @locked above @task; "
            "for several tasks, use MySqlLockTaskGroup."
        )
    name_field, conn_id_field = _LOCKED_FIELDS
    if name_field in task.template_fields or MySqlLockMixin in task.operator_class.__mro__:
        raise ValueError(f"Task {task.task_id!r} has a lock already. For several, give lock_name a list of names.")
    arguments = with_defaults(arguments, task.get_dag(), task.task_group)
    guard = _TakeLock(check_arguments(arguments), _LOCKED_FIELDS)
    fields = {name_field: arguments["lock_name"], conn_id_field: arguments["mysql_conn_id"]}
    # The guard goes innermost, so that a member of a locked group joins the group before it takes its own lock.
    guard_task(task, guard, must_stay=True, innermost=True, fields=fields)
    return target
