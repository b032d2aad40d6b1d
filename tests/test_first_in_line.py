"""When the first in line gives up its worker slot. Only Airflow's context is a stand-in."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from waiters import Line, Waiter

from airflow_provider_mysqllock._airflow.run import Circumstances
from airflow_provider_mysqllock._core.lock.claims import claims_for
from airflow_provider_mysqllock._core.lock.names import parse_names
from airflow_provider_mysqllock._core.lock.options import LockOptions
from airflow_provider_mysqllock._core.lock.waiting import Request
from airflow_provider_mysqllock._tasks import waiting
from airflow_provider_mysqllock.errors import LockBusyError
from airflow_provider_mysqllock.hooks import HeldLock, MySqlLockHook


@pytest.mark.parametrize(
    ("holder_shares", "followed", "leaves"), [(False, False, True), (False, True, False), (True, False, False)]
)
def test_after_a_while_it_leaves_unless_that_would_let_others_by(
    mysql, make_conn, lock_name, monkeypatch, holder_shares, followed, leaves
):
    monkeypatch.setattr(waiting, "_airflow", SimpleNamespace(in_task_process=lambda: True))
    facts = {"may_have_a_parent": False, "first_start": None, "circumstances": Circumstances(is_backfill=True)}
    monkeypatch.setattr(waiting, "run", SimpleNamespace(**{key: lambda _, v=value: v for key, value in facts.items()}))
    conn_id, names, others = make_conn(mysql), parse_names(lock_name), []
    holder = Waiter(conn_id, lock_name, max_holders=None if holder_shares else 1).held()

    class Watched(waiting.TaskWait):
        looks = 0

        def decide(self, obstacle):
            self.looks += 1
            if self.looks == 1 and followed:
                others.append(Waiter(conn_id, lock_name))
                queue.reaches(2)
            if self.looks == 2:
                monkeypatch.setattr(waiting, "_ALONE_IN_LINE", 0)
            verdict = super().decide(obstacle)
            if self.looks == 2:
                holder.finish()
            return verdict

    task = SimpleNamespace(_lock_wait=None, execution_timeout=None, get_flat_relatives=lambda upstream: [])
    wait = Watched(task, {}, names, LockOptions.parse(deferrable=False))
    outcome = pytest.raises(LockBusyError) if leaves else nullcontext()
    with Line(conn_id, lock_name) as queue, MySqlLockHook(conn_id, force_stop=False) as hook, outcome:
        HeldLock(hook, Request(claims_for(names, 1), wait)).__enter__()
    assert wait.has_left == leaves
    assert [other.held().finish() for other in others] == [None] * followed
