"""A connection whose user can do the waiting for an answer itself."""

from collections.abc import Callable

from airflow_provider_mysqllock._core.mysql.connection import Connection


class AwaitedConnection(Connection):
    """A socket's own timeout cannot tell a silent server from a thread that was kept from reading the answer."""

    await_answer: Callable[[], None] | None = None
    """Called between a request and the reading of its answer. Set it only while you have the connection's mutex."""

    def _write_bytes(self, data: bytes) -> None:
        super()._write_bytes(data)  # type: ignore[misc]
        if self.await_answer and not self.streaming:
            self.await_answer()
