"""``@task.mysql_lock``."""

from collections.abc import Callable, Sequence
from typing import Any

from airflow.sdk.bases.decorator import DecoratedOperator, task_decorator_factory

from airflow_provider_mysqllock._airflow.wrapping import check_overrides, is_factory
from airflow_provider_mysqllock._tasks.arguments import check_arguments
from airflow_provider_mysqllock.operators import MySqlLockOperator


class _MySqlLockDecoratedOperator(DecoratedOperator, MySqlLockOperator):
    custom_operator_name = "@task.mysql_lock"
    template_fields: Sequence[str] = MySqlLockOperator.template_fields
    template_fields_renderers = MySqlLockOperator.template_fields_renderers

    def __init__(self, *, python_callable: Callable[..., Any], op_args: Any, op_kwargs: Any, **kwargs: Any) -> None:
        call: dict[str, Any] = {"python_callable": python_callable, "op_args": op_args, "op_kwargs": op_kwargs}
        super().__init__(kwargs_to_upstream=call, **call, **kwargs)


def mysql_lock_task(
    python_callable: Callable[..., Any] | None = None, multiple_outputs: bool | None = None, **kwargs: Any
) -> Any:
    """Make a task that runs under a MySQL named lock. It takes the arguments of ``MySqlLockOperator``."""
    if python_callable is None:
        return lambda function: mysql_lock_task(function, multiple_outputs, **kwargs)
    if is_factory(python_callable):  # Calling it on a worker would build a task, and never run the function.
        raise TypeError("@task.mysql_lock takes a plain function. Write @locked(lock_name=...) above another @task.")
    decorator = task_decorator_factory(
        python_callable,
        multiple_outputs=multiple_outputs,
        decorated_operator_class=_MySqlLockDecoratedOperator,
        **kwargs,
    )
    return check_overrides(decorator, check_arguments)
