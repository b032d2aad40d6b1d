"""The latest skips, each with the holder that caused it."""

from collections import defaultdict
from collections.abc import Sequence

from airflow_provider_mysqllock._airflow import metadata
from airflow_provider_mysqllock._airflow.metadata import TaskRow
from airflow_provider_mysqllock._monitor.overview.model import Party, Skip
from airflow_provider_mysqllock._monitor.overview.parties import Parties

LIMIT = 100


def explain(skipped: Sequence[TaskRow], live: Sequence[TaskRow]) -> list[Skip]:
    records = [(row, row.record) for row in skipped if row.record]
    tasks = [*live, *metadata.ended_tasks({record.since for _, record in records})]
    by_session = defaultdict(list)
    by_identity = {row.task: row for row in tasks}
    for row in tasks:
        for id_ in row.record.sessions if row.record else ():
            by_session[id_].append(row)
    parties = Parties()

    def holder(row: TaskRow, at: float) -> Party | None:
        if not (row.record and (seen := row.record.holder)):
            return None
        # Stock MariaDB showed the skipping task no more than a connection id.
        for other in by_session[seen.connection_id]:
            if other.ran_at(at) and row.names[0].key in {name.key for name in other.names}:
                return parties.of_task(other, None if seen.held_seconds is None else at - seen.held_seconds)
        # The same identity as the task that skipped is another deployment's.
        same = by_identity.get(seen.task) if seen.task and seen.task != row.task else None
        return parties.of_holder(seen, at, [same] if same and same.ran_at(at) else [])

    skips = [
        Skip(name.text, name.key, record.conn_id, record.since, parties.of_task(row), holder(row, record.since))
        for row, record in records
        for name in row.names[:1]
    ]
    return sorted(skips, key=lambda skip: -skip.at)
