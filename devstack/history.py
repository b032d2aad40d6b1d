"""What happened to one lock during a soak, and whether that was allowed."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

HARMFUL = {"session kill", "SIGKILL", "SIGTERM", "partition"}


@dataclass
class Hold:
    """One contender's attempt at the lock. Times are monotonic, which on Linux all processes share."""

    contender: int
    asked: float
    pid: int = 0
    style: str = ""
    session: int = 0
    ticks: list[float] = field(default_factory=list)
    """When its work, or a child's, was seen running."""
    done: float | None = None
    outcome: str | None = None
    ended: float = math.inf


@dataclass(frozen=True)
class Fault:
    kind: str
    hold: Hold
    began: float
    ended: float


def violations(holds: Iterable[Hold], faults: list[Fault], lease: float) -> dict[str, list[str]]:
    holds = list(holds)
    worked = sorted((hold for hold in holds if hold.ticks), key=lambda hold: min(hold.ticks))
    found: dict[str, list[str]] = {"overlap": [], "success after a loss": [], "stuck": [], "healthy holder harmed": []}

    busy_until = 0.0
    for previous, hold in itertools.pairwise(worked):
        busy_until = max(busy_until, *previous.ticks)
        if (overlap := busy_until - min(hold.ticks)) > 0:
            found["overlap"].append(
                f"contender {hold.contender} started {overlap:.3f} s before the last work ({previous.style}) stopped"
            )
        # Others are always waiting. The allowance is for the server's timer and a busy machine.
        elif -overlap > lease + 0.5:
            found["stuck"].append(f"nobody worked for {-overlap:.1f} s after contender {previous.contender}")

    for fault in faults:
        hold = fault.hold
        lost_at = {"session kill": fault.ended, "partition": fault.began + lease}.get(fault.kind, math.inf)
        if hold.outcome == "success" and hold.done and hold.done > lost_at and fault.ended >= lost_at:
            found["success after a loss"].append(f"contender {hold.contender} succeeded after a {fault.kind}")

    for hold in holds:
        # A fault can also land on the attempt that follows the one it was aimed at.
        excused = any(
            fault.kind in HARMFUL
            and fault.hold.contender == hold.contender
            and fault.began <= hold.ended
            and hold.asked <= fault.ended
            for fault in faults
        )
        if hold.outcome not in (None, "success") and not excused:
            found["healthy holder harmed"].append(f"contender {hold.contender}, {hold.style}: {hold.outcome}")
    return found
