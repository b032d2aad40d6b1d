"""The same faults on every library: who overlaps, who gets stuck and who is told.

A holder works and leaves timestamps while a second process of the same library waits. The fault strikes, and a while
later the work comes to its own end.
"""

import multiprocessing
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks._libraries import LIBRARIES, PREFIX, Address
from benchmarks._measure import count_waiters, print_table, scale
from benchmarks._workers import Worker, worker
from devstack import servers
from devstack.network import FaultyNetwork
from devstack.wait import until

LEASE = 2
WORK = 1.75 * LEASE
"""From the fault to the work's own end."""
GRACE = 1.5
"""A waiter that has no lock this long after the work's end is stuck."""
CLEAN_UP = 0.1
AT_ONCE = scale(4, 2)


@dataclass
class Scene:
    server: servers.Server
    network: FaultyNetwork
    holders: dict[str, Worker]
    """By the name that each holds."""

    def kill_sessions(self) -> None:
        for name in self.holders:
            [(session,)] = self.server.sql("SELECT IS_USED_LOCK(%s)", [name])
            self.server.sql(f"KILL {session}")

    def signal(self, number: int) -> None:
        for holder in self.holders.values():
            holder.signal(number)

    def stall(self, leases: float) -> None:
        self.network.partition()
        time.sleep(leases * LEASE)
        self.network.heal()

    def freeze(self, leases: float) -> None:
        self.signal(signal.SIGSTOP)
        time.sleep(leases * LEASE)
        self.signal(signal.SIGCONT)


def start_working_child(ticks: Path) -> None:
    subprocess.Popen(["/bin/sh", "-c", 'while date +%s.%N >> "$0" && [ ! -e "$0.end" ]; do sleep 0.05; done', ticks])


def start_idle_fork(ticks: Path) -> None:
    multiprocessing.Process(target=time.sleep, args=(600,)).start()


@dataclass(frozen=True)
class Fault:
    strike: Callable[[Scene], None]
    child: Callable[[Path], None] | None = None
    idle_timeout: float | None = None


FAULTS = {
    "The session is killed": Fault(Scene.kill_sessions),
    "Every connection is cut": Fault(lambda scene: scene.network.cut()),
    "The network falls silent": Fault(lambda scene: scene.network.partition()),
    "The network stalls for a third of a lease": Fault(lambda scene: scene.stall(1 / 3)),
    "The network stalls for 1.5 leases": Fault(lambda scene: scene.stall(1.5)),
    "A proxy drops idle connections": Fault(lambda scene: None, idle_timeout=0.75 * WORK),
    "SIGTERM, with a handler like Airflow's": Fault(lambda scene: scene.signal(signal.SIGTERM)),
    "SIGKILL; a subprocess is working": Fault(lambda scene: scene.signal(signal.SIGKILL), start_working_child),
    "SIGKILL; an idle fork lives on": Fault(lambda scene: scene.signal(signal.SIGKILL), start_idle_fork),
    "The holder freezes for good": Fault(lambda scene: scene.signal(signal.SIGSTOP)),
    "The holder freezes for 1.5 leases": Fault(lambda scene: scene.freeze(1.5)),
}


def hold(pipe: Connection, library: str, address: Address, name: str, ticks: Path, child: Callable | None) -> None:
    def work(goes_on: Callable[[], bool]) -> None:
        while goes_on():
            print(time.time(), file=file, flush=True)
            time.sleep(0.01)

    finished = False
    with ticks.open("a") as file, LIBRARIES[library](address) as lock:
        pipe.send("ready")
        pipe.recv()
        try:
            with lock(name):
                if child:
                    child(ticks)
                try:
                    pipe.send("works")
                    work(lambda: not Path(f"{ticks}.end").exists())
                    finished = True
                    pipe.send("hangs in the release")
                finally:
                    end = time.monotonic() + CLEAN_UP
                    work(lambda: time.monotonic() < end)
        except BaseException:
            pipe.send("error after the work" if finished else "interrupted")
        else:
            pipe.send("succeeds")


def wait(pipe: Connection, library: str, address: Address, name: str) -> None:
    with LIBRARIES[library](address) as lock:
        pipe.send("ready")
        pipe.recv()
        with lock(name):
            pipe.send(time.time())


def fate(holder: Worker) -> str:
    """The holder's last word."""
    if holder.process.exitcode == -signal.SIGKILL:
        return "killed"
    said = "never ends"
    with suppress(EOFError):
        while holder.pipe.poll():
            said = holder.pipe.recv()
    return said


def exclusion(waiter: Worker, ticks: Path) -> str:
    if not waiter.pipe.poll():
        return "**stuck**"
    overlap = max(map(float, ticks.read_text().split())) - waiter.receive()
    return f"**overlap {overlap:.2f} s**" if overlap > 0 else "safe"


def play(server: servers.Server, number: int, fault: Fault) -> list[str]:
    """One fault on all the libraries side by side."""
    names = {f"{PREFIX}fault.{number}.{index}": library for index, library in enumerate(LIBRARIES)}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="benchmark-")))
        network = stack.enter_context(FaultyNetwork(server, idle_timeout=fault.idle_timeout))
        direct, proxied = (Address.of(server, port=port, lease=LEASE) for port in (server.port, network.port))
        holders, waiters = {}, {}
        for name, library in names.items():
            waiters[name] = stack.enter_context(worker(wait, library, direct, name))
            holders[name] = stack.enter_context(worker(hold, library, proxied, name, folder / name, fault.child))
        for process in (*holders.values(), *waiters.values()):
            process.receive()
        for holder in holders.values():
            holder.pipe.send("go")
        for name, holder in holders.items():
            if (said := holder.receive()) != "works":
                raise RuntimeError(f"{names[name]} got no lock: {said}")
            waiters[name].pipe.send("go")
        for name, waiter in waiters.items():
            until(lambda n=name, w=waiter: w.pipe.poll() or count_waiters(server, n), what=f"{names[name]} to wait")

        struck = time.monotonic()
        fault.strike(Scene(server, network, holders))
        time.sleep(max(0, struck + WORK - time.monotonic()))
        for name in names:
            (folder / f"{name}.end").touch()
        time.sleep(GRACE)
        return [f"{exclusion(waiters[name], folder / name)}; {fate(holders[name])}" for name in names]


def main() -> None:
    with servers.mysql() as server, ThreadPoolExecutor(AT_ONCE) as pool:
        plays = {label: pool.submit(play, server, n, fault) for n, (label, fault) in enumerate(FAULTS.items())}
        rows = [[label, *cells.result()] for label, cells in plays.items()]
    print_table(
        f"What happens to the lock, then to its holder, on MySQL with a lease of {LEASE} s. Left alone, the work goes "
        f"on for {WORK} s after the fault; it always takes {CLEAN_UP} s to clean up. Overlap: the next holder started "
        f"that long before the work stopped. Stuck: it had no lock {GRACE} s after the work's end. A holder that "
        "succeeds after an overlap was never told.",
        ["Fault", *LIBRARIES],
        rows,
    )


if __name__ == "__main__":
    main()
