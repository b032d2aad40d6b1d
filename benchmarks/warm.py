"""A lock and its release on a warm connection, beside two bare round trips and the peers."""

from contextlib import ExitStack
from functools import partial

from benchmarks._libraries import BARE, LIBRARIES, OURS, PREFIX, Address
from benchmarks._measure import against, both_servers, lock_and_release, medians, ms, print_table, scale
from devstack.servers import Server

ROUNDS = scale(11, 2)
SECONDS = 0.025
TARGET = 4


def measure(server: Server) -> dict[str, float]:
    server.sql("SET GLOBAL require_secure_transport = 1")  # So that none falls back to plain text.
    with ExitStack() as stack:
        locks = {label: stack.enter_context(use(Address.of(server, tls=True))) for label, use in LIBRARIES.items()}
        sides = {label: partial(lock_and_release, lock, f"{PREFIX}warm", SECONDS) for label, lock in locks.items()}
        return medians(sides, ROUNDS)


def main() -> None:
    rows = []
    for label, server in both_servers():
        times = measure(server)
        ratio = times[OURS] / times[BARE]
        verdict = against(f"at most {TARGET}x", ratio <= TARGET)
        rows.append([label, *map(ms, times.values()), f"{ratio:.1f}x", verdict])
    print_table(
        f"Milliseconds to lock and release, with TLS, median of {ROUNDS} rounds. "
        "tooz and PyMySQLLock connect for each lock.",
        ["Server", *LIBRARIES, "This package / bare", "Target"],
        rows,
    )


if __name__ == "__main__":
    main()
