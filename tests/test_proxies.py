"""ProxySQL, TiDB and Vitess cannot run here. Each test uses a STAND-IN for them, in front of a real server."""

import socket
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest
from holders import owner
from pymysql.constants import COMMAND
from pymysql.cursors import SSCursor

from airflow_provider_mysqllock.errors import LockError
from airflow_provider_mysqllock.hooks import MySqlLockHook

# ProxySQL sends a client's queries on to the server, and deals with these commands itself (lib/MySQL_Session.cpp).
OWN_ANSWERS = {COMMAND.COM_PING: b"\0\0\0\2\0\0\0", COMMAND.COM_STATISTICS: b"Uptime: 1", COMMAND.COM_STMT_CLOSE: None}


def packets(sock):
    with sock.makefile("rb") as stream:
        while header := stream.read(4):
            yield header[3], stream.read(int.from_bytes(header[:3], "little"))


def send(sock, number, payload):
    sock.sendall(len(payload).to_bytes(3, "little") + bytes([number]) + payload)


@contextmanager
def stand_in(server, make_conn, version=None):
    """Yield the id of a connection that leads through the stand-in, and the list of queries that it has passed on."""

    def to_server(client, backend):
        with suppress(OSError):
            for number, payload in packets(client):
                if number or payload[0] not in OWN_ANSWERS:
                    queries.extend([] if number else [payload])
                    send(backend, number, payload)
                elif answer := OWN_ANSWERS[payload[0]]:
                    send(client, 1, answer)
            backend.shutdown(socket.SHUT_WR)

    def to_client(client, backend):
        with suppress(OSError):
            for index, (number, payload) in enumerate(packets(backend)):
                if version and not index:
                    send(client, number, payload[:1] + version.encode() + payload[payload.index(0) :])
                else:
                    send(client, number, payload)
            client.shutdown(socket.SHUT_WR)

    def accept():
        with suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection((server.host, server.port))
                for end in ends:
                    stack.enter_context(end).setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for pump in (to_server, to_client):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    queries = []
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server((server.host, 0)))
        acceptor = threading.Thread(target=accept, daemon=True)
        acceptor.start()
        stack.callback(acceptor.join)
        stack.callback(listener.shutdown, socket.SHUT_RDWR)
        yield make_conn(server, port=listener.getsockname()[1], ssl_mode="DISABLED"), queries


def test_quiet_work_keeps_its_lock_behind_a_stand_in_for_proxysql(server, make_conn, lock_name):
    with stand_in(server, make_conn) as (conn_id, _), ExitStack() as stack:
        idle, streaming = (stack.enter_context(MySqlLockHook(conn_id, lease=3)) for _ in range(2))
        with idle.lock(lock_name), streaming.lock(f"{lock_name}.streaming"):
            cursor = streaming.get_conn().cursor(SSCursor)
            cursor.execute("SELECT 1 UNION SELECT 2")
            time.sleep(4)
            assert cursor.fetchall() == [(1,), (2,)]
            assert streaming.get_first("SELECT 3") == (3,)
            assert owner(server, lock_name)


@pytest.mark.parametrize(("version", "name"), [("8.0.11-TiDB-v8.5.3", "TiDB"), ("8.0.30-Vitess", "Vitess")])
def test_a_stand_in_for_tidb_or_vitess_is_refused_by_name_before_any_statement(mysql, make_conn, version, name):
    with stand_in(mysql, make_conn, version) as (conn_id, queries), MySqlLockHook(conn_id) as hook:
        with pytest.raises(LockError, match=f"the server is {name} .*MySQL or MariaDB"):
            hook.acquire("name")
        assert queries == []
