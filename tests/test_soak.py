"""A short run of `make soak`, and its checker."""

import pytest

from devstack.contender import SHARING, STYLES
from devstack.history import REMAINING, Fault, Hold, violations
from devstack.soak import KINDS, Soak


@pytest.mark.slow
def test_random_faults_break_no_promise(cluster):
    soak = Soak(cluster, seed=3, lease=3)
    found = soak.run(40)

    assert not (broken := [case for kind, cases in found.items() if kind != REMAINING for case in cases]), "\n".join(
        broken
    )
    assert {fault.kind for fault in soak.faults} == set(KINDS)
    assert {hold.style for hold in soak.holds.values()} == set(STYLES)
    assert {hold.max_holders for hold in soak.holds.values() if hold.ticks} == set(SHARING)


@pytest.mark.slow
@pytest.mark.parametrize("cluster", ["mariadb"], indirect=True)
def test_the_checker_finds_overlaps_under_a_plain_get_lock(cluster):
    assert Soak(cluster, seed=3, mode="plain").run(20)["overlap"]


@pytest.mark.slow
@pytest.mark.parametrize("cluster", ["mariadb"], indirect=True)
def test_the_checker_finds_one_holder_too_many(cluster):
    assert Soak(cluster, seed=3, mode="one too many").run(5)["overlap"]


def test_the_checker_finds_each_kind_of_violation():
    killed = Hold(0, asked=0, token=5, ticks=[1, 3], done=3, outcome="success", ended=3)
    early = Hold(1, asked=0.5, token=6, ticks=[2, 4], outcome="LockLostError", ended=4)
    late = Hold(2, asked=0, in_line=0.1, token=9, ticks=[9], done=9, outcome="success", ended=9)
    stale = Hold(3, asked=0, token=7, ticks=[10], done=10, outcome="success", ended=10)
    found = violations([killed, early, late, stale], [Fault("session kill", killed, 1.5, 1.6)], lease=2)

    assert {kind: len(cases) for kind, cases in found.items()} == dict.fromkeys(found, 1) | {REMAINING: 0}


@pytest.mark.parametrize(("stopped_at", "kind"), [(3, REMAINING), (30, "overlap")])
def test_an_overlap_after_a_cut_is_reported_with_its_length_and_must_be_short(stopped_at, kind):
    cut, early = Hold(0, asked=0, ticks=[1, stopped_at]), Hold(1, asked=0, ticks=[2, 40])
    (case,) = violations([cut, early], [Fault("cut", cut, 1.5, 1.6)], lease=2, unguarded=["cut"])[kind]

    assert case.startswith(f"{stopped_at - 2}.000 s")
