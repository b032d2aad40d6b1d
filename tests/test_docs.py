"""The manual's code runs, and its links lead somewhere."""

import re
import runpy

import pytest

from devstack import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
]


@pytest.mark.parametrize("code", BLOCKS)
def test_a_code_block_runs_and_uses_the_package(code, mysql, monkeypatch, tmp_path):
    from airflow.sdk import DAG

    monkeypatch.setenv("AIRFLOW_CONN_MYSQL_DEFAULT", mysql.connection_json())
    (tmp_path / "block.py").write_text(code)
    for value in runpy.run_path(str(tmp_path / "block.py")).values():
        if isinstance(value, DAG):
            value.validate()
    assert re.search("mysql_?lock", code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([\w./-]+\.\w+)?(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
