"""A short run of `make soak`, and its checker."""

import pytest

from devstack.contender import STYLES
from devstack.history import Fault, Hold, violations
from devstack.soak import KINDS, Soak


@pytest.mark.slow
def test_random_faults_break_no_promise(server):
    soak = Soak(server, seed=3, lease=3)
    found = soak.run(40)

    assert not any(found.values()), found
    assert {fault.kind for fault in soak.faults} == set(KINDS)
    assert {hold.style for hold in soak.holds.values()} == set(STYLES)


@pytest.mark.slow
def test_the_checker_finds_overlaps_under_a_plain_get_lock(mysql):
    assert Soak(mysql, seed=3, plain=True).run(20)["overlap"]


def test_the_checker_finds_each_kind_of_violation():
    killed = Hold(0, asked=0, ticks=[1, 3], done=3, outcome="success", ended=3)
    early = Hold(1, asked=0, ticks=[2, 4], outcome="LockLostError", ended=4)
    late = Hold(2, asked=0, ticks=[9], done=9, outcome="success", ended=9)
    found = violations([killed, early, late], [Fault("session kill", killed, 1.5, 1.6)], lease=2)

    assert [len(cases) for cases in found.values()] == [1, 1, 1, 1]
