"""Real servers for every test. Each starts on first use and is shared by the whole run."""

import os
import shutil
import tempfile
import uuid

import pytest

from devstack import servers
from devstack.network import FaultyNetwork

# Airflow reads these when it is first imported, which is after this file.
for inherited in [name for name in os.environ if name.startswith("AIRFLOW")]:
    del os.environ[inherited]
AIRFLOW_HOME = os.environ["AIRFLOW_HOME"] = tempfile.mkdtemp(prefix="airflow-home-")
os.environ["AIRFLOW__CORE__LOAD_EXAMPLES"] = "False"


def pytest_unconfigure():
    # Not atexit, which a forked child would run too.
    shutil.rmtree(AIRFLOW_HOME, ignore_errors=True)


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CI") == "true" and reporter.stats.get("skipped"):
        reporter.write_line("\nCI=true allows no skipped test.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session")
def mysql():
    with servers.mysql() as server:
        yield server


@pytest.fixture(scope="session")
def mariadb():
    try:
        server = servers.mariadb()
    except servers.NotInstalledError as error:
        pytest.skip(str(error))
    with server:
        yield server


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
