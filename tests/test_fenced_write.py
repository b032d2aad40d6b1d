"""The example that fences a write to Postgres, on a real one."""

import json
import runpy

import pytest
from airflow.providers.postgres.hooks.postgres import PostgresHook

from airflow_provider_mysqllock.hooks import MySqlLockHook
from devstack import ROOT
from devstack.runs import checked

EXAMPLE = ROOT / "dags_examples" / "fenced_write.py"


@pytest.mark.slow
def test_a_write_that_arrives_after_the_next_holders_is_refused(postgres, airflow, mysql, make_conn, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_WAREHOUSE", json.dumps(postgres))
    example, database = runpy.run_path(str(EXAMPLE)), PostgresHook("warehouse")
    database.run(example["__doc__"].partition("needs:")[2])
    checked(airflow.api.post("/api/v2/connections", json={"connection_id": "warehouse", **postgres}))
    airflow.load(EXAMPLE.name)
    with MySqlLockHook(make_conn(mysql)) as hook, hook.lock("warehouse.totals") as old:
        example["write_total"](1, old.fencing_token)

    run = airflow.trigger("fenced_write")
    assert (run.wait(), run.states()) == ("success", {"publish": "success"}), run.describe()
    with pytest.raises(RuntimeError, match="this write was refused"):
        example["write_total"](2, old.fencing_token)
    assert database.get_records("SELECT amount FROM totals ORDER BY amount") == [(1,), (100,)]
