"""Builds a world's view: what the job's page shows of its ranks.

Working out a page from thousands of ranks on every request would be slow. So the monitor builds the
view from the snapshot that it has just diagnosed, and stores it as one JSON document. A page then
reads one row. The tables fold equal ranks together and limit their rows, so only the rank map, at a
letter for each rank, grows with the world.

The picture is the part of a view that illustrates a verdict. An incident stores its own copy, so
its evidence outlasts the fault and the job. Views and pictures from earlier releases are read with
these same types, and the API returns them. So never rename a struct or a field in this folder, and
give each new field a default.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import msgspec

from rankpulse.diagnosis import wording
from rankpulse.diagnosis.desync import sides
from rankpulse.diagnosis.result import Diagnosis
from rankpulse.diagnosis.snapshot import Rank, World
from rankpulse.diagnosis.verdict import Verdict
from rankpulse.diagnosis.waits import time_spent
from rankpulse.diagnosis.waits.graph import BlockedOperation, Waits
from rankpulse.report.ranges import as_ranges
from rankpulse.report.schema import Frame, Operation
from rankpulse.views import chain, conditions, grid, merged_stacks, rank_table, setup, trends

_MAX_CULPRITS = 16  # How many culprits a picture describes one by one.
_MAX_GAPS = 8  # How many of the agents' distinct gaps a view lists.


class Culprit(msgspec.Struct):
    """Where a rank that is at fault runs, and at which line it is."""

    rank: int
    host: str
    device: str
    line: Frame | None  # The innermost frame of the user's own code.
    # In a desync, what it called and in which group.
    operation: str = ""
    group: str = ""


class _Call(NamedTuple):
    name: str
    group: str
    entry: Operation


class Picture(msgspec.Struct):
    """The state of a world's ranks, drawn as evidence for a verdict. An incident keeps a copy."""

    culprits: list[Culprit]
    on_gpus: bool
    group: str | None  # The label of the process group in which the verdict's ranks wait.
    rank_map: str  # A letter of `conditions.CONDITIONS` for each rank.
    chain: chain.Chain | None
    grid: grid.Grid | None
    stacks: merged_stacks.MergedStacks
    unreported_culprits: list[int] = []  # Ranks that are at fault, and known only by their absence.
    hosts: list[tuple[str, list[list[int]]]] = []  # Only an incident's has each host's ranks.
    others_called: tuple[str, str] | None = None  # In a desync, the operation and its group.

    def has_page(self, rank: int) -> bool:
        """Whether a rank had reported, or was in the files, so that there is a page to link to."""
        known = 0 <= rank < len(self.rank_map) and self.rank_map[rank] != "n"
        return known and rank not in self.unreported_culprits

    def neighbours(self, rank: int) -> tuple[int | None, int | None]:
        """Return the nearest ranks below and above `rank` that have a page, or None for either."""
        below, above = range(rank - 1, -1, -1), range(rank + 1, len(self.rank_map))
        return next(filter(self.has_page, below), None), next(filter(self.has_page, above), None)

    @property
    def totals(self) -> list[tuple[str, int]]:
        """The number of ranks in each condition that occurs, gravest first."""
        counts = ((letter, self.rank_map.count(letter)) for letter in conditions.CONDITIONS)
        return [(letter, count) for letter, count in counts if count]


class View(msgspec.Struct):
    """What a job's page shows of one world, as of `built_at`."""

    built_at: float
    picture: Picture
    table: rank_table.RankTable
    groups: list[setup.GroupFamily]
    differences: list[setup.Difference]
    gaps: list[str]  # What the agents could not observe or deliver, in words.
    heat: trends.Heat
    phases: list[trends.PhaseMark]
    # Only uploaded jobs have these two.
    outcome: str = ""  # How the job ended, unless in a failure.
    damage: list[str] = []  # A note on each file that could not be read to its end.
    links: dict[str, str] = {}  # The run's pages in experiment trackers.


def build(
    found: Diagnosis,
    failure: Verdict | None,
    before: View | None,
    now: float,
    has_new_groups: bool = True,
) -> View:
    """Return a world's new view, which continues the heat map and phase marks of `before`.

    `failure` is the verdict of the world's open incident, which can outlast the diagnosis that
    found it.
    """
    world, waits = found.world, found.waits
    ranks, running = world.ranks.values(), found.state == "running"
    culprits = failure.culprits if failure else []
    states = conditions.of_ranks(world, waits, failure, found.state)
    gaps = list(dict.fromkeys(gap for rank in ranks for gap in rank.identity.gaps))[:_MAX_GAPS]
    if dropped := sum(rank.state.dropped_steps for rank in ranks):
        gaps.append(f"Agents dropped {dropped:,} step records that they could not deliver.")
    stop = _blocked_op_of(waits, failure)
    heat = before.heat if before else trends.Heat()
    return View(
        built_at=now,
        picture=_picture(world, waits, failure, states, stop),
        table=rank_table.build(world, waits, states, stop),
        groups=before.groups if before and not has_new_groups else setup.families(world),
        differences=setup.differences(world),
        gaps=gaps,
        heat=trends.heat(heat, world, waits, culprits, now) if running else heat,
        phases=trends.phases(before.phases if before else [], world),
        links=next((rank.identity.links for rank in ranks if rank.identity.links), {}),
    )


