"""Let runs of two example DAGs compete for one lock, and show what Airflow recorded."""

import argparse
import re
import signal
import sys
import textwrap
from contextlib import suppress
from datetime import datetime

import pymysql

from airflow_provider_mysqllock._core.lock.options import DEFAULT_FAILOVER_DELAY
from devstack import ROOT, servers, tour
from devstack.airflow import AirflowStack
from devstack.runs import Run

EXAMPLES = ROOT / "dags_examples"
LOCK = "billing.task.refresh"


def compete(airflow: AirflowStack) -> list[tuple[Run, str]]:
    """Produce every outcome. Return each run with the state that its locked task should end in."""
    server = airflow.server

    def holder_has_lock() -> bool:
        if holder.state == "failed":
            sys.exit(f"{holder} failed:\n{holder.describe()}")
        return server.sql("SELECT IS_FREE_LOCK(%s)", [LOCK]) == [(0,)]

    def waiters() -> list[tuple[int]]:
        return server.sql("SELECT id FROM information_schema.processlist WHERE state = 'User lock'")

    def kill_wait() -> bool:
        for (session,) in waiters():
            with suppress(pymysql.OperationalError):  # It has just left.
                server.sql("KILL QUERY %s", [session])
        return killed.task("backfill")["end_date"]

    say(f"1. billing_refresh takes the lock {LOCK!r} and works for 15 s.")
    say(f"   No work starts until the server has been up for {DEFAULT_FAILOVER_DELAY} s, as after a failover.")
    holder = airflow.trigger("billing_refresh", dag_run_id="1-holder")
    holder.until(holder_has_lock, what="the lock")

    say("2. billing_refresh starts again, and does not wait for the lock.")
    skipped = airflow.trigger("billing_refresh", dag_run_id="2-latecomer")
    say("3. billing_backfill waits for the lock, and the server is told to KILL QUERY that wait.")
    killed = airflow.trigger("billing_backfill", dag_run_id="3-killed-wait")
    skipped.wait_task("refresh")
    killed.until(kill_wait, what="the killed wait")

    say("4. billing_backfill starts again, and waits for its turn.")
    waiter = airflow.trigger("billing_backfill", dag_run_id="4-waiter")
    return [(holder, "success"), (skipped, "skipped"), (killed, "failed"), (waiter, "success")]


def report(run: Run) -> str:
    """Print what Airflow says about a run, and return the state of its locked task."""
    run_state = run.wait()
    task_id = run.dag_id.removeprefix("billing_")
    task = run.task(task_id)
    outcome = "ran" if task["state"] == "success" else task["state"]
    ended = datetime.fromisoformat(task["end_date"]).astimezone()
    tasks = ", ".join(f"{name}: {state}" for name, state in sorted(run.states().items()))
    say(f"{outcome.upper():9}{run.run_id:15}{run.dag_id:18}{ended:%X}  {run_state:9}{tasks}")
    errors = [line for line in run.log(task_id).splitlines() if line.startswith("LockError")]
    note = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", run.note or "")  # A link's text is enough here.
    for reason in filter(None, [note, *errors[:1]]):
        say(textwrap.fill(reason, 100, initial_indent=" " * 9, subsequent_indent=" " * 9))
    return task["state"]


def say(text: str) -> None:
    print(text, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stay", action="store_true", help="load every example and leave Airflow up")
    parser.add_argument("--screenshots", action="store_true", help="renew the manual's pictures of the Locks page")
    args = parser.parse_args()
    whole = args.stay or args.screenshots

    say(f"Starting MySQL {servers.MYSQL_VERSION} (downloaded on first use)...")
    with servers.mysql() as server:
        say("Starting Airflow with two schedulers...")
        connections = {"mysql_default": server.connection_json(client="mysql-connector-python")}
        config = {"mysqllock.failover_delay": DEFAULT_FAILOVER_DELAY}
        with AirflowStack(server, [EXAMPLES], connections=connections, triggerer=whole, config=config) as airflow:
            airflow.load(*EXAMPLES.glob("*.py") if whole else ["billing_refresh.py", "billing_backfill.py"])
            say("")
            runs = compete(airflow)
            for run, _ in runs:
                run.wait()
            say(f"\n{'Outcome':9}{'Run':15}{'DAG':18}{'Ended':10}{'State':9}Tasks")
            surprises = [run for run, expected in runs if report(run) != expected]
            if whole:
                say("\nRunning more examples, so that the Locks page has a history to show...")
                tour.make_history(airflow, LOCK)
            if args.screenshots:
                tour.take_screenshots(airflow)
            if args.stay:
                say(f"\nAirflow is at {airflow.url} (user admin, password {airflow.passwords['admin']}).")
                say("Press Ctrl-C to stop it and delete its data.")
                signal.pause()
            if surprises:
                sys.exit("\n".join(f"\nUnexpected outcome of {run}:\n{run.describe()}" for run in surprises))


if __name__ == "__main__":
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Leave through the `with` blocks, which stop the servers.
        signal.signal(signum, lambda signum, _: sys.exit(128 + signum))
    main()
