"""The records that a task writes, which are a stored format."""

import json
from types import SimpleNamespace

import pytest

from airflow_provider_mysqllock._airflow import reporting
from airflow_provider_mysqllock._core.lock.claims import Member, claims_for
from airflow_provider_mysqllock._core.lock.names import parse_name
from airflow_provider_mysqllock._core.lock.waiting import Request, Wait
from airflow_provider_mysqllock._tasks import report
from airflow_provider_mysqllock._values.holder import Holder
from airflow_provider_mysqllock.errors import LockBusyError, LockLostError
from airflow_provider_mysqllock.hooks import MySqlLockHook

NAME = parse_name("n")


@pytest.fixture
def written(monkeypatch):
    values = []
    monkeypatch.setattr(reporting, "push_xcom", lambda _, key, value: values.append(json.loads(json.dumps(value))))
    return values


def report_for(claims):
    context = {"ti": SimpleNamespace(dag_id="d", task_id="t", try_number=1), "task": SimpleNamespace(is_async=False)}
    return report.Report(context, MySqlLockHook("c"), Request(claims, Wait(0)))


def test_a_hold_is_written_once_after_the_work_and_keeps_its_format(written, monkeypatch):
    monkeypatch.setattr(report, "time", SimpleNamespace(time=iter([10, 20, 30]).__next__))
    told = report_for(claims_for([NAME], 3))
    with pytest.raises(LockLostError), told:  # noqa: PT012
        told.acquired()
        assert written == []
        raise LockLostError("Gone.")
    times = {"asked": 10, "since": 20, "until": 30}
    lock = {"conn_id": "c", "names": ["n"], "max_holders": 3, "sessions": [], "tag": None}
    assert written == [
        [{"state": "holding", "lost": True, "try_number": 1, "holder": None, "reason": ""} | times | lock]
    ]


def test_a_members_own_skip_comes_first_and_outlasts_the_end_of_its_membership(written):
    busy = LockBusyError("Busy.", "n")
    busy.holder = Holder(7)
    with (member := report_for([Member(parse_name("group"), NAME)])):
        member.acquired()
        own = report_for(claims_for([NAME], 1))
        with pytest.raises(LockBusyError), own:
            raise busy
        own.skipped(busy)
    assert [(one["state"], one["names"]) for one in written[-1]] == [("skipped", ["n"]), ("member", ["group"])]
    assert written[-1][0]["holder"]["connection_id"] == 7


def test_the_text_of_a_foreign_error_stays_out_of_the_record(written):
    with pytest.raises(PermissionError), report_for(claims_for([NAME], 1)):
        raise PermissionError("password=secret")
    assert [(one["state"], one["reason"]) for (one,) in written] == [("failed", "PermissionError")]
