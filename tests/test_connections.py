"""Connections as people already have them, and servers on which a lock would not exclude."""

import itertools
import json
import socket
import threading
import traceback
from contextlib import ExitStack, suppress

import pytest
import trustme
from airflow.sdk.exceptions import AirflowNotFoundException
from holders import owner

from airflow_provider_mysqllock.errors import LockError
from airflow_provider_mysqllock.hooks import MySqlLockHook
from devstack import processes, servers
from devstack.wait import until


def cipher(hook):
    return hook.get_first("SHOW STATUS LIKE 'Ssl_cipher'")[1]


def hook_with(server, extra=None, **fields):
    return processes.make_hook(json.dumps(json.loads(server.connection_json(**extra or {})) | fields))


def test_an_account_with_no_grants_and_no_schema_is_enough(server, make_conn, lock_name):
    with MySqlLockHook(make_conn(server, user="nogrants"), force_stop=True) as hook, hook.lock(lock_name):
        assert hook.holder(lock_name).user == "nogrants"


@pytest.mark.parametrize("client", ["mysqlclient", "mysql-connector-python", "pymysql"])
def test_the_client_extra_does_not_matter(server, make_conn, lock_name, client):
    with MySqlLockHook(make_conn(server, client=client)) as hook:
        assert hook.acquire(lock_name)


@pytest.mark.parametrize(("cursor", "row"), [("DictCursor", {"n": 1}), ("ssdictcursor", {"n": 1}), ("SSCursor", (1,))])
def test_the_cursor_extra_shapes_only_the_users_rows(server, make_conn, lock_name, cursor, row):
    with MySqlLockHook(make_conn(server, cursor=cursor)) as hook, hook.lock(lock_name):
        assert hook.get_first("SELECT 1 n UNION SELECT 2") == row


@pytest.mark.parametrize(("typed", "used"), [("latin1", "latin1"), (" UTF-8 ", "utf8mb3"), ("utf8mb4", "utf8mb4")])
def test_the_charset_extra_is_used(server, make_conn, typed, used):
    with MySqlLockHook(make_conn(server, charset=typed)) as hook:
        assert hook.get_first("SELECT @@character_set_client") == (used,)


def test_a_unix_socket_is_used(server, make_conn, lock_name):
    conn_id = make_conn(server, port=servers.free_port(), unix_socket=str(server.socket))
    with MySqlLockHook(conn_id) as hook, hook.lock(lock_name):
        assert owner(server, lock_name)


def test_a_password_need_not_be_ascii(server, lock_name):
    server.sql("CREATE USER IF NOT EXISTS accents IDENTIFIED BY 'pässwörd€'")
    with hook_with(server, login="accents", password="pässwörd€", schema="") as hook:
        assert hook.acquire(lock_name)


def tls_demands(ca):
    return [
        {"ssl_mode": "REQUIRED"},
        {"SSL-Mode": " verify_identity ", "ssl": {"ca": ca}},
        {"ssl": json.dumps({"ca": ca})},
        {"ssl": "true"},
        {"ssl_mode": "REQUIRED", "ssl_ca": ca},
        {"ssl_mode": "PREFERRED", "ssl_ca": ca},
        {"ssl_ca": ca, "ssl_verify_cert": "True", "ssl_verify_identity": True},
    ]


def test_tls_is_used_where_offered_unless_turned_off(server):
    for extra in [{}, *tls_demands(str(server.ca_file))]:
        with hook_with(server, extra) as hook:
            assert cipher(hook), extra
    for extra in [{"ssl_mode": "disabled"}, {"ssl_disabled": "true"}]:
        with hook_with(server, extra) as hook:
            assert not cipher(hook), extra


def test_required_tls_is_never_downgraded(server):
    with getattr(servers, server.flavor)(tls=False) as plain:
        for extra in tls_demands(str(server.ca_file)):
            with pytest.raises(LockError, match="TLS is required"):
                hook_with(plain, extra).acquire("name")
        with hook_with(plain) as hook:
            assert not cipher(hook)


def test_a_certificate_from_another_authority_is_refused(server):
    with pytest.raises(LockError, match="CERTIFICATE_VERIFY_FAILED"):
        hook_with(server, {"ssl_mode": "VERIFY_CA"}).acquire("name")


@pytest.mark.parametrize("mode", [None, "PREFERRED", "REQUIRED"])
def test_a_given_ca_is_verified_under_any_mode(server, tmp_path, mode):
    trustme.CA().cert_pem.write_to_path(ca := str(tmp_path / "other.pem"))
    for extra in [{"ssl_ca": ca}, {"ssl": {"ca": ca}}]:
        with pytest.raises(LockError, match="CERTIFICATE_VERIFY_FAILED"):
            hook_with(server, {"ssl_mode": mode, **extra}).acquire("name")


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"ssl_mode": "strict"}, "ssl_mode must be one of"),
        ({"ssl_crl": "revoked.pem"}, "'crl' is not supported"),
        ({"tls_versions": ["TLSv1.3"]}, "'tls_versions' is not supported"),
        ({"ssl": "{broken"}, "not valid JSON"),
        ({"ssl_ca": "missing.pem"}, "missing.pem"),
        ({"ssl_mode": "REQUIRED", "ssl_disabled": True}, "both turn TLS off and ask for it"),
        ({"charset": "klingon"}, "not a MySQL character set"),
    ],
)
def test_an_extra_that_cannot_be_honoured_is_refused(mysql, extra, cause):
    with pytest.raises(ValueError, match=cause):
        hook_with(mysql, extra).acquire("name")


