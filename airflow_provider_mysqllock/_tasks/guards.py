"""Send an operator's ``execute``, and every resume after a deferral, through guards."""

from collections.abc import Callable, Mapping
from functools import cache, partial, wraps
from typing import Any

from airflow.sdk import BaseOperator, Context, XComArg

from airflow_provider_mysqllock._airflow import selfcheck, wrapping
from airflow_provider_mysqllock._airflow.wrapping import MappedOperator
from airflow_provider_mysqllock._tasks import refusals
from airflow_provider_mysqllock.links import LOCK_LINKS

Guard = Callable[[Any, Context, Callable[[], Any]], Any]
"""Called with the rendered task, its context and its work. It is copied and pickled with the task."""


class Guarded(wrapping.NameTemplates):
    """An operator with guards.

    The ``execute`` of every subclass is wrapped. The guards run around the first that is called, and not again when
    that calls ``super().execute``.
    """

    _guards: tuple[Guard, ...] = ()
    """The guards, the outermost first."""
    _must_stay = False
    """Whether the task has a lock of its own, which ends if the task leaves its worker."""
    _lock_wait: Mapping[str, Any] | None = None
    """What the task was resumed with, if it had deferred to wait for its lock."""
    _inside_guards = False

    def __init_subclass__(cls, *, mixin: bool = False, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if mixin:  # Attributes set on a mixin would hide those of the operator that it is mixed with.
            return
        operator: Any = cls
        operator.execute = _guarded_execute(_method(cls, "execute"))
        operator.resume_execution = _guarded_resume(_method(cls, "resume_execution"))
        # A task that started in the triggerer would begin its work before any guard had run.
        operator.start_from_trigger = wrapping.AlwaysFalse()
        operator.operator_extra_links = _with_lock_links(operator.operator_extra_links)

    def _through_guards(self: Any, context: Context, work: Callable[[], Any]) -> Any:
        selfcheck.require("running")
        work = partial(wrapping.end_coroutines_after, self, work)
        if self._must_stay:
            # Imported here so that parsing a DAG does not load what runs triggers.
            from airflow_provider_mysqllock._tasks.stay import stay_on_worker

            # This goes inside the guards, so a guard that waits for its lock can still leave the worker.
            work = _no_on_kill_before(self, partial(stay_on_worker, self, context, work))
        for guard in reversed(self._guards):
            work = partial(guard, self, context, work)
        with wrapping.shadowed(self, _inside_guards=True):
            return work()


def _no_on_kill_before(task: Any, work: Callable[[], Any]) -> Callable[[], Any]:
    """Turn ``on_kill`` off until the work begins.

    Airflow also calls it on a task that is only waiting. One that stops a remote job by name would then stop the job
    of the lock's holder.
    """
    on_kill, task.on_kill = task.on_kill, lambda: None

    def begin() -> Any:
        task.on_kill = on_kill
        return work()

    return begin


def _method(cls: Any, name: str) -> Callable[..., Any]:
    """The class's own method of that name, or else one that calls the next in the instance's resolution order."""

    @wraps(getattr(cls, name))
    def inherited(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(cls, self), name)(*args, **kwargs)

    return vars(cls).get(name, inherited)  # type: ignore[no-any-return]


def _guarded_execute(execute: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(execute)
    def guarded(self: Guarded, *args: Any, **kwargs: Any) -> Any:
        # The arguments are passed on as they came, because some operators take the context only by keyword.
        context: Any = args[0] if args else kwargs.get("context")
        work = partial(execute, self, *args, **kwargs)
        if self._inside_guards:
            return work()
        return self._through_guards(context, partial(wrapping.execute_or_defer, self, work))

    return guarded


def _guarded_resume(resume: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(resume)
    def guarded(self: Any, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        work = partial(resume, self, next_method, next_kwargs, context)
        if self._inside_guards:
            return work()
        if next_method == wrapping.RESUME:
            with wrapping.shadowed(self, _lock_wait=next_kwargs):
                return self.execute(context=context)
        if next_method == wrapping.TRIGGER_FAILED and self._must_stay:
            # The trigger was the lock's. Neither a busy lock nor a sensor's soft_fail may turn that into a skip.
            return BaseOperator.resume_execution(self, next_method, next_kwargs, context)
        return self._through_guards(context, work)

    return guarded


def _with_lock_links(links: Any) -> Any:
    if isinstance(links, property):
        return property(lambda task: _with_lock_links(links.__get__(task)), links.fset)
    return (*(link for link in links if link not in LOCK_LINKS), *LOCK_LINKS)


class _GuardedMapped:
    """A mapped operator with guards. Airflow makes the real operator when an instance runs, and it gets them then."""

    __slots__ = ()
    _pending: tuple[tuple[Guard, dict[str, Any]], ...] = ()

    def unmap(self, *args: Any, **kwargs: Any) -> BaseOperator:
        task: BaseOperator = super().unmap(*args, **kwargs)  # type: ignore[misc]
        for guard, how in self._pending:
            _attach(task, guard, **how)
        return task


@cache
def _guarded_class(base: type) -> type:
    """A subclass with guards. It keeps the base's name, so that the UI, policies and links see the same operator."""
    mixins: tuple[type, ...] = (Guarded,)
    if issubclass(base, MappedOperator):
        mixins = (_GuardedMapped,)
    elif issubclass(base, wrapping.DecoratedOperator):
        mixins = (Guarded, wrapping.ShippedSource)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        # Pickle finds a class by its name, which would give the base without guards.
        return _blank, (base,), self.__getstate__()

    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    return type(base)(base.__name__, (*mixins, base), {**names, "__slots__": (), "__reduce_ex__": reduce})


def _blank(base: type) -> object:
    return object.__new__(_guarded_class(base))


def is_locked(task: BaseOperator | MappedOperator) -> bool:
    """Whether the task works under a lock: one of its own, or that of a group that it is a member of."""
    if isinstance(task, Guarded):
        return bool(task._guards)
    # A mapped operator gets its guards when it runs: those that were added to it, and those of its class.
    operator_class: Any = task.operator_class
    return isinstance(task, _GuardedMapped) or (issubclass(operator_class, Guarded) and operator_class._must_stay)


def guard_task[Task: BaseOperator | MappedOperator](
    task: Task, guard: Guard, *, must_stay: bool, innermost: bool = False, fields: Mapping[str, Any] = {}
) -> Task:
    """Put a guard around an operator or a mapped operator, in place.

    :param must_stay: keep the task on its worker until its work is done, and refuse one that cannot be kept there.
    :param innermost: put it inside the guards that the task has, instead of around them.
    :param fields: template fields to add, for the guard to read from the task. An XComArg makes a dependency.
    """
    if must_stay:
        refusals.check(task)
    if isinstance(task, BaseOperator):
        _attach(task, guard, must_stay=must_stay, innermost=innermost, fields=fields)
    else:
        mapped: Any = task
        if not isinstance(mapped, _GuardedMapped):
            mapped.__class__ = _guarded_class(mapped.__class__)
        wrapping.start_on_worker(mapped)
        mapped._pending += ((guard, {"must_stay": must_stay, "innermost": innermost, "fields": fields}),)
        mapped.template_fields = (*mapped.template_fields, *fields)
        mapped.operator_extra_links = _with_lock_links(mapped.operator_extra_links)
    for value in fields.values():
        XComArg.apply_upstream_relationship(task, value)
    return task


def _attach(task: Any, guard: Guard, *, must_stay: bool, innermost: bool, fields: Mapping[str, Any]) -> None:
    own = vars(task)
    if not isinstance(task, Guarded):
        if "execute" in own:
            raise ValueError(
                f"Task {task.task_id!r} cannot be locked: its execute was replaced on the object, so it would run "
                "without the lock. Override execute in a subclass."
            )
        object.__setattr__(task, "__class__", _guarded_class(task.__class__))
    if "operator_extra_links" in own:
        own["operator_extra_links"] = _with_lock_links(own["operator_extra_links"])
    own.update(
        fields,
        template_fields=(*task.template_fields, *fields),
        _name_fields=(*task._name_fields, *fields),
        _guards=(*task._guards, guard) if innermost else (guard, *task._guards),
        _must_stay=must_stay or task._must_stay,
    )
