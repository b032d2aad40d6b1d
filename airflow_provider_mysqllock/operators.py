"""Operators that run under a MySQL named lock."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from airflow.providers.standard.operators.python import PythonOperator
from airflow.sdk import Context

from airflow_provider_mysqllock._arguments import check_arguments
from airflow_provider_mysqllock._core.options import DEFAULT_CONN_ID, Seconds

__all__ = ["MySqlLockOperator"]


class MySqlLockOperator(PythonOperator):
    """Call a Python callable while holding a MySQL named lock. It takes all that ``PythonOperator`` does.

    :param lock_name: a name or a list of names. Templated.
    :param lock_timeout: how long to wait for the lock. ``None`` or negative: no limit.
    :param on_busy: ``"skip"`` or ``"fail"``, when the lock is still busy after that.
    :param mysql_conn_id: an ordinary MySQL connection. Templated.
    :param lease: how long a vanished holder keeps the lock. Default: ``[mysqllock] lease``.
    """

    # Last, so that a name can use the rendered arguments: "customer.{{ task.op_kwargs.customer }}".
    template_fields: Sequence[str] = (*PythonOperator.template_fields, "lock_name", "mysql_conn_id")

    def __init__(
        self,
        *,
        lock_name: Any,
        lock_timeout: Seconds | None = 0,
        on_busy: str = "skip",
        mysql_conn_id: str = DEFAULT_CONN_ID,
        lease: Seconds | None = None,
        **kwargs: Any,
    ) -> None:
        self._lock_options = check_arguments(locals())
        super().__init__(**kwargs)
        self.lock_name = lock_name
        self.mysql_conn_id = mysql_conn_id

    @classmethod
    def partial(cls, **kwargs: Any) -> Any:
        check_arguments(kwargs)
        return super().partial(**kwargs)

    def execute(self, context: Context) -> Any:
        # Here, so that parsing a DAG loads no driver.
        from airflow_provider_mysqllock._guard import run_locked

        work = partial(super().execute, context)
        return run_locked(
            self, context, work, name=self.lock_name, conn_id=self.mysql_conn_id, options=self._lock_options
        )
