"""The faults that other tests rely on really happen, and one that they do not ask for does not fail them."""

import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pymysql
import pytest

from devstack.network import FaultyNetwork
from devstack.wait import until


def ask(connection, query, *args):
    with connection.cursor() as cursor:
        cursor.execute(query, args)
        return cursor.fetchone()


def is_free(server, name):
    return server.sql("SELECT IS_FREE_LOCK(%s)", [name]) == [(1,)]


def test_the_certificate_verifies(server):
    with server.connect(ssl_ca=server.ca_file, ssl_verify_cert=True, ssl_verify_identity=True) as session:
        assert ask(session, "SHOW STATUS LIKE 'Ssl_cipher'")[1]


def test_the_nogrants_account_has_no_grants(server):
    with server.connect(user="nogrants") as session, pytest.raises(pymysql.OperationalError, match="denied"):
        session.select_db("app")


def test_a_partition_holds_a_close_until_it_heals(server, network, lock_name):
    with server.connect(port=network.port) as session:
        ask(session, "SELECT GET_LOCK(%s, 0)", lock_name)
        network.partition()
    with socket.create_connection((network.host, network.port), timeout=0.3) as newcomer:
        with pytest.raises(TimeoutError):
            newcomer.recv(1)
        assert not is_free(server, lock_name)
        network.heal()
        newcomer.settimeout(30)
        assert newcomer.recv(1)
    until(lambda: is_free(server, lock_name))


def test_a_cut_resets_both_sides(server, network, lock_name):
    session = server.connect(port=network.port, ssl_disabled=True)
    ask(session, "SELECT GET_LOCK(%s, 0)", lock_name)
    network.cut()
    until(lambda: is_free(server, lock_name))
    with pytest.raises(pymysql.OperationalError, match="reset"):
        ask(session, "SELECT 1")


def test_an_idle_connection_is_dropped(server):
    with FaultyNetwork(server, idle_timeout=0.5) as network, pytest.raises(pymysql.OperationalError):
        ask(server.connect(port=network.port), "SELECT SLEEP(10)")


def test_a_large_result_crosses_a_slow_network_intact(server):
    with FaultyNetwork(server, delay=0.002) as network, server.connect(port=network.port) as session:
        assert ask(session, "SELECT REPEAT('abc', 3000000)") == ("abc" * 3000000,)


@pytest.mark.slow
def test_a_mark_that_loses_a_deadlock_still_takes_effect(airflow, mysql):
    airflow.load("group_cases.py")
    tomorrow = datetime.now(UTC) + timedelta(days=1)  # The real schedulers leave such a run alone.
    run = airflow.trigger("group_single", run_after=tomorrow.isoformat())
    ours = "WHERE dag_id = 'group_single' AND run_id = %s FOR UPDATE"
    blocked = "SELECT 1 FROM information_schema.processlist WHERE db = %s AND info LIKE 'UPDATE dag_run %%failed%%'"
    with ThreadPoolExecutor(1) as pool, mysql.connect(database=airflow.database, autocommit=False) as scheduler:
        # MySQL rolls back the transaction that has written less.
        ask(scheduler, "INSERT INTO log (dttm, event) VALUES " + ",".join(["(NOW(), 'weight')"] * 100))
        ask(scheduler, f"SELECT id FROM dag_run {ours}", run.run_id)
        marking = pool.submit(run.mark_run, "failed")
        until(lambda: mysql.sql(blocked, [airflow.database]), 60)
        assert ask(scheduler, f"SELECT state FROM task_instance {ours}", run.run_id) == (None,)

    marking.result()
    assert (run.state, run.states()) == ("failed", {"single": "skipped"})
