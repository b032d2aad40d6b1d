"""Run contenders for one lock through seeded random faults, then check the history: `make soak`."""

import argparse
import itertools
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import pymysql

from devstack import processes
from devstack.cluster import Cluster
from devstack.contender import contend, serve_as_member
from devstack.history import REMAINING, TAKE_OVERS, Fault, Hold, violations
from devstack.network import FaultyNetwork
from devstack.wait import until

KINDS = {
    **dict.fromkeys(("session kill", "SIGKILL", "SIGTERM", "partition", "stall", "fork"), 8),
    **dict.fromkeys(("marker kill", "cut"), 4),
    **dict.fromkeys(TAKE_OVERS, 1),
}
"""The faults, and how many of each come in one shuffled round."""


class Soak:
    """`failover_delay` is as long as the lease. For `mode`, see `contend`."""

    def __init__(self, cluster: Cluster, *, seed: int, contenders: int = 8, lease: int = 2, mode: str = "ours"):
        self.cluster, self.seed, self.count, self.lease, self.mode = cluster, seed, contenders, lease, mode
        self.holds: dict[str, Hold] = {}
        self.faults: list[Fault] = []
        self._rng = random.Random(seed)
        self._latest: Hold | None = None

    def run(self, faults: int) -> dict[str, list[str]]:
        with ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            (self._folder / "journal").touch()
            self._journal = stack.enter_context((self._folder / "journal").open("rb"))
            self._networks = [stack.enter_context(FaultyNetwork(self.cluster)) for _ in range(self.count)]
            self._processes = [self._start(number) for number in range(self.count)]
            self._members = [self._start_member(number) for number in range(self.count)]
            stack.callback(self._stop)
            for kind in itertools.islice(self._kinds(), faults):
                self._inject(kind)
            self._next_hold(self._latest)
        # MariaDB does not record when it became writable.
        unguarded = ["cut", *(["switch-over", "silent primary"] if self.cluster.flavor == "mariadb" else [])]
        return violations(self.holds.values(), self.faults, self.lease, unguarded)

    def _kinds(self) -> Iterator[str]:
        """Each kind once, so that a short run has them all, and then rounds. A control gets only the common ones."""
        kinds = {kind: count for kind, count in KINDS.items() if self.mode == "ours" or count == 8}
        yield from kinds
        while True:
            yield from self._rng.sample(list(kinds), sum(kinds.values()), counts=kinds.values())

    def _start_member(self, number: int):
        arguments = (number, self.cluster.connection_json(), self.lease, self._folder / "journal")
        return processes.start(serve_as_member, *arguments, log=self._folder / "log")

    def _start(self, number: int):
        connection = self.cluster.connection_json(port=self._networks[number].port)
        seed = f"{self.seed} {number} {len(self.faults)}"
        arguments = (number, seed, connection, self.lease, self.mode, self._folder / "journal")
        return processes.start(contend, *arguments, log=self._folder / "log")

    def _stop(self) -> None:
        for process in (*self._processes, *self._members):
            process.kill()  # One that has only just started has no process group yet.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()

    def _read(self) -> None:
        for line in self._journal:
            if not line.endswith(b"\n"):
                self._journal.seek(-len(line), os.SEEK_CUR)
                break
            key, event, at, value = json.loads(line)
            if event == "asked":
                self.holds[key] = Hold(value[0], at, *value[1:])
            hold = self.holds[key]
            if event == "holds":
                (hold.session, hold.marker, hold.token), self._latest = value, hold
            elif event == "in line":
                hold.in_line = min(hold.in_line, at)
            elif event == "tick":
                hold.ticks.append(at)
            elif event == "done":
                hold.done = at
            elif event == "ended":
                hold.outcome, hold.ended = value, at

    def _replace_the_dead(self) -> None:
        for number, process in enumerate(self._processes):
            if not process.is_alive():
                self._read()
                for hold in self.holds.values():
                    if hold.pid == process.pid and hold.outcome is None:
                        hold.outcome, hold.ended = f"died with {process.exitcode}", time.monotonic()
                self._processes[number] = self._start(number)
            if not self._members[number].is_alive():
                self._members[number] = self._start_member(number)

    def _until[T](self, predicate: Callable[[], T | None], what: str, timeout: float = 30) -> T:
        def look() -> T | None:
            self._read()
            self._replace_the_dead()
            return predicate()

        return until(look, timeout=timeout, what=what, interval=0.005)

    def _next_hold(self, after: Hold | None, timeout: float = 30) -> Hold:
        return self._until(lambda: self._latest if self._latest is not after else None, "the next holder", timeout)

    def _has_left_the_old_primary(self) -> bool:
        last = max((fault.began for fault in self.faults if fault.kind in TAKE_OVERS), default=0)
        return all(hold.outcome for hold in self.holds.values() if hold.asked < last)

    def _inject(self, kind: str) -> None:
        if kind in TAKE_OVERS:
            # On MariaDB the next one could follow within half a second. A holder that has the GIL for that long would
            # find its server writable again, with no sign of either take-over. The manual gives this limit.
            self._until(self._has_left_the_old_primary, "every attempt from before the last take-over to end")
        hold = self._next_hold(self.faults[-1].hold if self.faults else None)
        # Sometimes late enough to meet the release, or to miss it.
        time.sleep(self._rng.uniform(0, 0.1))
        network = self._networks[hold.contender]
        began = time.monotonic()
        if kind in TAKE_OVERS:
            self._take_over(kind, hold, began)
            return
        if kind.endswith(" kill"):
            with suppress(pymysql.OperationalError):
                self.cluster.primary.sql(f"KILL {hold.session if kind == 'session kill' else hold.marker}")
        elif kind == "cut":
            network.cut()
        elif kind in ("partition", "stall"):
            network.partition()
            time.sleep(self.lease * (1.1 if kind == "partition" else self._rng.uniform(0.05, 0.4)))
            if kind == "partition":
                with suppress(TimeoutError):  # A plain GET_LOCK stays stuck.
                    self._next_hold(hold, timeout=1)
            network.heal()
        else:
            with suppress(ProcessLookupError):
                os.kill(hold.pid, {"fork": signal.SIGUSR1, "SIGTERM": signal.SIGTERM, "SIGKILL": signal.SIGKILL}[kind])
        self.faults.append(Fault(kind, hold, began, time.monotonic()))

    def _take_over(self, kind: str, hold: Hold, began: float) -> None:
        cluster = self.cluster
        {
            "restart": cluster.crash_and_restart,
            "switch-over": cluster.switch_over,
            "silent primary": cluster.fall_silent,
        }[kind]()
        ended = time.monotonic()
        while hold.asked < ended:  # The next fault needs the ids of connections to the new primary.
            hold = self._next_hold(hold)
        if kind != "restart":
            cluster.rejoin()
        self.faults.append(Fault(kind, self._latest, began, ended))


