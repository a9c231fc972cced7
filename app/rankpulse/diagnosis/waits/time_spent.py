"""Keeps where an awaited rank has spent a wait, so that a verdict cites the slow part.

A working rank's latest stack is one sample of many, and as a wait ends it is the line after the
slow part. So each report's stack is counted as a `Sighting`. Where the time went is the deepest
chain of calls that holds more than half of it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

import msgspec

from rankpulse.diagnosis import wording
from rankpulse.diagnosis.snapshot import Rank, Sighting, Wait, World
from rankpulse.report.limits import LONGEST_INTERVAL
from rankpulse.report.schema import Frame, Thread

_MAX_SIGHTINGS = 16
_MAX_FRAMES = 12


def note(wait: Wait, rank: Rank) -> None:
    """Add an awaited rank's latest report to the wait's sightings, unless it is among them."""
    if wait.rank != rank.number:
        wait.rank, wait.seen_at, wait.sightings = rank.number, rank.seen_at - 1, []
    if rank.seen_at <= wait.seen_at or not (rank.stack and rank.stack_is_current):
        return
    seconds, wait.seen_at = min(rank.seen_at - wait.seen_at, LONGEST_INTERVAL), rank.seen_at
    state, frames = rank.state, _own(rank.stack)
    others = [each for each in wait.sightings if (each.frames, each.phase) != (frames, state.phase)]
    seconds += _total(wait.sightings) - _total(others)
    others = sorted(others, key=lambda each: -each.seconds)[: _MAX_SIGHTINGS - 1]
    waits_for = state.waits_for and msgspec.structs.replace(state.waits_for, stack=1, pids=())
    seen = Sighting(frames, round(seconds, 2), state.phase, waits_for, _own(rank.awaited_stack))
    wait.sightings = [*others, seen]


def where_it_went(world: World, rank: Rank) -> Rank:
    """Return the rank as it was for most of the wait, with only its own code's frames.

    The rank itself is returned if it has been in one place, or has come to rest for good.
    """
    wait, state = world.history.wait, rank.state
    if wait is None or wait.rank != rank.number or len(wait.sightings) < 2 or state.exit:
        return rank
    if state.frozen or 2 * rank.motionless >= min(wait.seconds, world.settings.motionless_critical):
        return rank
    sightings, half = wait.sightings, _total(wait.sightings) / 2
    frames: list[Frame] = []
    for depth in range(_MAX_FRAMES):
        deeper = [each for each in sightings if len(each.frames) > depth]
        inside = _heaviest(deeper, [_function(each.frames[depth]) for each in deeper])
        if _total(inside) <= half:
            break
        sightings = inside
        on_one_line = _heaviest(inside, [each.frames[depth].line for each in inside])
        frames.append(on_one_line[0].frames[depth])
    in_one_phase = _heaviest(sightings, [each.phase for each in sightings])
    usual = max(in_one_phase, key=lambda each: each.seconds)
    state = msgspec.structs.replace(
        state, phase=usual.phase, waits_for=usual.waits_for, still=max(state.still, wait.seconds)
    )
    threads = [Thread("", frames or usual.frames), Thread("", usual.awaited_frames)]
    return replace(rank, state=state, threads=threads)


def _own(stack: list[Frame]) -> list[Frame]:
    """Return the frames of the job's own code, or the innermost ones if it has none."""
    own = [frame for frame in stack if not wording.is_library(frame)]
    return own[:_MAX_FRAMES] or stack[-_MAX_FRAMES:]


def _function(frame: Frame) -> tuple[str, str]:
    return frame.file, frame.function


def _total(sightings: list[Sighting]) -> float:
    return sum(each.seconds for each in sightings)


def _heaviest(sightings: list[Sighting], keys: Sequence[Hashable]) -> list[Sighting]:
    """Group the sightings by their `keys`, and return the group with the most time."""
    groups: dict[Hashable, list[Sighting]] = defaultdict(list)
    for key, each in zip(keys, sightings, strict=True):
        groups[key].append(each)
    return max(groups.values(), key=_total, default=[])
