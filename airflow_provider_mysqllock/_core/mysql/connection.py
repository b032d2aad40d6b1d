"""One connection to MySQL, which threads use one at a time.

This is the only module that reaches into PyMySQL's private parts.
"""

import os
import socket
import struct
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import pymysql
from pymysql.constants import CLIENT, COMMAND, SERVER_STATUS
from pymysql.protocol import MysqlPacket

from airflow_provider_mysqllock._core.mysql.endpoint import Endpoint
from airflow_provider_mysqllock._core.process import forks
from airflow_provider_mysqllock.errors import LockError

T = TypeVar("T")

# Unlike a ping, neither of these resets ROW_COUNT(). The second closes a prepared statement that does not
# exist, which the server does not answer.
_HEARTBEAT = struct.pack("<iB", 1, COMMAND.COM_STATISTICS)
_UNANSWERED_HEARTBEAT = struct.pack("<iBI", 5, COMMAND.COM_STMT_CLOSE, 0)


def has_code(error: BaseException, *codes: int) -> bool:
    return isinstance(error, pymysql.Error) and bool(error.args) and error.args[0] in codes


def _stream_was_cut() -> None:
    raise LockError(
        "This streaming cursor's rows were dropped, because its session was used for something else or closed. "
        "Read them all first, or use a buffered cursor."
    )