def picture_of(found: Diagnosis, verdict: Verdict) -> Picture:
    """Return the picture that an incident keeps for `verdict`."""
    world, waits = found.world, found.waits
    states = conditions.of_ranks(world, waits, verdict, found.state)
    hosts: dict[str, list[int]] = defaultdict(list)
    for number in world.numbers:
        hosts[world.ranks[number].identity.host].append(number)
    picture = _picture(world, waits, verdict, states, _blocked_op_of(waits, verdict))
    picture.hosts = [(host, as_ranges(numbers)) for host, numbers in hosts.items()]
    return picture


def _picture(
    world: World,
    waits: Waits,
    verdict: Verdict | None,
    states: list[conditions.Condition],
    blocked_op: BlockedOperation | None,
) -> Picture:
    culprits = verdict.culprits if verdict else []
    # The grid compares SeqNums across ranks. P2p operations and graph replays have none to compare.
    comparable = blocked_op and not (blocked_op.operation.p2p or blocked_op.in_graph)
    seq = blocked_op.operation.seq if blocked_op and comparable else None
    named = [world.ranks[number] for number in culprits[:_MAX_CULPRITS] if number in world.ranks]
    is_desync = verdict is not None and verdict.kind == "desync"
    calls, others = (
        _calls(world, waits, blocked_op, culprits) if is_desync and blocked_op else ({}, None)
    )
    return Picture(
        culprits=[_culprit(world, rank, calls.get(rank.number)) for rank in named],
        on_gpus=any(rank.identity.device != "cpu" for rank in world.ranks.values()),
        group=blocked_op.group.label if blocked_op and blocked_op.is_in_a_group else None,
        rank_map=_rank_map(world, states, culprits),
        chain=chain.build(waits, culprits) if blocked_op else None,
        grid=_grid(world, blocked_op, culprits) if blocked_op and seq else None,
        stacks=merged_stacks.build(world, culprits),
        unreported_culprits=[number for number in culprits if number not in world.ranks],
        others_called=(others.name, others.group) if others else None,
    )


def _rank_map(world: World, states: list[conditions.Condition], culprits: list[int]) -> str:
    letters = bytearray(b"n" * world.size)
    for number in (*world.ranks, *culprits):
        letters[number] = ord(states[number].letter)
    return letters.decode()


def _calls(
    world: World, waits: Waits, stop: BlockedOperation, culprits: list[int]
) -> tuple[dict[int, _Call], _Call | None]:
    """Return what each culprit of a desync called, by rank, and what the others did."""
    seq, blamed = None if stop.operation.p2p else stop.operation.seq, set(culprits)
    issued = {} if seq is None else sides.at_seq(world, stop.group, seq)
    if len(issued) > 1:
        found = {
            number: _Call(f"{side} #{entry.shown_seq}", stop.group.label, entry)
            for side, members in sorted(issued.items(), key=lambda item: -len(item[1]))
            for number, entry in members.items()
        }
    else:  # The sides wait for each other, in different groups or in sends and receives.
        cycle = (each for deadlock in waits.deadlocks for each in deadlock if each.is_in_a_group)
        found = {
            number: _Call(wording.operation(entry), each.group.label, entry)
            for each in cycle
            for number, entry in each.waiters.items()
        }
    others = next((call for number, call in found.items() if number not in blamed), None)
    return {number: found[number] for number in blamed & found.keys()}, others


def _culprit(world: World, rank: Rank, call: _Call | None) -> Culprit:
    line = (call.entry.caller if call else None) or _line_of(world, rank)
    found = Culprit(rank.number, rank.identity.host, rank.identity.device, line)
    if call:
        found.operation, found.group = call.name, call.group
    return found


def _line_of(world: World, rank: Rank) -> Frame | None:
    """Return the line to show for a culprit: the one that the verdict cites."""
    cited = time_spent.where_it_went(world, rank)
    if not cited.stack_is_current:
        return None
    return wording.own_frame(cited.awaited_stack) or wording.own_frame(cited.stack)


def _grid(world: World, blocked_op: BlockedOperation, culprits: list[int]) -> grid.Grid:
    """Return the grid around a blocked operation, with the SeqNums that torch's logs use."""
    seq = blocked_op.operation.seq or 0
    found = grid.build(world, blocked_op.group, seq, culprits)
    shift = (blocked_op.operation.shown_seq or 0) - seq
    return msgspec.structs.replace(
        found, seq=seq + shift, columns=[n + shift for n in found.columns]
    )


def _blocked_op_of(waits: Waits, verdict: Verdict | None) -> BlockedOperation | None:
    """Return the blocked operation that best fits a failure, or None if nothing is blocked.

    Sibling groups can share a name and a SeqNum, so the culprit decides between them.
    """
    if verdict is None or not verdict.is_failure:
        return None
    culprit = verdict.culprits[0] if verdict.culprits else None
    return max(
        waits.blocked_ops,
        key=lambda blocked_op: (
            (blocked_op.group.name, blocked_op.operation.shown_seq) == (verdict.group, verdict.seq),
            culprit in blocked_op.awaited or culprit in blocked_op.waiters,
            not blocked_op.operation.p2p,
        ),
        default=None,
    )
