"""A group's members share a fixed number of markers."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

from airflow_provider_mysqllock._core.lock.claims import Member
from airflow_provider_mysqllock._core.lock.names import MEMBER_MARKERS, parse_name
from airflow_provider_mysqllock._core.lock.waiting import Request, Wait
from airflow_provider_mysqllock._groups.layout import new_proof
from airflow_provider_mysqllock.hooks import HeldLock, MySqlLockHook
from devstack.wait import until


def test_members_past_the_number_of_markers_wait_their_turn(hook, conn_id, lock_name, caplog):
    caplog.set_level("INFO", "airflow_provider_mysqllock")
    proof, go, extra = new_proof(), threading.Event(), 4
    started = []

    def member(number):
        with (
            MySqlLockHook(conn_id) as own,
            HeldLock(own, Request([Member(parse_name(lock_name), proof)], Wait(math.inf))),
        ):
            started.append(number)
            go.wait()

    with hook.lock([lock_name, proof.text]), ThreadPoolExecutor(MEMBER_MARKERS + extra) as pool:
        members = [pool.submit(member, number) for number in range(MEMBER_MARKERS + extra)]
        try:
            until(lambda: len(started) >= MEMBER_MARKERS and caplog.text.count("; waiting") >= extra, 60)
            assert len(started) == MEMBER_MARKERS
        finally:
            go.set()
        for future in members:
            future.result()
    assert len(started) == MEMBER_MARKERS + extra
