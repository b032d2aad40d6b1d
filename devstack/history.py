"""What happened to one lock during a soak, and whether that was allowed."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

HARMLESS = ("stall", "fork")
TAKE_OVERS = ("restart", "switch-over", "silent primary")
"""These strike every contender."""
REMAINING = "overlap that is known to remain"
LONGEST_REMAINING = 5


@dataclass(eq=False)
class Hold:
    """One contender's attempt at the lock. Times are monotonic, which on Linux all processes share."""

    contender: int
    asked: float
    pid: int = 0
    style: str = ""
    max_holders: int | None = 1
    in_line: float = math.inf
    """When it was first seen to have a place."""
    session: int = 0
    marker: int = 0
    token: int = 0
    ticks: list[float] = field(default_factory=list)
    """When its work, a child's or a member's was seen running."""
    done: float | None = None
    outcome: str | None = None
    ended: float = math.inf

    @cached_property
    def span(self) -> tuple[float, float]:
        return min(self.ticks), max(self.ticks)

    def __str__(self) -> str:
        return f"contender {self.contender} ({self.style}, max_holders={self.max_holders})"


@dataclass(frozen=True)
class Fault:
    kind: str
    hold: Hold
    began: float
    ended: float

    def strikes(self, hold: Hold) -> bool:
        """A fault can also land on the attempt that follows the one it was aimed at."""
        aimed = self.kind in TAKE_OVERS or self.hold.contender == hold.contender
        return aimed and self.kind not in HARMLESS and self.began <= hold.ended and hold.asked <= self.ended


def violations(
    holds: Iterable[Hold], faults: list[Fault], lease: float, unguarded: Collection[str] = ()
) -> dict[str, list[str]]:
    """:param unguarded: the faults after which nothing can keep the next holder out. See `REMAINING`."""
    holds = list(holds)
    worked = sorted((hold for hold in holds if hold.ticks), key=lambda hold: hold.span)
    found: dict[str, list[str]] = {"overlap": [], REMAINING: []}
    for hold, rivals, seconds in _overlaps(worked):
        causes = [fault.kind for fault in faults if any(map(fault.strikes, [hold, *rivals]))]
        kind = REMAINING if set(causes) & set(unguarded) and seconds < LONGEST_REMAINING else "overlap"
        found[kind].append(f"{seconds:.3f} s: {hold} beside {', '.join(map(str, rivals))}, after {causes}")
    harmed = (hold for hold in holds if hold.outcome not in (None, "success"))
    return found | {
        "success after a loss": list(_successes_after_a_loss(worked, faults, lease)),
        "stuck": list(_stuck(worked, faults, lease)),
        "healthy holder harmed": [
            f"{hold}: {hold.outcome}" for hold in harmed if not any(fault.strikes(hold) for fault in faults)
        ],
        "out of order": [
            f"{later} overtook {earlier}"
            for earlier in worked
            for later in worked
            if earlier.in_line < later.asked and 0 < later.token < earlier.token
        ],
        "token did not rise": [
            f"{later} after {earlier}"
            for earlier in worked
            for later in worked
            if _came_after(later, earlier)
            and 0 < later.token <= earlier.token
            # A holder that is cut off between its grant and its first step can start after its successor.
            and not any(fault.kind in unguarded and fault.strikes(later) for fault in faults)
        ],
    }


def _came_after(later: Hold, earlier: Hold) -> bool:
    if 1 in (later.max_holders, earlier.max_holders):
        return earlier.span[0] < later.span[0]
    return earlier.span[0] < later.asked  # Sharers may start their work in another order than they were let in.


def _overlaps(worked: list[Hold]) -> Iterator[tuple[Hold, list[Hold], float]]:
    """Each hold that was one too many, those it was too many beside, and for how long."""
    at_work: list[Hold] = []
    for hold in worked:
        start, end = hold.span
        at_work = [other for other in at_work if other.span[1] > start]
        exclusive = [other for other in at_work if 1 in (other.max_holders, hold.max_holders)]
        alike = [other for other in at_work if other.max_holders == hold.max_holders]
        if exclusive:
            yield hold, exclusive, min(end, max(other.span[1] for other in exclusive)) - start
        elif len(alike) >= (hold.max_holders or math.inf):
            yield hold, alike, min(end, *(other.span[1] for other in alike)) - start
        at_work.append(hold)


def _successes_after_a_loss(worked: list[Hold], faults: list[Fault], lease: float) -> Iterator[str]:
    for fault in faults:
        at_once = fault.kind in ("session kill", "marker kill", "cut", *TAKE_OVERS)
        lost_at = fault.ended if at_once else fault.began + lease if fault.kind == "partition" else math.inf
        for hold in worked if fault.kind in TAKE_OVERS else [fault.hold]:
            outlasted = hold.done and hold.span[0] < fault.began and lost_at <= min(fault.ended, hold.done)
            if outlasted and hold.outcome == "success":
                yield f"{hold} succeeded after a {fault.kind}"


def _stuck(worked: list[Hold], faults: list[Fault], lease: float) -> Iterator[str]:
    """Others are always waiting. The allowance is for the server's timer and a busy machine."""
    busy_until = worked[0].span[1] if worked else 0
    for hold in worked:
        start, end = hold.span
        # After a take-over, the delay is a lease, and Uptime can be two seconds short.
        take_overs = (fault.ended + 2 for fault in faults if fault.kind in TAKE_OVERS and fault.began < start)
        if (idle := start - max([busy_until, *take_overs])) > lease + 0.5:
            yield f"nobody worked for {idle:.1f} s before {hold}"
        busy_until = max(busy_until, end)