def _report(title: str, soak: Soak, found: dict[str, list[str]]) -> None:
    worked = [hold for hold in soak.holds.values() if hold.ticks]
    stopped = sum(hold.outcome not in (None, "success") for hold in worked)
    print(f"{title}: {len(soak.faults)} faults {dict(Counter(fault.kind for fault in soak.faults))}")
    print(f"  {len(worked)} holds, {stopped} of them stopped by a fault")
    print(f"  work: {dict(Counter(hold.style for hold in worked))}")
    print(f"  max_holders: {dict(Counter(hold.max_holders for hold in worked))}")
    for kind, cases in found.items():
        print(
            f"  {kind}: {len(cases)}",
            *(f"\n    {case}" for case in cases[: None if kind == REMAINING else 3]),
            flush=True,
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--lease", type=int, default=3)
    parser.add_argument("--server", choices=["mysql", "mariadb"], default="mysql")
    args = parser.parse_args()
    with Cluster(args.server) as cluster:
        ours = Soak(cluster, seed=args.seed, lease=args.lease)
        found = ours.run(args.faults)
        _report(f"MySqlLockHook on {args.server}, seed {args.seed}", ours, found)
        plain = Soak(cluster, seed=args.seed, lease=args.lease, mode="plain")
        control = plain.run(30)
        _report("Plain GET_LOCK, as a control for the checker", plain, control)
    return 1 if any(cases for kind, cases in found.items() if kind != REMAINING) or not control["overlap"] else 0


if __name__ == "__main__":
    sys.exit(main())