def test_an_iam_token_is_the_password_and_demands_tls(mysql, monkeypatch):
    monkeypatch.setattr(MySqlLockHook, "get_iam_token", lambda *_: (mysql.passwords["app"], mysql.port))
    with hook_with(mysql, {"iam": True}, password="") as hook:
        assert cipher(hook)
    with pytest.raises(ValueError, match="both turn TLS off"):
        hook_with(mysql, {"iam": True, "ssl_disabled": True}).acquire("name")


def test_a_wrong_password_is_an_error_that_does_not_show_it(server):
    secret = "".join(["hunter", "2"])
    with pytest.raises(LockError, match="Access denied") as raised:
        hook_with(server, password=secret).acquire("name")
    assert secret not in "".join(traceback.format_exception(raised.value))


def test_a_missing_connection_is_an_error():
    with pytest.raises(AirflowNotFoundException, match="nowhere"):
        MySqlLockHook("nowhere").acquire("name")


def test_an_unreachable_or_silent_server_is_an_error(server, network):
    with pytest.raises(LockError, match="Connection refused"):
        hook_with(server, port=servers.free_port()).acquire("name")
    network.partition()
    with pytest.raises(LockError, match="timed out"):
        hook_with(server, {"connect_timeout": "0.3"}, port=network.port).acquire("name")


def assert_refused_unless_vouched_for(server, cause, user="nogrants"):
    with hook_with(server, {"user": user}) as hook, pytest.raises(LockError, match=f"{cause}.*single_node"):
        hook.acquire("name")
    with hook_with(server, {"user": user, "single_node": "true"}) as hook:
        assert hook.acquire("name")


def test_a_read_only_server_is_refused(server):
    server.sql("SET GLOBAL read_only = ON")
    try:
        assert_refused_unless_vouched_for(server, "read-only")
    finally:
        server.sql("SET GLOBAL read_only = OFF")


def test_a_writable_replica_is_refused(server):
    start = getattr(servers, server.flavor)
    with start(options=["--log-bin", "--server-id=7"]) as primary, start(options=["--server-id=8"]) as replica:
        source = f"X_HOST='{primary.host}', X_PORT={primary.port}, X_USER='admin', X_PASSWORD=%s, X_SSL=1"
        if server.flavor == "mariadb":
            file, position, *_ = primary.sql("SHOW MASTER STATUS")[0]
            source += f", X_LOG_FILE='{file}', X_LOG_POS={position}"
            replica.sql(f"CHANGE MASTER TO {source.replace('X_', 'MASTER_')}", [primary.passwords["admin"]])
        else:
            replica.sql(f"CHANGE REPLICATION SOURCE TO {source.replace('X_', 'SOURCE_')}", [primary.passwords["admin"]])
            replica.sql("GRANT REPLICATION CLIENT ON *.* TO nogrants")
        replica.sql("START REPLICA" if server.flavor == "mariadb" else "START REPLICA IO_THREAD")
        until(lambda: "Waiting for" in replica.sql("SHOW REPLICA STATUS")[0][0])
        assert_refused_unless_vouched_for(replica, "If it is a replica.*If it is your primary")


def test_a_node_of_a_multi_primary_group_is_refused():
    options = [
        "--plugin-load-add=group_replication.so",
        "--group-replication-start-on-boot=OFF",
        "--group-replication-group-name=aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa",
        "--group-replication-single-primary-mode=OFF",
    ]
    with servers.mysql() as node:
        node.stop()
        node.start(*options)
        assert_refused_unless_vouched_for(node, "multi-primary")


def test_an_sql_node_of_an_ndb_cluster_is_refused():
    with servers.mysql() as node:
        node.stop()
        # The server is real, and goes on without the rest of its cluster, which is not there.
        cluster = f"--ndb-connectstring={node.host}:{servers.free_port()}"
        node.start("--ndbcluster", cluster, "--ndb-wait-connected=0", "--ndb-wait-setup=0")
        assert_refused_unless_vouched_for(node, "NDB Cluster")


def test_a_galera_node_is_refused(mariadb):
    options = [
        "--wsrep-on=ON",
        "--wsrep-provider=/usr/lib/galera/libgalera_smm.so",
        "--wsrep-cluster-address=gcomm://",
        f"--wsrep-node-address={mariadb.host}",
        f"--wsrep-provider-options=gmcast.listen_addr=tcp://{mariadb.host}:{servers.free_port()};gcache.size=4M",
        "--binlog-format=ROW",
    ]
    with servers.mariadb() as node:
        node.stop()
        node.start(*options)
        assert_refused_unless_vouched_for(node, "Galera")


def test_a_balancer_that_spreads_sessions_is_refused(mysql, mariadb):
    def pump(source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def balance():
        for backend in (mysql, mariadb):
            ends = [listener.accept()[0], socket.create_connection((backend.host, backend.port))]
            for pair in itertools.permutations(map(stack.enter_context, ends)):
                threading.Thread(target=pump, args=pair, daemon=True).start()

    for server in (mysql, mariadb):
        server.sql("CREATE USER IF NOT EXISTS balanced IDENTIFIED BY 'balanced'")
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server((mysql.host, 0)))
        threading.Thread(target=balance, daemon=True).start()
        fields = {"login": "balanced", "password": "balanced", "schema": "", "port": listener.getsockname()[1]}
        with hook_with(mysql, {"single_node": True}, **fields) as hook, pytest.raises(LockError, match="different"):
            hook.acquire("name")
