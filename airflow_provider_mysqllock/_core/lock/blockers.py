"""Which connections hold a name, in any way, and which of them keeps a claim out."""

from collections.abc import Iterable
from dataclasses import dataclass

from airflow_provider_mysqllock._core.lock.claims import CREW_MARKERS, Claim
from airflow_provider_mysqllock._core.lock.names import LockName, run_badge_prefix
from airflow_provider_mysqllock._core.lock.options import MAX_HOLDERS
from airflow_provider_mysqllock._core.lock.sql import nth_user, numbers
from airflow_provider_mysqllock._core.mysql.connection import Connection


@dataclass(frozen=True)
class Blocker:
    """A connection that keeps a claim out."""

    connection_id: int
    is_of_our_run: bool
    """Whether it, or another holder of the name, belongs to the waiter's DAG run."""
    works: bool
    """Whether an exclusive holder's work is known to be under way."""
    shares: bool = False
    """Whether nobody has the name for itself, so that the holders are sharers or members."""


def blocker(conn: Connection, claim: Claim, run: str | None) -> Blocker | None:
    name = claim.name
    id_, owner, marker = conn.select(
        f"{claim.blocker_sql} a,IS_USED_LOCK({name.sql}) b,IS_USED_LOCK({name.marker_sql}) c"
    )
    if id_ is None:
        return None
    is_ours = bool(run and is_of_run(conn, connection_ids(conn, name), run))
    # A holder from our run that has just ended looks like a stranger, so a stranger counts only if it is still there.
    if run and not is_ours and conn.select(f"{claim.blocker_sql} a")[0] != id_:
        return None
    return Blocker(id_, is_ours, works=bool(marker), shares=not (owner or marker))


def is_of_run(conn: Connection, ids: Iterable[int], run: str) -> bool:
    badges = "".join(f"IS_USED_LOCK('{run_badge_prefix(run)}{id_:d}')," for id_ in ids)
    return bool(conn.select(f"COALESCE({badges}0) a")[0])


def _users(conn: Connection, name: LockName) -> tuple[list[tuple[int | None, int | None]], list[int]]:
    """The ids of each holder's two connections, either of which may be gone, and those of groups' members."""
    main, marker, seated, crew = (nth_user(name, role) for role in ("seat:", "", "seated:", "crew:"))
    rows = conn.rows(
        f"SELECT {main} a,{marker} b,{seated} c,IF(n<{CREW_MARKERS},{crew},NULL) d FROM {numbers(MAX_HOLDERS)}"
        f" HAVING COALESCE(a,b,d) LIMIT {MAX_HOLDERS}"
    )
    exclusive = conn.select(f"IS_USED_LOCK({name.sql}) a,IS_USED_LOCK({name.marker_sql}) b")
    pairs = [(exclusive[0], exclusive[1]), *((main_id, seated_id) for main_id, _, seated_id, _ in rows)]
    members = [
        id_ for _, marker_id, seated_id, crew_id in rows for id_ in (not seated_id and marker_id, crew_id) if id_
    ]
    return [pair for pair in pairs if any(pair)], members


def holder_ids(conn: Connection, name: LockName) -> list[int]:
    """One connection id for each holder. If there is none, a member that has outlived its group stands for it."""
    pairs, members = _users(conn, name)
    return [id_ for main_id, marker_id in pairs if (id_ := main_id or marker_id)] or members[:1]


def connection_ids(conn: Connection, name: LockName) -> list[int]:
    """Every connection that has a part in holding the name."""
    pairs, members = _users(conn, name)
    return [id_ for pair in pairs for id_ in pair if id_] + members
