"""The ways to hold a name. Each says which server locks it takes, how they are checked, and who keeps it out.

A claim is taken in two steps. ``reserve`` takes its lock on the main connection. ``confirm`` takes its marker on the
other, and only then looks for work that conflicts. Since everyone takes first and looks second, one of two rivals
always sees the other.
"""

from abc import ABC, abstractmethod

from airflow_provider_mysqllock._core.lock.names import LockName
from airflow_provider_mysqllock._core.lock.session import Session
from airflow_provider_mysqllock._core.lock.sql import get_lock, release_lock, released, taken
from airflow_provider_mysqllock.errors import LockError, LockLostError


class HolderGoneError(LockLostError):
    """A member came too late: the holder that it meant to work under no longer has the lock."""


class Claim(ABC):
    follows_another = False
    """Whether it depends on another process's session, whose end shows on no socket of ours."""

    def __init__(self, name: LockName) -> None:
        self.name = name

    @property
    def blocker_sql(self) -> str:
        """An expression for the id of a connection that keeps this claim out, or NULL."""
        name = self.name
        return f"COALESCE(IS_USED_LOCK({name.sql}),IS_USED_LOCK({name.marker_sql}),{name.any_member_sql})"

    @abstractmethod
    def reserve(self, session: Session, seconds: float) -> bool:
        """Take the main connection's part, waiting up to this long."""

    @abstractmethod
    def confirm(self, session: Session) -> bool:
        """Take the marker, unless other work is in the way. This never waits."""

    @abstractmethod
    def release(self, session: Session) -> None:
        """Give back all that was taken. Raises ``LockLostError`` if it was gone."""

    @abstractmethod
    def check_sql(self, session: Session) -> str:
        """A condition that is true, on the marker's connection, while the claim stands."""

    @property
    def loss(self) -> str:
        """What it means when that condition is false."""
        return f"its MySQL session no longer holds {self.name}"

    def refusal(self) -> LockError:
        """The error for a condition that is false from the start."""
        return LockError(f"Lock {self.name} was not taken: {self.loss}.", self.name.text)


class Exclusive(Claim):
    """The name itself, and the marker that stays for as long as the work runs."""

    def reserve(self, session: Session, seconds: float) -> bool:
        return get_lock(session.main, self.name, seconds)

    def confirm(self, session: Session) -> bool:
        name = self.name
        return taken(session.admit(self, f"IF({name.any_member_sql} IS NULL,GET_LOCK({name.marker_sql},0),0)"), name)

    def release(self, session: Session) -> None:
        # The marker goes first, so that the next holder finds both free.
        if self.name in session.claims:
            released(session.withdraw(self, f"RELEASE_LOCK({self.name.marker_sql})"), self.name)
        release_lock(session.main, self.name)

    def check_sql(self, session: Session) -> str:
        return f"IS_USED_LOCK({self.name.sql})={session.main_id}"


class Member(Claim):
    """Work under a name that another process holds.

    :param proof: a lock that the holder took with the name, and that no later holder of the name has.
    """

    follows_another = True

    def __init__(self, name: LockName, proof: LockName) -> None:
        super().__init__(name)
        self._proof = proof
        self._marker_sql = ""

    def reserve(self, session: Session, seconds: float) -> bool:
        return True

    def confirm(self, session: Session) -> bool:
        markers = self.name.member_markers_sql
        first_free = " ".join(f"WHEN GET_LOCK({sql},0) THEN {number}" for number, sql in enumerate(markers, 1))
        if number := session.admit(self, f"CASE {first_free} ELSE 0 END"):
            self._marker_sql = markers[number - 1]
        return bool(number)

    def release(self, session: Session) -> None:
        release = f"IF({self.check_sql(session)},RELEASE_LOCK({self._marker_sql}),0)"
        if self.name in session.claims and not session.withdraw(self, release):
            raise LockLostError(self.loss, self.name.text)

    def check_sql(self, session: Session) -> str:
        return f"IS_USED_LOCK({self.name.sql})=IS_USED_LOCK({self._proof.sql})"

    @property
    def loss(self) -> str:
        return "the task that held it for the group no longer does"

    def refusal(self) -> LockError:
        return HolderGoneError(f"Lock {self.name} is no longer held for this task's group.", self.name.text)
