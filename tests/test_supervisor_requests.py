"""A lock that is lost while the task waits for its supervisor's answer, under a real scheduler."""

import json
import uuid

import pytest

from devstack.runs import checked

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(airflow):
    airflow.load("supervisor_requests.py")
    for key in "ab":
        checked(airflow.api.post("/api/v2/variables", json={"key": f"requests.{key}", "value": key}))
    return airflow.trigger("supervisor_requests", {"lock": uuid.uuid4().hex})


@pytest.mark.parametrize("task_id", ["plain", "one_after_another", "awaited", "in_a_thread"])
def test_the_clean_up_and_the_callback_get_their_own_answers(airflow, run, task_id):
    assert run.wait_task(task_id, timeout=240) == "failed"
    path = airflow.scratch / f"{run.run_id}.{task_id}"
    run.until(lambda: path.exists() and "callback" in path.read_text(), 30, "the failure callback")
    notes = dict(map(json.loads, path.read_text().splitlines()))
    assert notes == {"clean-up": "b", "callback": ["LockLostError", "b"]}, run.log(task_id)
