"""Whether the cost of a hand-off grows with the contenders, and that of a name with the length of its list."""

import itertools
import time
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection

from benchmarks._libraries import BARE, LIBRARIES, OURS, PREFIX, Address, ours
from benchmarks._measure import against, both_servers, lock_and_release, medians, ms, print_table, scale
from benchmarks._workers import Worker, worker

FEW, MANY = scale((10, 100), (3, 6))
NAMES = (1, 100)
ROUNDS = scale(5, 1)
FLAT = 1.5
SIDES = (OURS, BARE)


def contend(pipe: Connection, address: Address) -> None:
    """For each order, take the lock again and again, and answer with when it was held."""
    with ExitStack() as stack:
        locks = {side: stack.enter_context(LIBRARIES[side](address)) for side in SIDES}
        while True:
            side, end = pipe.recv()
            held = []
            while not held or held[-1] < end:
                with locks[side](f"{PREFIX}contended"):
                    held.append(time.monotonic())
            pipe.send(held)


def contest(contenders: list[Worker], side: str, seconds: float) -> list[list[float]]:
    end = time.monotonic() + seconds
    for contender in contenders:
        contender.pipe.send((side, end))
    return [contender.receive() for contender in contenders]


def hand_off(contenders: list[Worker], side: str) -> float:
    """Seconds for each change of holder, from when the last contender has joined until the first leaves."""
    shortest = max(0.15, 0.005 * len(contenders))
    for seconds in (shortest, 8 * shortest, 32 * shortest):  # A busy machine needs longer to bring them all in.
        times = contest(contenders, side, seconds)
        start, end = max(held[0] for held in times), min(held[-1] for held in times)
        turns = sorted((at, who) for who, held in enumerate(times) for at in held if start <= at <= end)
        changes = sum(before != after for (_, before), (_, after) in itertools.pairwise(turns))
        if changes >= len(contenders):
            return (end - start) / changes
    raise RuntimeError(f"The {len(contenders)} contenders never competed all at once.")


def hand_offs(address: Address) -> dict[tuple[str, int], float]:
    with ExitStack() as stack:
        contenders = [stack.enter_context(worker(contend, address)) for _ in range(MANY)]
        for side in SIDES:
            contest(contenders, side, 0)  # Opens the sessions.
        sides = {(side, n): partial(hand_off, contenders[:n], side) for side in SIDES for n in (FEW, MANY)}
        return medians(sides, ROUNDS)


def per_name(address: Address) -> list[float]:
    with ours(address) as lock:
        lists = {count: [f"{PREFIX}list.{n}" for n in range(count)] for count in NAMES}
        sides = {count: partial(lock_and_release, lock, names, 0.05) for count, names in lists.items()}
        return [seconds / count for count, seconds in medians(sides, 2 * ROUNDS + 1).items()]


def growth(small: float, large: float, has_target: bool = True) -> list[str]:
    verdict = against(f"flat (at most {FLAT}x)", large / small <= FLAT) if has_target else ""
    return [ms(small), ms(large), f"{large / small:.2f}x", verdict]


def main() -> None:
    contended, lists = [], []
    for label, server in both_servers():
        address = Address.of(server)
        times = hand_offs(address)
        contended += [[label, side, *growth(times[side, FEW], times[side, MANY], side == OURS)] for side in SIDES]
        lists.append([label, *growth(*per_name(address))])
    print_table(
        f"Milliseconds for each hand-off between processes that do no work, without TLS, median of {ROUNDS} rounds. "
        "A hook has two sessions, so 100 contenders need `max_connections` above its default of 151.",
        ["Server", "Library", f"{FEW} contenders", f"{MANY} contenders", "Growth", "Target"],
        contended,
    )
    print_table(
        "Milliseconds for each name, to lock and release a list.",
        ["Server", *(f"List of {count}" for count in NAMES), "Growth", "Target"],
        lists,
    )


if __name__ == "__main__":
    main()
