"""One run of an example shows its feature, as the Locks page's timeline has it."""

import time

import pytest

from devstack.runs import checked

pytestmark = [pytest.mark.slow, pytest.mark.release]

DAG_IDS = ["calls_per_tenant", "order_reports", "reload_orders", "lock_per_customer", "wait_without_a_slot"]


@pytest.fixture(scope="module")
def holds(airflow):
    """For each name, the holds of the examples' runs."""
    airflow.load("calls_per_tenant.py", "reports_and_reload.py", "lock_per_customer.py", "wait_without_a_slot.py")
    began = time.time()
    for run in [airflow.trigger(dag_id) for dag_id in DAG_IDS]:
        assert run.wait(280) == "success", run.describe()

    def of(name):
        (timeline,) = checked(airflow.api.get("/mysqllock/api/history", params={"search": name}))["timelines"]
        events = [event for lane in timeline["lanes"] if lane["dag_id"] in DAG_IDS for event in lane["events"]]
        return [event for event in events if event["asked"] >= began]

    return of


def beside(hold, holds):
    """How many hold the lock half-way through this hold. A record's end comes a moment after the release."""
    return sum(other["since"] <= (hold["since"] + hold["until"]) / 2 <= other["until"] for other in holds)


@pytest.mark.parametrize(
    ("name", "count", "limit"), [("vendor.acme", 4, 3), ("invoices.acme", 2, 1), ("reports.monthly", 2, 1)]
)
def test_an_example_works_long_enough_to_be_seen_and_keeps_to_its_limit(holds, name, count, limit):
    found = holds(name)
    assert [hold["kind"] for hold in found] == ["held"] * count
    assert all(hold["until"] - hold["since"] >= 8 and beside(hold, found) <= limit for hold in found)


def test_no_report_runs_during_the_reload(holds):
    *reports, reload = holds("warehouse.orders")
    assert (len(reports), reload["task"]["task_id"], beside(reload, reports)) == (2, "reload", 0)
