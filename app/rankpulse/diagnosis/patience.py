"""When a wait is shown, and when it is worth waking someone."""

from __future__ import annotations

from statistics import median

from rankpulse.diagnosis.snapshot import Rank, World
from rankpulse.diagnosis.verdict import Severity
from rankpulse.diagnosis.waits import Waits

LONG_PHASES = frozenset({"checkpoint save", "checkpoint load", "evaluation", "compilation"})
# One or two waits outside any phase are accidents, and must not hide the next stall.
_USUAL_AFTER = 3
_WORKED_WITHIN = 10.0


def usual_wait(world: World, phase: str) -> float:
    lengths = world.history.lengths.get(phase, [])
    return median(lengths) if len(lengths) >= (1 if phase in LONG_PHASES else _USUAL_AFTER) else 0


def phase_of(awaited: list[Rank]) -> str:
    return next((rank.state.phase for rank in awaited if rank.state.phase), "")


def is_working(world: World, rank: Rank) -> bool:
    """A changing stack or I/O counters. Never utilisation: a stuck NCCL rank spins."""
    state = rank.state
    if state.frozen or world.is_silent(rank):
        return False
    return state.motionless < min(_WORKED_WITHIN, max(1.0, state.still - 1))


def severity(
    world: World, seconds: float, awaited: list[Rank], timeout: float | None
) -> Severity | None:
    """For a wait of `seconds` for the ranks `awaited`. None means that it is not shown yet."""
    settings, phase = world.settings, phase_of(awaited)
    moving_on = any(rank.state.motionless < settings.motionless_critical for rank in awaited)
    if not phase and moving_on and world.history.wait:
        phase = world.history.wait.phase  # It has left the phase, and is on its way to the others.
    if timeout and seconds >= timeout / 2:
        return "critical"
    if seconds < max(settings.wait_warning, 3 * usual_wait(world, phase)):
        return None
    stopped = any(rank.state.frozen and rank.state.frozen.why == "stopped" for rank in awaited)
    if phase in LONG_PHASES and timeout and not (stopped or any(map(world.is_silent, awaited))):
        return "warning"
    working = bool(awaited) and all(is_working(world, rank) for rank in awaited)
    least = settings.working_critical if working else settings.motionless_critical
    longest = world.history.longest.get(phase)
    return "critical" if seconds >= max(least, 5 * longest.seconds if longest else 0) else "warning"


def shortest_timeout(waits: Waits) -> float | None:
    return waits.first_to_abort.group.timeout if waits.first_to_abort else None


def wants_operations(world: World, waits: Waits) -> bool:
    """Whether a stop is unusual enough for ranks to read their recorders' entries."""
    longest = max((stop.seconds for stop in waits.stops), default=0)
    longest = max([longest, *[r.state.still for r in world.alive if r.state.unplaced_work]])
    phase = world.history.wait.phase if world.history.wait else ""
    return longest > 0 and longest >= min(2 * usual_wait(world, phase), 30)
