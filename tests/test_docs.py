"""The manual's code runs, and its links lead somewhere."""

import importlib
import os
import re
import runpy
import subprocess
import sys

import pytest

from devstack import ROOT, servers
from devstack.airflow import AirflowStack

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DAG_ID = r'DAG\("(\w+)"|@dag.*\ndef (\w+)'


def blocks(language):
    return {
        f"{page.stem}_{number}": code
        for page in PAGES
        for number, code in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M))
    }


BLOCKS = blocks("python")
DAGS = {name: found[1] or found[2] for name, code in BLOCKS.items() if (found := re.search(DAG_ID, code))}


@pytest.mark.parametrize("code", BLOCKS.values(), ids=BLOCKS)
def test_a_code_block_runs_and_uses_the_package(code, mysql, monkeypatch, tmp_path):
    from airflow.sdk import DAG

    monkeypatch.setenv("AIRFLOW_CONN_MYSQL_DEFAULT", mysql.connection_json())
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "billing.py").write_text(BLOCKS["README_0"])
    (tmp_path / "block.py").write_text(code)
    for value in runpy.run_path(str(tmp_path / "block.py")).values():
        if isinstance(value, DAG):
            value.validate()
    assert re.search("mysql_?lock", code)


@pytest.mark.slow
def test_the_recipes_unit_test_of_the_readmes_dag_passes_with_no_mysql(tmp_path):
    dags = tmp_path / "dags"
    dags.mkdir()
    (dags / "billing.py").write_text(BLOCKS["README_0"])
    (dags / "test_billing.py").write_text(next(code for code in BLOCKS.values() if "fake_locks" in code))
    for command in (["airflow", "db", "migrate"], ["pytest", "test_billing.py"]):
        env = os.environ | {"AIRFLOW_HOME": str(tmp_path)}
        result = subprocess.run([sys.executable, "-m", *command], env=env, cwd=dags, capture_output=True, text=True)
        assert not result.returncode, result.stdout[-3000:] + result.stderr[-3000:]


@pytest.fixture(scope="module")
def readers_airflow(tmp_path_factory):
    """A server and an Airflow with nothing but what the manual says."""
    folder = tmp_path_factory.mktemp("manual")
    for name in DAGS:
        (folder / f"{name}.py").write_text(BLOCKS[name])
    with servers.mysql() as server:
        for statement in "".join(blocks("sql").values()).split(";")[:-1]:
            server.sql(statement)
        with AirflowStack(
            server,
            [folder],
            connections={"mysql_default": server.connection_json()},
            schedulers=1,
            config={"scheduler.use_job_schedule": False},
        ) as stack:
            stack.load(*folder.glob("*.py"))
            yield stack


@pytest.mark.slow
@pytest.mark.parametrize("dag_id", DAGS.values(), ids=DAGS)
def test_every_task_of_a_code_block_succeeds(dag_id, readers_airflow):
    run = readers_airflow.trigger(dag_id)
    run.wait(240)
    assert set(run.states().values()) == {"success"}, run.describe()


def test_the_public_modules_export_what_the_reference_lists():
    table = (ROOT / "docs" / "reference.md").read_text().split("##")[1]
    listed = {module: set(re.findall(r"`(\w+)`", row)) for module, row in re.findall(r"\n\| `(\w+)` \|(.*)", table)}
    exported = {
        path.stem: set(names)
        for path in (ROOT / "airflow_provider_mysqllock").glob("[a-z]*.py")
        if (names := getattr(importlib.import_module(f"{path.parent.name}.{path.stem}"), "__all__", None))
    }
    assert exported == listed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([\w./-]+\.\w+)?(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
