"""The rule that says whether a task may be skipped."""

from dataclasses import fields

import pytest

from airflow_provider_mysqllock._airflow.run import Circumstances
from airflow_provider_mysqllock._tasks.own_work import reason_to_wait

FACTS = [field.name for field in fields(Circumstances)]


@pytest.mark.parametrize("fact", FACTS)
def test_each_circumstance_is_own_work_and_only_a_later_try_overrides_skip(fact):
    task = Circumstances(**{fact: True})

    assert reason_to_wait(None, task)
    assert bool(reason_to_wait("skip", task)) == (fact in ("is_later_attempt", "run_was_cleared"))
    assert not reason_to_wait("fail", task)


@pytest.mark.parametrize("on_busy", [None, "skip", "fail", "wait"])
def test_a_plain_run_waits_only_if_asked_or_for_its_own_run(on_busy):
    assert bool(reason_to_wait(on_busy, Circumstances())) == (on_busy == "wait")
    assert reason_to_wait(on_busy, Circumstances(), met_own_run=True)
    for reason in ({"follows_a_lock": True}, {"group_reason": "it must"}):
        assert bool(reason_to_wait(on_busy, Circumstances(), **reason)) == (on_busy in (None, "wait"))
