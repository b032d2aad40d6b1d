"""The manual's code runs, and its links lead somewhere."""

import importlib
import os
import re
import runpy
import subprocess
import sys

import pytest

from devstack import ROOT, released, servers
from devstack.airflow import AirflowStack

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DAG_ID = r'DAG\("(\w+)"|@dag.*\ndef (\w+)'


def blocks(pages, language):
    return {
        f"{stem}_{number}": code
        for stem, text in pages.items()
        for number, code in enumerate(re.findall(rf"^```{language}\n(.*?)^```", text, re.S | re.M))
    }


MANUALS = {"today": {page.stem: page.read_text() for page in PAGES}, "released": released.read("*.md")}
BLOCKS = blocks(MANUALS["today"], "python")
EVERY_BLOCK = BLOCKS | {f"released_{name}": code for name, code in blocks(MANUALS["released"], "python").items()}


@pytest.mark.parametrize("code", EVERY_BLOCK.values(), ids=EVERY_BLOCK)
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


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("manual", ["today", pytest.param("released", marks=pytest.mark.release)])
def test_every_task_of_a_manual_succeeds_with_nothing_but_what_it_says(manual, tmp_path):
    pages, dag_ids = MANUALS[manual], []
    for name, code in blocks(pages, "python").items():
        if found := re.search(DAG_ID, code):
            dag_ids.append(found[1] or found[2])
            (tmp_path / f"{name}.py").write_text(code)
    assert len(dag_ids) > 5
    with servers.mysql() as server:
        for statement in "".join(blocks(pages, "sql").values()).split(";")[:-1]:
            server.sql(statement)
        connections, config = {"mysql_default": server.connection_json()}, {"scheduler.use_job_schedule": False}
        with AirflowStack(server, [tmp_path], connections=connections, schedulers=1, config=config) as stack:
            stack.load(*tmp_path.glob("*.py"))
            for run in map(stack.trigger, dag_ids):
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
