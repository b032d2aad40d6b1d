"""Real Airflow tasks: the hand-off against a one-slot pool's, and the time, memory and CPU that a lock adds."""

import itertools
import json
import random
import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from benchmarks._measure import against, count_waiters, interleave, ms, print_table, sample, scale
from devstack import ROOT, servers
from devstack.airflow import AirflowStack
from devstack.runs import Run, checked

PLAIN = "plain"
INTERFACES = {
    "with_operator": "`MySqlLockOperator`",
    "with_decorator": "`@task.mysql_lock`",
    "with_locked": "`@locked` over `@task`",
}
OFF_THE_WORKER = ("with_defaults", "with_deferral")
SLOTS = 5
QUEUE = scale(SLOTS, 2)
HAND_OFF_ROUNDS = scale(6, 1)
TIME_ROUNDS = scale(5, 1)
HOLD = scale(10, 1)
"""One heartbeat at the default lease."""
SHORT_SLEEP, DEFAULT_SLEEP = 0.4, 1
"""Seconds that an idle scheduler sleeps. A pool's hand-off waits for that."""

LONG_WORK = scale(20, 1)
"""Seconds. A rescheduled waiter is back in line by then."""

Notes = dict[str, Any]


class Bench:
    """Starts runs of the DAGs in dags/, and collects what their tasks note."""

    def __init__(self, airflow: AirflowStack, scheduler_sleep: float) -> None:
        self.airflow = airflow
        self.scheduler_sleep = scheduler_sleep
        self._labels = (f"run-{n}" for n in itertools.count())
        self._random = random.Random(0)

    def set_slots(self, slots: int) -> None:
        self.airflow.metadata(f"UPDATE slot_pool SET slots = {slots}")

    def start(self, dag_id: str, mode: str, **conf: Any) -> Run:
        label = next(self._labels)
        return self.airflow.trigger(dag_id, {"label": label, "mode": mode, **conf}, dag_run_id=label)

    def start_at_gate(self, dag_ids: list[str], mode: str, seconds: float, spread: float = 0, **conf: Any) -> list[Run]:
        """Their work begins, waits for `open_gate`, and then lasts `seconds` and up to `spread` more."""
        self._gate = f"{next(self._labels)}.gate"
        return [
            self.start(dag_id, mode, gate=self._gate, seconds=seconds + self._random.uniform(0, spread), **conf)
            for dag_id in dag_ids
        ]

    def open_gate(self) -> None:
        (self.airflow.scratch / self._gate).touch()

    def has_begun(self, run: Run) -> bool:
        return (self.airflow.scratch / f"{run.run_id}.began").exists()

    def notes(self, run: Run) -> Notes:
        # From a file, since polling the API would take CPU from the task that is being timed.
        path = self.airflow.scratch / f"{run.run_id}.json"
        run.until(path.exists, what="the task's notes")
        return json.loads(path.read_text())


def gaps(bench: Bench, runs: list[Run]) -> list[float]:
    """From the end of one task's work to the start of the next one's."""
    spans = sorted((notes["work_began"], notes["work_ended"]) for notes in map(bench.notes, runs))
    found = [began - ended for (_, ended), (began, _) in itertools.pairwise(spans)]
    assert min(found) > 0, "Two tasks overlapped."
    return found


def hand_offs(bench: Bench, dag_id: str) -> list[float]:
    """Between short tasks that have all been started."""
    bench.set_slots(1 if dag_id == PLAIN else SLOTS)
    # Work of one length would always end at the same point of the scheduler's loop.
    runs = bench.start_at_gate([dag_id] * QUEUE, "hand-off", 0.3, bench.scheduler_sleep, lock="bench.decorator")
    if dag_id == "with_decorator":
        waiters = partial(count_waiters, bench.airflow.server, "bench.decorator")
        runs[0].until(lambda: waiters() >= QUEUE - 1, what="the waiters")
    elif dag_id == "with_deferral":
        runs[0].until(lambda: sum(run.states()["work"] == "deferred" for run in runs) == QUEUE - 1)
    elif dag_id != PLAIN:
        runs[0].until(lambda: sum(run.states()["work"] == "up_for_reschedule" for run in runs) == QUEUE - 2)
    bench.open_gate()
    return gaps(bench, runs)


def long_hand_offs(bench: Bench) -> list[float]:
    """Between longer tasks that wait by default, on two names side by side."""
    bench.set_slots(SLOTS)
    queues = []
    for lock in ("bench.a", "bench.b"):
        queues.append(bench.start_at_gate(["with_defaults"] * QUEUE, "hand-off", LONG_WORK, 1, lock=lock))
        bench.open_gate()
    return [gap for runs in queues for gap in gaps(bench, runs)]


