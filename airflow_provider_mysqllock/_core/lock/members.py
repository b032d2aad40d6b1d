"""What the holder of a group's lock asks the server about its members, and says on their behalf."""

import random
from collections.abc import Sequence

import pymysql

from airflow_provider_mysqllock._core.lock import blockers, notices
from airflow_provider_mysqllock._core.lock.claims import Claim
from airflow_provider_mysqllock._core.lock.line import CROWDED
from airflow_provider_mysqllock._core.lock.names import LockName
from airflow_provider_mysqllock._core.lock.session import Session
from airflow_provider_mysqllock._core.lock.sql import get_lock, release_all
from airflow_provider_mysqllock._core.mysql.connection import has_code
from airflow_provider_mysqllock._core.process.interrupts import shielded

_DEADLOCK = (3058, 1213)  # MySQL gives the first error, and MariaDB the second.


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

    @shielded
    def wait_closes_a_cycle(self, name: LockName, max_holders: int | None, seconds: float) -> bool:
        """Whether a holder of a name that one of them waits for is itself waiting, through others, for this one.

        The server finds a deadlock only among connections that each hold a lock and wait for another. So each holder
        takes a lock that stands for itself, and waits this long for the other's. A cycle shows only while all of its
        holders are waiting here, and to only one of them.
        """
        conn, own_id = self._session.main, self._session.main_id
        conn.rows(f"DO IS_USED_LOCK({_stand_in_sql(own_id)}) OR GET_LOCK({_stand_in_sql(own_id)},0)")
        # A writer waits for every holder. A sharer can do with any seat, so it depends on no sharer in particular.
        ids = blockers.holder_ids(conn, name) if max_holders == 1 else conn.select(f"IS_USED_LOCK({name.sql}) a")
        if not (others := [id_ for id_ in ids if id_ and id_ != own_id]):
            return False
        theirs = _stand_in_sql(random.choice(others))
        try:
            if get_lock(conn, name, seconds, theirs):
                release_all(conn, [theirs])
        except pymysql.Error as error:
            if has_code(error, *_DEADLOCK):
                return True
            raise
        return False


def _stand_in_sql(connection_id: int) -> str:
    return f"'mysqllock:waits:{connection_id:d}'"
