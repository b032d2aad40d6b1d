"""Cut an overview down to what one user may see."""

from dataclasses import replace
from functools import cache
from typing import Any

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.resource_details import ConnectionDetails, DagAccessEntity, DagDetails

from airflow_provider_mysqllock._airflow import teams
from airflow_provider_mysqllock._monitor.overview.model import Lock, Overview, Party, Server


class Access:
    """One user's rights, remembered for one request."""

    def __init__(self, user: Any) -> None:
        self._user = user
        self._team_of = cache(teams.of_dag)
        self.may_read_dag = cache(self._may_read_dag)
        self.may_read_connection = cache(self._may_read_connection)

    def _may_read_dag(self, dag_id: str) -> bool:
        """As Airflow decides for the DAG's task instances."""
        details = DagDetails(id=dag_id, team_name=self._team_of(dag_id))
        return get_auth_manager().is_authorized_dag(
            method="GET", access_entity=DagAccessEntity.TASK_INSTANCE, details=details, user=self._user
        )

    def _may_read_connection(self, conn_id: str, team: str | None) -> bool:
        details = ConnectionDetails(conn_id=conn_id, team_name=team or teams.of_connection(conn_id))
        return get_auth_manager().is_authorized_connection(method="GET", details=details, user=self._user)

    def restrict(self, overview: Overview) -> Overview:
        skips = [
            replace(skip, holder=skip.holder and self._party(skip.holder))
            for skip in overview.skips
            if not self._party(skip.skipped).hidden
        ]
        # A skip shows its lock, but not a lock of that name on another team's server.
        known = {
            (skip.conn_id, skip.key, team)
            for skip in skips
            if skip.skipped.task
            for team in (None, self._team_of(skip.skipped.task.dag_id))
        }
        locks = [
            lock
            for lock in map(self._lock, overview.locks)
            if (lock.conn_id, lock.key, lock.team) in known or self._may_know_of(lock) or overview.focus
        ]
        return replace(
            overview,
            servers=list(map(self._server, overview.servers)),
            locks=locks,
            skips=skips,
            unlisted=[one for one in overview.unlisted if self.may_read_dag(one.dag_id)],
        )

    def _may_know_of(self, lock: Lock) -> bool:
        """Whether the user may see the lock's name: by a DAG that uses it, or, if none does, by its connection."""
        if any(party.task for party in lock.parties):
            return True
        return not any(party.hidden for party in lock.parties) and self.may_read_connection(lock.conn_id, lock.team)

    def _lock(self, lock: Lock) -> Lock:
        return replace(
            lock,
            holders=list(map(self._party, lock.holders)),
            members=list(map(self._party, lock.members)),
            waiters=list(map(self._party, lock.waiters)),
        )

    def _party(self, party: Party) -> Party:
        if party.task and not self.may_read_dag(party.task.dag_id):
            return Party(
                since=party.since,
                deferred=party.deferred,
                rescheduled=party.rescheduled,
                place=party.place,
                hidden=True,
            )
        return party

    def _server(self, server: Server) -> Server:
        # An error names the host and the account.
        if server.error and not self.may_read_connection(server.conn_id, server.team):
            return replace(server, error="Someone who may read the connection sees why.")
        return server
