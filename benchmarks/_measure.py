"""What the benchmarks share: their scale, interleaved rounds and Markdown."""

import os
import statistics
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence

from airflow_provider_mysqllock._core.lock.names import parse_name
from devstack import servers

QUICK_VARIABLE = "BENCH_QUICK"


def scale[T](full: T, quick: T) -> T:
    return quick if os.environ.get(QUICK_VARIABLE) else full


def both_servers() -> Iterator[tuple[str, servers.Server]]:
    for label, start in (("MySQL", servers.mysql), ("MariaDB", servers.mariadb)):
        with start() as server:
            yield label, server


def interleave[K: Hashable](sides: Sequence[K], rounds: int) -> Iterator[K]:
    """Each side once a round, so that other load weighs on all alike. Each round starts with another side."""
    for number in range(rounds):
        first = number % len(sides)
        yield from (*sides[first:], *sides[:first])


def sample[K: Hashable, T](sides: Mapping[K, Callable[[], T]], rounds: int) -> dict[K, list[T]]:
    samples: dict[K, list[T]] = {side: [] for side in sides}
    for side in interleave(list(sides), rounds):
        samples[side].append(sides[side]())
    return samples


def medians[K: Hashable](sides: Mapping[K, Callable[[], float]], rounds: int) -> dict[K, float]:
    return {side: statistics.median(values) for side, values in sample(sides, rounds).items()}


def lock_and_release(lock: Callable[..., object], name: object, seconds: float) -> float:
    """The mean time of `with lock(name): pass`, repeated for about `seconds` after one that is not counted."""
    with lock(name):
        pass
    count, began = 0, time.perf_counter()
    while True:
        with lock(name):
            count += 1
        if (elapsed := time.perf_counter() - began) >= seconds:
            return elapsed / count


def count_waiters(server: servers.Server, name: str) -> int:
    """How many connections wait for a name, or in its line."""
    query = (
        "SELECT ID FROM information_schema.PROCESSLIST WHERE STATE IN ('User lock', 'User sleep')"
        " AND (LOCATE(%s, INFO) OR LOCATE(%s, INFO) OR LOCATE(%s, INFO))"
    )
    return len(server.sql(query, [name, name.encode().hex(), parse_name(name).key]))  # tooz sends it as bytes.


def ms(seconds: float) -> str:
    value = abs(seconds) * 1000
    return f"{seconds * 1000:,.{3 if value < 1 else 2 if value < 10 else 1 if value < 100 else 0}f}"


def against(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else '**missed**'}"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows)]
    print("", title, "", *lines, sep="\n", flush=True)
