"""A stand-in for the server, for ``testing.fake_locks``. Nesting, stopping work and the outcomes stay real."""

import itertools
import math
import threading
import time
from functools import partial
from types import SimpleNamespace
from typing import Any

from airflow_provider_mysqllock._core.lock.blockers import Blocker
from airflow_provider_mysqllock._core.lock.claims import Claim, Member
from airflow_provider_mysqllock._core.lock.lease import Lease
from airflow_provider_mysqllock._core.lock.names import LockName
from airflow_provider_mysqllock._core.lock.options import MAX_HOLDERS
from airflow_provider_mysqllock._core.lock.session import Session, Settings
from airflow_provider_mysqllock._core.lock.sql import released, taken
from airflow_provider_mysqllock._core.lock.waiting import Obstacle, Request, Verdict, Wait, busy_error
from airflow_provider_mysqllock._values.holder import Holder
from airflow_provider_mysqllock.errors import LockError

_STRANGER = Holder(0, "someone", "elsewhere")
_UNUSED: Any = None


class MemoryServer:
    """The three sets hold the keys of names that are busy, give NULL, and are lost by their release."""

    def __init__(self, busy: set[str], null: set[str], lost: set[str]) -> None:
        self.history: list[str] = []
        self._busy, self._null, self._lost = busy, null, lost
        self._holds: dict[Claim, Session] = {}
        self._changed = threading.Condition()
        self._ids = itertools.count(1)
        self._tokens = itertools.count(time.time_ns() // 1000)

    def open_session(self, settings: Settings, *, locking: bool = False) -> Session:
        return _MemorySession(self, settings, next(self._ids))

    def holders(self, name: LockName) -> list[Holder]:
        if name.key in self._busy:
            return [_STRANGER]
        return [Holder(session.main_id, task=session.settings.task) for session in self._holds_of(name).values()]

    def lose(self, name: LockName) -> None:
        if not (holds := self._holds_of(name)):
            raise LockError(f"Lock {name} is not held, so it cannot be lost.", name.text)
        for session in holds.values():
            session.lose("its MySQL session was closed")

    def take(self, request: Request, session: Session, claims: list[Claim]) -> None:
        request.wait.start()
        with self._changed:
            while blocked := next((claim for claim in claims if not self._is_free(claim, session)), None):
                self._wait(request.wait, session, blocked.name)
            for claim in claims:
                if not claim.follows_another:
                    claim.fencing_token = next(self._tokens)
                    self._holds[claim] = session
                    if not claim.name.text.startswith("mysqllock:"):
                        self.history.append(claim.name.text)
                vars(claim)["release"] = partial(self._release, claim)
                session.claims[claim.name] = claim

    def drop(self, session: Session) -> None:
        with self._changed:
            self._holds = {claim: holder for claim, holder in self._holds.items() if holder is not session}
            self._changed.notify_all()

    def _holds_of(self, name: LockName) -> dict[Claim, Session]:
        with self._changed:
            return {claim: session for claim, session in self._holds.items() if claim.name.key == name.key}

    def _is_free(self, claim: Claim, session: Session) -> bool:
        if isinstance(claim, Member):
            if not self._holds_of(claim.proof):
                raise claim.refusal()
            return True
        rivals = [rival for rival, holder in self._holds_of(claim.name).items() if holder is not session]
        fits = len(rivals) < (claim.max_holders or MAX_HOLDERS) and all(rival.max_holders != 1 for rival in rivals)
        return taken(None if claim.name.key in self._null else fits and claim.name.key not in self._busy, claim.name)

    def _wait(self, wait: Wait, session: Session, name: LockName) -> None:
        if name.key in self._busy:
            if math.isinf(wait.seconds_left):
                why = wait.reason and f", since {wait.reason}"
                raise LockError(f"Lock {name} is busy in fake_locks(), and this would wait for ever{why}.", name.text)
            wait.deadline = 0
        run = session.settings.run
        is_ours = bool(run) and any(holder.settings.run == run for holder in self._holds_of(name).values())
        if wait.decide(Obstacle(name, Blocker(0, is_ours, True), _UNUSED, _UNUSED)) is not Verdict.STAY:
            raise busy_error(name, self.holders(name))
        self._changed.wait(min(1, wait.seconds_left))

    def _release(self, claim: Claim, session: Session) -> None:
        with self._changed:
            del session.claims[claim.name]
            self._holds.pop(claim, None)
            self._changed.notify_all()
        released(None if claim.name.key in self._lost else 1, claim.name)


class _MemorySession(Session):
    """It has no connection, no heartbeat and no sentinel."""

    def __init__(self, server: MemoryServer, settings: Settings, id_: int) -> None:
        self._server = server
        self._reset(settings)
        stand_in: Any = SimpleNamespace(fault=None, in_statement=False, streaming=False)
        no_transaction: Any = SimpleNamespace(is_open=lambda: False, roll_back=lambda *args: False)
        self.main, self.main_id, self.transactions = stand_in, id_, no_transaction
        self.lease = Lease(self, settings.lease, settings.failover_delay)

    def open_marker(self) -> Any:
        self.ensure_usable()

    def post_sentinel(self) -> None:
        pass

    def _hang_up(self, holding: bool) -> None:
        self._server.drop(self)
