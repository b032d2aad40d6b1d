"""If PyMySQL renames a part that we rely on, connecting fails with a clear error."""

import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pymysql
import pytest

from airflow_provider_mysqllock._core.mysql import connection

CHECKED = [
    *connection._DRIVER_METHODS,
    *connection._DRIVER_FIELDS,
    *connection._DRIVER_HANDSHAKE_FIELDS,
    *connection._DRIVER_RESULT_PARTS,
]
CONNECT = """
import sys
from airflow_provider_mysqllock._core.mysql.connection import Connection
from airflow_provider_mysqllock._core.mysql.endpoint import Endpoint

endpoint = Endpoint.parse("id", host=sys.argv[1], port=sys.argv[2], login="app", password=input(), schema="", extra={})
Connection(endpoint, answer_timeout=10).hang_up()
"""


@pytest.mark.parametrize("name", CHECKED)
def test_a_renamed_part_is_an_error_that_names_the_version(mysql, tmp_path, name):
    copy = shutil.copytree(Path(pymysql.__file__).parent, tmp_path / "pymysql")
    source = copy / "connections.py"
    source.write_text(
        re.sub(rf"(?:(?<=\.)|(?<=def )|(?<=^    )|(?<=__del__ = )){name}\b", "renamed", source.read_text(), flags=re.M)
    )

    result = subprocess.run(
        [sys.executable, "-c", CONNECT, mysql.host, str(mysql.port)],
        cwd=tmp_path,  # It comes first on the child's path.
        input=mysql.passwords["app"],
        capture_output=True,
        text=True,
    )
    assert f"LockError: PyMySQL {version('PyMySQL')} is not supported: it has no {name!r}" in result.stderr


def test_every_private_name_that_is_used_is_checked():
    def private_names(module):
        return set(re.findall(r"(?:\.|def )(_[a-z]\w+)", Path(module.__file__).read_text()))

    assert "_read_timeout" in (used := private_names(connection) & private_names(pymysql.connections))
    assert used <= set(CHECKED)
