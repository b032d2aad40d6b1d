"""Locked groups under a real scheduler: the hand-off against a one-slot pool's, and the time that a group adds."""

import itertools
import random
import statistics
import time
import uuid
from functools import partial

from benchmarks._measure import against, medians, print_table, sample, scale
from devstack import ROOT, servers
from devstack.airflow import AirflowStack
from devstack.runs import Run

SLOTS = 8
SLEEP = 0.4
"""Seconds that an idle scheduler sleeps."""
QUEUES = scale({2: 8, 5: 2}, {2: 1})
"""How many runs start together, and how many rounds of that there are."""
RUN_ROUNDS = scale(9, 1)
_random = random.Random(0)


def seconds_of(run: Run) -> float:
    """Wait for a run, and give its length. From the database, since polling the API would take CPU from the run."""
    length = "TIMESTAMPDIFF(MICROSECOND, start_date, end_date)"
    query = f"SELECT state, {length} FROM {run.stack.database}.dag_run WHERE run_id = %s AND end_date IS NOT NULL"
    [(state, microseconds)] = run.until(lambda: run.stack.server.sql(query, [run.run_id]), 300, "the end")
    assert state == "success", run.describe()
    return microseconds / 1e6


def hand_offs(airflow: AirflowStack, dag_id: str, queue: int) -> list[float]:
    """From the end of one run's work to the start of the next one's, with all the others waiting."""
    files = {"signal": uuid.uuid4().hex, "spans": uuid.uuid4().hex}
    # Work of one length would always end at the same point of the scheduler's loop.
    runs = [airflow.trigger(dag_id, {**files, "seconds": 0.3 + _random.uniform(0, SLEEP)}) for _ in range(queue)]
    time.sleep(4)  # Time for every run to start waiting.
    (airflow.scratch / files["signal"]).touch()
    for run in runs:
        seconds_of(run)
    lines = (airflow.scratch / files["spans"]).read_text().splitlines()
    spans = sorted(tuple(map(float, line.split())) for line in lines)
    gaps = [began - ended for (_, ended), (began, _) in itertools.pairwise(spans)]
    assert min(gaps) > 0, "Two runs overlapped."
    return gaps


def hand_off_row(airflow: AirflowStack, queue: int, rounds: int) -> list[str]:
    sides = {dag_id: partial(hand_offs, airflow, dag_id, queue) for dag_id in ("in_group", "in_pool")}
    group, pool = (statistics.median(itertools.chain(*gaps)) for gaps in sample(sides, rounds).values())
    return row(f"Idle between two runs, of {queue} that wait; against a one-slot pool", group, pool, 3)


def run_rows(airflow: AirflowStack) -> list[list[str]]:
    def length(dag_id: str) -> float:
        return seconds_of(airflow.trigger(dag_id))

    length("two_in_group")  # Warms the workers and the API server.
    sides = {name: partial(length, name) for name in ("two_in_group", "two_plain", "three_locked")}
    group, plain, floor = medians(sides, RUN_ROUNDS).values()
    return [
        row("A run of two empty tasks, with the lock free; against no group", group, plain, 1.5),
        # The hold task must start before the members, and each of the three must connect and take a lock.
        row("The same; against its floor, three locked tasks in a row", group, floor, 1.5),
    ]


def row(label: str, group: float, other: float, target: float) -> list[str]:
    verdict = against(f"at most {target}x", group / other <= target)
    return [label, f"{group:.2f}", f"{other:.2f}", f"{group / other:.2f}x", verdict]


def main() -> None:
    config = {"scheduler.scheduler_idle_sleep_time": SLEEP}
    with servers.mysql() as server:
        options = {"schedulers": 1, "parallelism": SLOTS, "triggerer": False, "config": config}
        connections = {"bench": server.connection_json()}
        with AirflowStack(server, [ROOT / "benchmarks" / "dags"], connections=connections, **options) as airflow:
            airflow.create_pool("one_slot", 1)
            airflow.load("grouped.py")
            rows = [*run_rows(airflow), *(hand_off_row(airflow, *queue) for queue in QUEUES.items())]
    print_table(
        f"Seconds, at the median, with {SLOTS} slots, no triggerer and a scheduler that sleeps {SLEEP} s when idle.",
        ["Case", "Group", "Other", "Ratio", "Target"],
        rows,
    )


if __name__ == "__main__":
    main()
