"""The package works where users put it: in an environment that knows nothing of this checkout."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from devstack import ROOT
from devstack.airflow import AirflowStack

pytestmark = [pytest.mark.slow, pytest.mark.release, pytest.mark.timeout(600)]


def uv(*args, cwd):
    subprocess.run([ROOT / ".cache/uv/bin/uv", "--quiet", *args], cwd=cwd, check=True)


@pytest.fixture(params=["wheel", "git URL"])
def requirement(request, tmp_path):
    if request.param == "git URL":
        return f"git+{ROOT.as_uri()}"
    uv("build", "--wheel", "--python", sys.executable, "--out-dir", tmp_path, ROOT, cwd=tmp_path)
    [wheel] = tmp_path.glob("*.whl")
    return wheel


@pytest.fixture
def python(requirement, tmp_path):
    (tmp_path / "overrides.txt").write_text("mysqlclient; sys_platform == 'never'\n")  # It needs C headers.
    pins = ["--constraints", ROOT / "constraints.txt", "--overrides", "overrides.txt"]
    uv("venv", "--python", sys.executable, "venv", cwd=tmp_path)
    uv("pip", "install", "--python", "venv", *pins, requirement, cwd=tmp_path)
    return tmp_path / "venv/bin/python"


def test_an_installed_copy_is_listed_and_runs_the_examples(python, mysql, tmp_path):
    where = "import airflow_provider_mysqllock as package; print(package.__file__)"
    location = subprocess.check_output([python, "-c", where], cwd=tmp_path, text=True)
    assert Path(location.strip()).is_relative_to(tmp_path)

    with AirflowStack(
        mysql,
        [ROOT / "dags_examples"],
        connections={"mysql_default": mysql.connection_json()},
        config={"logging.logging_level": "WARNING"},  # Logs share standard output with the JSON.
        schedulers=1,
        triggerer=False,
        python=python,
    ) as airflow:
        providers = json.loads(airflow.cli("providers", "list", "--output", "json").stdout)
        assert "airflow-provider-mysqllock" in [provider["package_name"] for provider in providers]

        airflow.load("billing_refresh.py", "billing_backfill.py")
        for dag_id in ("billing_refresh", "billing_backfill"):
            run = airflow.trigger(dag_id, {"seconds": 0})
            run.wait()
            assert set(run.states().values()) == {"success"}, run.describe()
