"""Real servers for every test. Each starts on first use and is shared by the whole run."""

import os
import shutil
import tempfile
import uuid
from contextlib import suppress

import pytest
from holders import Holder

from devstack import ROOT, servers
from devstack.airflow import AirflowStack
from devstack.cluster import Cluster
from devstack.network import FaultyNetwork
from devstack.postgres import postgres as postgres_server

# Airflow reads these when it is first imported, which is after this file.
for inherited in [name for name in os.environ if name.startswith("AIRFLOW")]:
    del os.environ[inherited]
AIRFLOW_HOME = os.environ["AIRFLOW_HOME"] = tempfile.mkdtemp(prefix="airflow-home-")
os.environ["AIRFLOW__CORE__LOAD_EXAMPLES"] = "False"
os.environ["AIRFLOW__MYSQLLOCK__FAILOVER_DELAY"] = "0"  # The servers have only just started.


def pytest_configure(config):
    config.addinivalue_line("markers", "airflow: uses the `airflow` fixture (added automatically)")
    config.addinivalue_line("markers", "needs_airflow34: left out of `make test-airflow32`")


def pytest_itemcollected(item):
    if "airflow" in item.fixturenames:
        item.add_marker("airflow")
    # With several workers, one starts Airflow, and a file's fixtures are built once.
    shares_airflow = "airflow" in item.fixturenames and not hasattr(item.module, "airflow")
    item.add_marker(pytest.mark.xdist_group("airflow" if shares_airflow else item.path.stem))


def pytest_collection_modifyitems(config, items):
    # Alone, Airflow comes last, since it stays up and takes CPU. Beside other workers first, since it takes longest.
    items.sort(key=lambda item: ("airflow" in item.fixturenames) != hasattr(config, "workerinput"))


def pytest_unconfigure():
    # Not atexit, which a forked child would run too.
    shutil.rmtree(AIRFLOW_HOME, ignore_errors=True)


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CI") == "true" and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nCI=true allows no skipped test.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session")
def needs():
    """Skip unless these programs are installed."""

    def check(*programs):
        try:
            for program in programs:
                servers.find_program(program)
        except servers.NotInstalledError as error:
            pytest.skip(str(error))

    return check


@pytest.fixture(scope="session")
def mysql():
    with servers.mysql() as server:
        yield server


@pytest.fixture(scope="session")
def mariadb(needs):
    needs("mariadbd")
    with servers.mariadb() as server:
        yield server


@pytest.fixture(scope="module")
def postgres(needs):
    """The fields of an Airflow connection to an empty Postgres."""
    needs("postgres")
    with postgres_server() as fields:
        yield fields


@pytest.fixture(scope="session")
def airflow(request, mysql):
    """Airflow with two schedulers. `airflow.load("name.py")` adds a file of dags_examples/ or tests/dags/."""
    targets = {"mysql_default": mysql, "mysql": mysql}
    with suppress(pytest.skip.Exception):
        targets["mariadb"] = request.getfixturevalue("mariadb")
    with AirflowStack(
        mysql,
        [ROOT / "dags_examples", ROOT / "tests" / "dags"],
        # Stock SQL operators default to mysqlclient, which is not installed.
        connections={
            conn_id: server.connection_json(client="mysql-connector-python") for conn_id, server in targets.items()
        },
        config={"mysqllock.conn_ids": ",".join(conn_id for conn_id in targets if conn_id != "mysql")},
        users={"viewer": "viewer", "user": "user", "op": "op"},
    ) as stack:
        yield stack


@pytest.fixture(scope="module", params=["mysql", "mariadb"])
def cluster(request, needs):
    """A primary and its replica behind haproxy."""
    needs("haproxy", *(["mariadbd"] if request.param == "mariadb" else []))
    with Cluster(request.param) as cluster:
        yield cluster


@pytest.fixture(params=["mysql", "mariadb"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def make_conn(monkeypatch):
    """Define an Airflow connection from the arguments of `Server.connection_json`, and return its id."""

    def make(server, **kwargs):
        conn_id = f"conn_{uuid.uuid4().hex[:8]}"
        monkeypatch.setenv(f"AIRFLOW_CONN_{conn_id.upper()}", server.connection_json(**kwargs))
        return conn_id

    return make


@pytest.fixture
def conn_id(server, make_conn):
    return make_conn(server)


@pytest.fixture
def network(server):
    with FaultyNetwork(server) as network:
        yield network


@pytest.fixture
def lock_name():
    return f"test.{uuid.uuid4().hex[:12]}"


@pytest.fixture
def hook(conn_id):
    from airflow_provider_mysqllock.hooks import MySqlLockHook

    with MySqlLockHook(conn_id) as hook:
        yield hook


@pytest.fixture
def hold(server, lock_name, tmp_path):
    """Start a `Holder` of `lock_name`."""
    holders = []

    def start(*args, **kwargs):
        holders.append(Holder(tmp_path / f"holder-{len(holders)}", server, lock_name, *args, **kwargs))
        return holders[-1]

    yield start
    for holder in holders:
        holder.end()


@pytest.fixture
def table(server):
    """An empty table with one column, `n`."""
    name = f"t_{uuid.uuid4().hex[:8]}"
    server.sql(f"CREATE TABLE {name} (n INT PRIMARY KEY)")
    return name