class Connection(pymysql.connections.Connection):
    """A connection that never reconnects, and whose session lasts until :meth:`hang_up`.

    :param answer_timeout: how long our own statements wait for an answer.
    :param labels: connection attributes, which tell other sessions who this is.
    """

    _sock: socket.socket | None
    _result: Any
    _connect_attrs: dict[str, str]
    _read_timeout: float | None
    _write_timeout: float | None
    server_capabilities: int
    server_status: int
    server_version: str

    def __init__(
        self, endpoint: Endpoint, *, answer_timeout: float, labels: Mapping[str, str] = {}, **args: Any
    ) -> None:
        self.mutex = threading.RLock()
        self.fault: str | None = None
        """Why nothing more can be sent."""
        self.in_statement = False
        self.answer_timeout = answer_timeout
        self._tls_required = endpoint.tls_required
        # The handshake has no timeout of its own, and a silent server would hang it.
        args = {**endpoint.driver_args, **args}
        timeout = args["connect_timeout"]
        super().__init__(
            **args,
            client_flag=CLIENT.MULTI_STATEMENTS,  # As mysqlclient does.
            read_timeout=timeout,
            write_timeout=timeout,
            program_name="mysqllock",
            defer_connect=True,
        )
        self._connect_attrs.update(labels)
        try:
            self.connect()
        except pymysql.Error as error:
            raise LockError(f"Cannot connect to MySQL with connection {endpoint.conn_id!r}: {error}") from None
        assert self._sock
        self._read_timeout = self._write_timeout = None
        self.mariadb = "mariadb" in self.server_version.lower()
        self.greeting_id: int = self.thread_id()  # type: ignore[no-untyped-call]
        """The id that KILL takes. Behind a proxy it differs from CONNECTION_ID()."""
        self.encrypted = bool(self.ssl)
        # PyMySQL closes its socket when a read is interrupted. That would free the lock while the work is
        # still unwinding, so this copy keeps the session open.
        self.socket = socket.socket(fileno=os.dup(self._sock.fileno()))
        forks.on_fork(self, Connection._disown)

    def _request_authentication(self) -> None:
        if self.ssl and not self.server_capabilities & CLIENT.SSL:
            # PyMySQL would carry on in plain text, whatever was asked for.
            if self._tls_required:
                raise pymysql.OperationalError(2026, "TLS is required, and the server does not offer it")
            self.ssl = False
            self.client_flag &= ~CLIENT.SSL
        super()._request_authentication()  # type: ignore[misc]

    def _read_packet(self, packet_type: type[MysqlPacket] = MysqlPacket) -> MysqlPacket:
        with self.mutex:  # A streaming cursor reads its rows outside call().
            return super()._read_packet(packet_type)  # type: ignore[no-untyped-call,no-any-return]

    def _execute_command(self, command: int, sql: str | bytes) -> None:
        self._cut_stream()
        super()._execute_command(command, sql)  # type: ignore[misc]

    def _cut_stream(self) -> None:
        """PyMySQL drops a stream's unread rows at the next statement, and its reader would see a normal end."""
        if self._result is not None and self._result.unbuffered_active:
            self._result._read_rowdata_packet_unbuffered = _stream_was_cut

    @property
    def result(self) -> Any:
        return self._result

    @property
    def streaming(self) -> bool:
        """Whether part of an answer is still unread."""
        result = self._result
        return result is not None and bool(result.unbuffered_active or result.has_next)

    @property
    def in_transaction(self) -> bool:
        """As of the last answer that had no rows: PyMySQL keeps no other's status."""
        return bool(self.server_status & SERVER_STATUS.SERVER_STATUS_IN_TRANS)

    def call(self, exchange: Callable[..., T], *args: Any, timeout: float | None = None) -> T:
        """Run one request and its answer, in turn. If that is cut short, the connection is not used again."""
        with self.mutex:
            if self.fault or not self.open:
                raise pymysql.OperationalError(2006, f"The MySQL session {self.fault or 'has ended'}")
            self._read_timeout = self._write_timeout = timeout
            self.in_statement = True
            try:
                answer = exchange(*args)
            except pymysql.Error as error:
                if self.open:
                    self.in_statement = False
                else:
                    silent = isinstance(error.__context__, TimeoutError)
                    self.fault = self.fault or ("stopped answering" if silent else "was closed")
                raise
            except BaseException:
                self.fault = self.fault or "was interrupted in the middle of a statement"
                raise
            self.in_statement = False
            return answer

    def rows(self, sql: str, timeout: float | None = None) -> tuple[tuple[Any, ...], ...]:
        """Run a statement of our own. Rows are tuples, whatever cursor class the user chose."""
        with self.mutex:
            self.call(self.query, sql, timeout=timeout or self.answer_timeout)
            return self._result.rows or ()

    def select(self, columns: str, timeout: float | None = None) -> tuple[Any, ...]:
        # Without LIMIT, sql_select_limit=0 would give no row and take no lock.
        return self.rows(f"SELECT {columns} LIMIT 1", timeout)[0]

    def answers(self, columns: str) -> list[int | None]:
        """Like :meth:`select`, for integers. Skipping the columns' descriptions halves the cost of a lock."""
        return self.call(self._read_integers, f"SELECT {columns} LIMIT 1", timeout=self.answer_timeout)

    def _read_integers(self, sql: str) -> list[int | None]:
        driver: Any = super()
        self._execute_command(COMMAND.COM_QUERY, sql)
        count = driver._read_packet().read_length_encoded_integer()
        *_, row, _ = [driver._read_packet() for _ in range(count + 3)]  # Descriptions, an end mark, the row, another.
        return [None if (value := row.read_length_coded_string()) is None else int(value) for _ in range(count)]

    def read_insert_id(self, sql: bytes, statements: int) -> int:
        """Send statements that give no rows, and parse only the first answer. For :meth:`call`."""
        self._execute_command(COMMAND.COM_QUERY, sql)
        read: Any = super()._read_packet
        first, *_ = [read() for _ in range(statements)]
        first.advance(1)
        first.read_length_encoded_integer()  # The affected rows.
        return int(first.read_length_encoded_integer())

    def heartbeat(self, timeout: float) -> None:
        """Restart the server's idle clock without touching the last result or the transaction."""
        self.call(self._heartbeat, timeout=timeout)
        self._read_timeout = self._write_timeout = None

    def _heartbeat(self) -> None:
        conn: Any = self
        if self.streaming:
            # The server may have sent its last row long ago and be idle, while the reader is far behind.
            conn._write_bytes(_UNANSWERED_HEARTBEAT)
        else:
            conn._write_bytes(_HEARTBEAT)
            conn._next_seq_id = 1
            conn._read_packet()

    def sever(self, fault: str) -> None:
        """Stop using the connection and wake a thread that reads it. The server is not told."""
        self.fault = self.fault or fault
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RD)

    def hang_up(self) -> None:
        """End the session, even if another process has a copy of its socket."""
        if self.mutex.acquire(blocking=False):
            try:
                if not self.fault and self.open:
                    self._write_timeout = 1
                    self.close()
            finally:
                self.mutex.release()
        self.fault = self.fault or "was closed"
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        with self.mutex:
            self._drop_socket()

    def _drop_socket(self) -> None:
        self._force_close()  # type: ignore[attr-defined]
        self._let_go_of_socket()

    def _let_go_of_socket(self) -> None:
        self._cut_stream()
        if self._result is not None:  # Or a streaming cursor would go on reading when it is collected.
            self._result.unbuffered_active = self._result.has_next = False
        self.socket.close()

    def _disown(self) -> None:
        """In a forked child: let go of the session without a word to the server."""
        self.mutex = threading.RLock()
        self.fault = "belongs to the parent process"
        if self._sock:
            # Closing PyMySQL's reader could wait for ever on a lock that another thread held at the fork.
            forks.blank(self._sock.fileno())
        self._let_go_of_socket()
