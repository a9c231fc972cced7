"""Merges the stacks of all ranks into a few distinct ones, so that the odd one is easy to see."""

from __future__ import annotations

import msgspec

from rankpulse.diagnosis import wording
from rankpulse.diagnosis.snapshot import Rank, World
from rankpulse.report.schema import Frame

_MAX_STACKS = 6  # The ranks of further stacks are only counted.


class MergedStack(msgspec.Struct):
    """A stack that some ranks share, with the same file and line in every frame."""

    first: int  # The rank whose frames are shown.
    count: int
    ranks: str
    at_fault: bool
    taken_at: float | None  # None while the stack is current.
    frames: list[Frame]


class MergedStacks(msgspec.Struct):
    """The distinct stacks of a world: the culprits' first, and then the rarest."""

    stacks: list[MergedStack]
    hidden_ranks: int


def build(world: World, culprits: list[int]) -> MergedStacks:
    """Merge the stacks that are current, or that were sent since a user last asked for stacks."""
    blamed = set(culprits)
    alike: dict[tuple[bool, bool, object], list[Rank]] = {}
    numbers: dict[object, int] = {}  # For each distinct stack, by its files and lines.
    known: dict[int, int] = {}  # The same by `id`. Ranks with equal stacks usually share one list.
    for rank in world.ranks.values():
        asked_for = 0 < world.stacks_asked_at <= rank.stacks_at
        if (stack := rank.stack) and ((is_current := rank.stack_is_current) or asked_for):
            if id(stack) not in known:
                places = tuple((frame.file, frame.line) for frame in stack)
                known[id(stack)] = numbers.setdefault(places, len(numbers))
            alike.setdefault((rank.number in blamed, is_current, known[id(stack)]), []).append(rank)
    ordered = sorted(alike.items(), key=lambda item: (not item[0][0], len(item[1])))
    if len(ordered) > _MAX_STACKS:  # Keep the commonest too: the rare ones are compared with it.
        ordered.insert(_MAX_STACKS - 1, ordered.pop())
    return MergedStacks(
        [
            MergedStack(
                first=ranks[0].number,
                count=len(ranks),
                ranks=wording.spans((rank.number for rank in ranks), 4),
                at_fault=at_fault,
                taken_at=None if current else max(rank.stacks_at for rank in ranks),
                frames=ranks[0].stack,
            )
            for (at_fault, current, _), ranks in ordered[:_MAX_STACKS]
        ],
        sum(len(ranks) for _, ranks in ordered[_MAX_STACKS:]),
    )
