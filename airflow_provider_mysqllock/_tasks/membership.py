"""The locks that groups hold for the running task."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from airflow_provider_mysqllock._core.lock.claims import Claim, Member
from airflow_provider_mysqllock._core.lock.names import LockName, parse_name, parse_names
from airflow_provider_mysqllock._core.lock.waiting import refuse_narrower
from airflow_provider_mysqllock.hooks import HeldLock, MySqlLockHook, claims_of, get_current_lock

_covers: list[tuple[dict[str, Claim], LockName]] = []


def describe_hold(lock: HeldLock, proof: LockName) -> dict[str, Any]:
    """What a member needs to join a hold. It goes into an XCom, so it is a stored format.

    :param proof: a lock that the hold's hook has taken, and that no later hold has.
    """
    claims = claims_of(lock)
    return {
        "names": lock.names,
        "conn_id": lock.hook.get_conn_id(),
        "token": proof.text,
        "fencing_token": lock.fencing_token,
        "max_holders": claims[0].max_holders,
        "seats": {claim.name.key: claim.seat for claim in claims},
    }


def member_claims(hold: Mapping[str, Any]) -> list[Member]:
    """The claims that join a hold. One of release 0.1 is exclusive, and has no fencing token."""
    proof, seats = parse_name(hold["token"]), hold.get("seats", {})
    return [
        Member(name, proof, hold.get("fencing_token", 0), seats.get(name.key), hold.get("max_holders", 1))
        for name in parse_names(hold["names"])
    ]


@contextmanager
def covered(names: tuple[LockName, ...], proof: LockName) -> Iterator[None]:
    """Note that the current lock has the names for a group.

    :param proof: a lock that is held on the group's server and on no other.
    """
    _covers.append(({claim.name.key: claim for claim in claims_of(get_current_lock()) if claim.name in names}, proof))
    try:
        yield
    finally:
        _covers.pop()


def is_member() -> bool:
    return bool(_covers)


def own_names(names: tuple[LockName, ...], hook: MySqlLockHook, max_holders: int | None) -> tuple[LockName, ...]:
    """Swap each name that the task's group holds for a companion.

    The task would wait for its own group for ever. This way it still takes turns with the other members that
    ask for that name.
    """
    for claims, proof in _covers:
        # Two connections may or may not lead to one server.
        if (shared := claims.keys() & {name.key for name in names}) and hook.holder(proof.text):
            refuse_narrower(claims[min(shared)], max_holders)
            names = parse_names([name.companion("members") if name.key in shared else name.text for name in names])
    return names