def print_hand_offs(bench: Bench) -> None:
    rounds = sample(
        {dag_id: partial(hand_offs, bench, dag_id) for dag_id in (PLAIN, "with_decorator")}, HAND_OFF_ROUNDS
    )
    pool, on_workers = (list(itertools.chain(*found)) for found in rounds.values())
    short, deferred = ([*hand_offs(bench, dag_id), *hand_offs(bench, dag_id)] for dag_id in OFF_THE_WORKER)
    rows = []
    for label, slots, found in (
        ("A one-slot pool", 1, pool),
        (f"The default wait, work of {LONG_WORK} s", 2, long_hand_offs(bench)),
        ("The default wait, work of about 1 s", 2, short),
        ("`lock_timeout`, work of about 1 s", QUEUE, on_workers),
        ("`deferrable=True`, work of about 1 s", 1, deferred),
    ):
        sooner = statistics.median(pool) / statistics.median(found)
        verdict = against("at least 50x", sooner >= 50) if found is not pool else ""
        rows.append([label, slots, len(found), ms(statistics.median(found)), ms(max(found)), f"{sooner:.3g}x", verdict])
    print_table(
        f"Milliseconds from one task's work to the next one's, in a queue of {QUEUE}. An idle scheduler sleeps for "
        f"{bench.scheduler_sleep} s, which is Airflow's default.",
        ["Waiting by", "Slots kept", "Hand-offs", "Median", "Slowest", "Sooner", "Target"],
        rows,
    )


def print_time_added(bench: Bench) -> None:
    bench.set_slots(1)
    sides = [(PLAIN, "cold"), *itertools.product(INTERFACES, ("warm", "cold"))]
    runs = [(side, bench.start(*side)) for side in interleave(sides, TIME_ROUNDS)]
    samples = defaultdict(list)
    for side, run in runs:
        samples[side].append(bench.notes(run))
        assert not samples[side][-1]["preloaded"], "The task's process had imported the package already."

    def added(dag_id: str, mode: str, *spans: tuple[str, str]) -> float:
        with_lock, plain = (
            statistics.median(sum(notes[end] - notes[start] for start, end in spans) for notes in samples[side])
            for side in ((dag_id, mode), (PLAIN, "cold"))
        )
        return with_lock - plain

    execute, file = ("execute_began", "execute_ended"), ("file_began", "file_ended")
    rows = []
    for dag_id, label in INTERFACES.items():
        warm, cold = added(dag_id, "warm", execute), added(dag_id, "cold", file, execute)
        whole = added(dag_id, "cold", ("file_began", "task_ended"))
        targets = against("at most 30 ms", warm <= 0.030), against("at most 150 ms", cold <= 0.150)
        rows.append([label, ms(warm), targets[0], ms(cold), targets[1], ms(whole)])
    print_table(
        f"Milliseconds added to a plain `@task`, with TLS, median of {TIME_ROUNDS}. The first figure is for `execute`. "
        "The second adds the DAG file, the imports and fetching the connection from Airflow's database. The last "
        "spans everything from the DAG file's first line to the success callback, Airflow's own calls included.",
        ["Interface", "Locking alone", "Target", "With imports and look-up", "Target", "Whole task"],
        rows,
    )
    late = {name for dag_id in INTERFACES for name in samples[dag_id, "warm"][0]["imported"]}
    if late := sorted(late.difference(samples[PLAIN, "cold"][0]["imported"])):
        print(f"\nThe first figure still includes importing {len(late)} modules: {', '.join(late[:20])}.")


def print_holding(bench: Bench) -> None:
    bench.set_slots(SLOTS)
    runs = bench.start_at_gate([PLAIN, *INTERFACES], "hold", seconds=HOLD)
    runs[0].until(lambda: all(map(bench.has_begun, runs)), what="the holders")
    bench.open_gate()
    plain, *holders = map(bench.notes, runs)
    rows = []
    for label, notes in zip(INTERFACES.values(), holders, strict=True):
        memory, sentinel = (sum(notes["memory"]) - sum(plain["memory"])) / 1e6, notes["memory"][1] / 1e6
        cpu = notes["cpu"] - plain["cpu"]
        targets = against("at most 20 MB", memory <= 20), against("at most 0.5%", cpu <= 0.005)
        rows.append([label, f"{memory:.1f}", f"{sentinel:.1f}", targets[0], f"{cpu:.2%}", targets[1]])
    print_table(
        f"Added to a plain `@task` while holding for {HOLD} s, sentinel included. One task each, side by side.",
        ["Interface", "Memory (PSS), MB", "Of that, the sentinel", "Target", "Share of a core", "Target"],
        rows,
    )


@contextmanager
def open_bench(scheduler_sleep: float, *, triggerer: bool = False) -> Iterator[Bench]:
    config = {"scheduler.scheduler_idle_sleep_time": scheduler_sleep}
    options = {"schedulers": 1, "parallelism": SLOTS, "triggerer": triggerer, "config": config}
    with servers.mysql() as server, AirflowStack(server, [ROOT / "benchmarks" / "dags"], **options) as airflow:
        connection = json.loads(server.connection_json()) | {"connection_id": "stored", "extra": None}
        checked(airflow.api.post("/api/v2/connections", json=connection))
        airflow.load(*(f"{dag_id}.py" for dag_id in (PLAIN, *OFF_THE_WORKER, *INTERFACES)))
        yield Bench(airflow, scheduler_sleep)


def main() -> None:
    with open_bench(SHORT_SLEEP) as bench:
        print_holding(bench)  # First, since it also warms the workers and the API server for the timed tasks.
        print_time_added(bench)
    with open_bench(DEFAULT_SLEEP, triggerer=True) as bench:
        print_hand_offs(bench)


if __name__ == "__main__":
    main()
