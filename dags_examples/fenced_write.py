"""Fence a write to another database. No lock can stop a statement that a dead worker has already sent there.

Postgres needs:

    CREATE TABLE fences (name text PRIMARY KEY, token bigint NOT NULL);
    CREATE TABLE totals (amount numeric);
"""

from airflow.providers.postgres.hooks.postgres import PostgresHook
from airflow.sdk import DAG, task

from airflow_provider_mysqllock.hooks import get_current_lock

# The first step keeps the highest token and locks its row. It gives no row for a lower token, so nothing is inserted.
FENCED_INSERT = """
WITH fence AS (
    INSERT INTO fences VALUES ('totals', %(token)s)
    ON CONFLICT (name) DO UPDATE SET token = excluded.token WHERE fences.token <= excluded.token
    RETURNING 1
)
INSERT INTO totals SELECT %(amount)s FROM fence RETURNING 1
"""


def write_total(amount, token):
    parameters = {"amount": amount, "token": token}
    if not PostgresHook("warehouse").run(FENCED_INSERT, parameters=parameters, handler=lambda rows: rows.fetchall()):
        raise RuntimeError("A later holder of the lock has written already, so this write was refused.")


with DAG("fenced_write"):

    @task.mysql_lock(lock_name="warehouse.totals")
    def publish():
        write_total(100, get_current_lock().fencing_token)

    publish()
