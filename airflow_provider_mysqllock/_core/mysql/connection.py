"""One connection to MySQL, which threads use one at a time.

This is the only module that reaches into PyMySQL's private parts.
"""

import os
import re
import socket
import ssl
import struct
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from importlib.metadata import version
from typing import Any

import pymysql
from pymysql import converters
from pymysql.constants import CLIENT, COMMAND, SERVER_STATUS
from pymysql.protocol import MysqlPacket

from airflow_provider_mysqllock._core.mysql.endpoint import Endpoint, safe_charset
from airflow_provider_mysqllock._core.process import forks
from airflow_provider_mysqllock._core.process.mutex import Mutex
from airflow_provider_mysqllock.errors import LockError

# Every part of PyMySQL that we use and that it does not document, by where it can be checked for.
_DRIVER_METHODS = (
    "_execute_command",
    "_force_close",
    "_read_ok_packet",
    "_read_packet",
    "_read_query_result",
    "_request_authentication",
    "_write_bytes",
    "escape",
)
_DRIVER_FIELDS = ("_connect_attrs", "_read_timeout", "_result", "_sock", "_write_timeout", "client_flag", "encoders")
_DRIVER_HANDSHAKE_FIELDS = ("_next_seq_id", "server_capabilities", "server_version", "ssl")
_DRIVER_RESULT_PARTS = (
    "_finish_unbuffered_query",
    "_read_rowdata_packet_unbuffered",
    "has_next",
    "message",
    "server_status",
    "unbuffered_active",
)

_UNSUPPORTED_SERVER = re.compile("TiDB|Vitess|PlanetScale", re.I)

# A proxy answers a ping itself, so a heartbeat has to be a statement. This one alone changes neither ROW_COUNT() nor
# FOUND_ROWS() nor the warnings, and it opens no transaction.
_NO_OP = "GET DIAGNOSTICS @mysqllock=NUMBER"

# With session tracking, the server adds notices to its next answer that has no rows. Each name in a notice follows
# its length. The state of the transaction is eight letters, of which the fifth stands for a write.
_TRACK_TRANSACTION = "session_track_transaction_info='STATE'"
_SETTING_NOTICE = re.compile(rb"\x0cwait_timeout|\x11net_write_timeout|\x14character_set_client|_transaction_timeout")
_TRANSACTION_NOTICE = re.compile(rb"\x05\x09\x08[TI_][r_][R_][w_]([W_])")
# Inside a transaction, MariaDB uses these instead of wait_timeout unless they are 0.
_MARIADB_TIMEOUTS = ("idle_transaction_timeout", "idle_readonly_transaction_timeout", "idle_write_transaction_timeout")


def has_code(error: BaseException, *codes: int) -> bool:
    return isinstance(error, pymysql.Error) and bool(error.args) and error.args[0] in codes


def _require(part: object, names: Iterable[str]) -> None:
    """Fail if PyMySQL has renamed something. Otherwise a timeout or an override would silently have no effect."""
    for name in names:
        if not hasattr(part, name):
            raise LockError(
                f"PyMySQL {version('PyMySQL')} is not supported: it has no {name!r}, and locks are not safe without "
                "it. Install a version of PyMySQL that airflow-provider-mysqllock allows."
            )


def _stream_was_cut() -> None:
    raise LockError(
        "This streaming cursor's rows were dropped, because its session was used for something else or closed. "
        "Read them all first, or use a buffered cursor."
    )


