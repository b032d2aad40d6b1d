"""What the holder of a group's lock asks the server about its members, and says on their behalf."""

from collections.abc import Sequence

from airflow_provider_mysqllock._core.lock import notices
from airflow_provider_mysqllock._core.lock.claims import Claim
from airflow_provider_mysqllock._core.lock.line import CROWDED
from airflow_provider_mysqllock._core.lock.session import Session
from airflow_provider_mysqllock._core.process.interrupts import shielded


class Members:
    """The members that work under a session's claims. An interrupt never cuts one of these statements short."""

    def __init__(self, session: Session, claims: Sequence[Claim]) -> None:
        self._session = session
        self._any_sql = f"COALESCE({','.join(claim.member_sql for claim in claims)}) a"

    @shielded
    def any_at_work(self) -> bool:
        return self._session.open_marker().select(self._any_sql)[0] is not None

    @shielded
    def say_crowded(self, crowded: bool) -> None:
        """Say whether they get no worker slot. While any group says so, tasks that wait for locks give theirs up."""
        take = f"IF(IS_FREE_LOCK('{CROWDED}'),GET_LOCK('{CROWDED}',0),0)"
        self._session.open_marker().select(f"{take} a" if crowded else f"RELEASE_LOCK('{CROWDED}') a")

    @shielded
    def announce_child(self, dag_id: str, run_id: str, parent_text: str) -> None:
        """Say that one of them has triggered this run."""
        notices.announce_child(self._session.open_marker(), dag_id, run_id, parent_text)