def _forget_tls_errors() -> None:
    """Empty this thread's queue of OpenSSL errors.

    If a signal handler raises just as a read meets the end of a connection, Python leaves that error in the queue. The
    thread's next read on any TLS connection then takes it for its own. A cipher list that is refused empties the queue.
    """
    with suppress(ssl.SSLError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("none")


class Connection(pymysql.connections.Connection):
    """A connection that never reconnects, and whose session lasts until :meth:`hang_up`.

    :param answer_timeout: how long our own statements wait for an answer.
    :param labels: connection attributes, which tell other sessions who this is.
    """

    _sock: socket.socket | None
    _result: Any
    _next_seq_id: int
    _connect_attrs: dict[str, str]
    _read_timeout: float | None
    _write_timeout: float | None
    server_capabilities: int
    server_status: int
    server_version: str
    await_answer: Callable[[], None] | None = None
    """Called between a request and the reading of its answer. Set it only while you have the mutex.

    A socket's own timeout cannot tell a silent server from a thread that was kept from reading the answer.
    """

    def __init__(
        self, endpoint: Endpoint, *, answer_timeout: float, labels: Mapping[str, str] = {}, **args: Any
    ) -> None:
        self.mutex = Mutex()
        self.fault: str | None = None
        """Why nothing more can be sent."""
        self.in_statement = False
        self.answer_timeout = answer_timeout
        self.last_error: str | None = None
        """The message of the server's last error, wherever in an answer it came. Whoever acts on it clears it."""
        self.transaction_wrote: bool | None = None
        """As of :meth:`refresh_status`. ``None`` if the server's notices do not reach us, as behind a proxy."""
        self._pinned_wait_timeout: int | None = None
        self._settings_changed = False
        self._unread_heartbeats = 0
        self._tls_required = endpoint.tls_required
        # The handshake has no timeout of its own, and a silent server would hang it.
        args = {**endpoint.driver_args, **args}
        timeout = args["connect_timeout"]
        _require(pymysql.connections.Connection, _DRIVER_METHODS)
        _require(pymysql.connections.MySQLResult(self), _DRIVER_RESULT_PARTS)
        super().__init__(
            **args,
            client_flag=CLIENT.MULTI_STATEMENTS | CLIENT.SESSION_TRACK,  # mysqlclient allows several statements too.
            read_timeout=timeout,
            write_timeout=timeout,
            program_name="mysqllock",
            defer_connect=True,
        )
        _require(self, _DRIVER_FIELDS)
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
        _require(self, _DRIVER_HANDSHAKE_FIELDS)
        if product := _UNSUPPORTED_SERVER.search(self.server_version):
            raise pymysql.NotSupportedError(
                f"the server is {product[0]} ({self.server_version}), whose named locks do not work as MySQL's do. "
                "Keep the locks on a MySQL or MariaDB server."
            )
        if self.ssl and not self.server_capabilities & CLIENT.SSL:
            # PyMySQL would carry on in plain text, whatever was asked for.
            if self._tls_required:
                raise pymysql.OperationalError(2026, "TLS is required, and the server does not offer it")
            self.ssl = False
            self.client_flag &= ~CLIENT.SSL
        super()._request_authentication()  # type: ignore[misc]

    def set_character_set(self, charset: str, collation: str | None = None) -> None:
        safe = safe_charset(charset)
        super().set_character_set(safe, collation if safe == charset.lower() else None)

    def escape(self, obj: Any, mapping: Any = None) -> str:
        # For text inside a list, or made by str(), PyMySQL would use backslashes even under NO_BACKSLASH_ESCAPES.
        quote: Callable[..., str] = super().escape
        if self.server_status & SERVER_STATUS.SERVER_STATUS_NO_BACKSLASH_ESCAPES:
            as_text = {str: lambda value, _: quote(str(value)), bytes: lambda value, _: quote(value)}
            mapping = {**(mapping or converters.encoders), **as_text}
        return quote(obj, mapping)

    def _write_bytes(self, data: bytes) -> None:
        super()._write_bytes(data)  # type: ignore[misc]
        if self.await_answer and not self.streaming:
            self.await_answer()

    def _read_packet(self, packet_type: type[MysqlPacket] = MysqlPacket) -> MysqlPacket:
        with self.mutex:  # A streaming cursor reads its rows outside call().
            try:
                return super()._read_packet(packet_type)  # type: ignore[no-untyped-call,no-any-return]
            except pymysql.Error as error:
                self.last_error = str(error.args[-1])
                raise
            except BaseException:
                _forget_tls_errors()
                raise

    def _read_ok_packet(self) -> Any:
        answer = super()._read_ok_packet()  # type: ignore[misc]
        self._read_notices(answer.message)
        return answer

    def _read_query_result(self, unbuffered: bool = False) -> Any:
        affected = super()._read_query_result(unbuffered)  # type: ignore[misc]
        self._read_notices(self._result.message)
        return affected

    def _read_notices(self, message: bytes | None) -> None:
        if message and self.settings_pinned:
            if _SETTING_NOTICE.search(message):
                self._settings_changed = True
            if state := _TRANSACTION_NOTICE.search(message):
                self.transaction_wrote = state[1] == b"W"

    def _execute_command(self, command: int, sql: str | bytes) -> None:
        self._drop_unread_results()
        self._settle()
        super()._execute_command(command, sql)  # type: ignore[misc]

    def _drop_unread_results(self) -> None:
        self._cut_stream()
        if self.streaming:
            self._result._finish_unbuffered_query()
            while self._result.has_next:
                self.next_result()

    def _settle(self) -> None:
        """Once the last answer has been read: read those of the heartbeats behind it, and restore the settings."""
        while self._unread_heartbeats:
            self._unread_heartbeats -= 1
            self._read_aside()
        if self._settings_changed:
            self._send_aside(self._pinned_settings_sql())
            self._read_aside()
            self._settings_changed = False

    def _send_aside(self, sql: str) -> None:
        """Send a statement that gives no rows, while PyMySQL keeps the user's last result."""
        self._write_bytes(struct.pack("<iB", len(sql) + 1, COMMAND.COM_QUERY) + sql.encode())

    def _read_aside(self) -> None:
        self._next_seq_id = 1
        self._read_ok_packet()

    def _cut_stream(self) -> None:
        """Make a stream's next fetch fail. Once its unread rows are dropped, its reader would see a normal end."""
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

    def call[T](self, exchange: Callable[..., T], *args: Any, timeout: float | None = None) -> T:
        """Run one request and its answer, in turn. If that is cut short, the connection is not used again."""
        with self.mutex:
            if self.fault or not self.open:
                raise pymysql.OperationalError(2006, f"The MySQL session {self.fault or 'has ended'}")
            self._read_timeout = self._write_timeout = timeout
            self.in_statement = True
            try:
                answer = exchange(*args)
                if self._settings_changed and not self.streaming:
                    self._settle()
            except pymysql.Error as error:
                if self.open:
                    self.in_statement = False
                else:
                    silent = isinstance(error.__context__, TimeoutError)
                    self.fault = self.fault or ("stopped answering" if silent else "was closed")
                raise
            except BaseException:
                self.fault = self.fault or "was interrupted in the middle of a statement"
                _forget_tls_errors()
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

    @property
    def settings_pinned(self) -> bool:
        return self._pinned_wait_timeout is not None

    def pin_settings(self) -> None:
        """From now on, undo any change to the timeouts that the lease needs, or to the charset. For :meth:`call`.

        The server tells us of a change, so one made by a procedure, a function or a trigger is undone too.
        """
        self.query("SELECT @@wait_timeout LIMIT 1")
        self._pinned_wait_timeout = int(self._result.rows[0][0])
        self._settings_changed = True

    def _pinned_settings_sql(self) -> str:
        seconds, text = self._pinned_wait_timeout, f"_{self.charset}'a'"
        settings = {
            "wait_timeout": seconds,
            "net_write_timeout": f"CAST(GREATEST(@@net_write_timeout,{seconds}) AS UNSIGNED)",
            "character_set_client": self.charset,
            **dict.fromkeys(_MARIADB_TIMEOUTS if self.mariadb else (), 0),
        }
        return (
            f"SET SESSION {','.join(f'{name}={value}' for name, value in settings.items())},"
            f"character_set_results={self.charset},collation_connection="
            f"IF(@@character_set_connection=CHARSET({text}),@@collation_connection,COLLATION({text})),"
            f"session_track_system_variables='{','.join(settings)}',{_TRACK_TRANSACTION}"
        )

    def refresh_status(self) -> None:
        """Bring ``in_transaction`` and the server's notices up to date, and keep the last result. For :meth:`call`."""
        self._drop_unread_results()
        self._settle()
        result = self._result
        counted_rows = result is not None and result.description is None and result.affected_rows
        if self.mariadb and self.settings_pinned and not counted_rows:
            # After rows or an error, MariaDB holds its notices back until tracking is asked for again. There, SET
            # changes only ROW_COUNT(). The user variable keeps a proxy from answering in the server's place.
            self._send_aside(f"SET @mysqllock=0,SESSION {_TRACK_TRANSACTION}")
        else:
            self._send_aside(_NO_OP)
        self._read_aside()

    def heartbeat(self, timeout: float) -> None:
        """Restart the server's idle clock without touching the last result or the transaction."""
        self.call(self._heartbeat, timeout=timeout)
        self._read_timeout = self._write_timeout = None

    def _heartbeat(self) -> None:
        if self.streaming:
            # The server may have sent its last row long ago and be idle, while the reader is far behind. The answer
            # queues behind the rows, and is read after them.
            self._send_aside(_NO_OP)
            self._unread_heartbeats += 1
        else:
            self.refresh_status()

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
        if self._result is not None:  # Keep a streaming cursor from reading on when it is collected.
            self._result.unbuffered_active = self._result.has_next = False
        self.socket.close()

    def _disown(self) -> None:
        """In a forked child: let go of the session without a word to the server."""
        self.mutex = Mutex()
        self.fault = "belongs to the parent process"
        if self._sock:
            # Closing PyMySQL's reader could wait for ever on a lock that another thread held at the fork.
            forks.blank(self._sock.fileno())
        self._let_go_of_socket()
