"""Builds the table of each rank's condition, step and SeqNums, with equal ranks in one row."""

from __future__ import annotations

from itertools import chain
from operator import attrgetter
from typing import Literal

import msgspec

from rankpulse.diagnosis import members, wording
from rankpulse.diagnosis.snapshot import World
from rankpulse.diagnosis.waits.graph import BlockedOperation, Waits
from rankpulse.report.schema import Group
from rankpulse.views.conditions import CONDITIONS, Condition

_MAX_ROWS = 32  # The ranks of further rows are only counted.
_MAX_COLUMNS = 12  # Of process groups.
_UNFOLDED_UP_TO = 16  # A world of up to this many ranks has a row for each.

# The last collective issued, and whether the rank waits or is awaited in that group.
Cell = tuple[int, Literal["", "waits", "awaited"]] | None
_Cells = tuple[Cell, ...]
_Stops = tuple[int | None, ...]
_Mark = tuple[Literal["waits", "awaited"], int | None]  # With the SeqNum, if it has one.
_KEY = attrgetter("key")


class RankRow(msgspec.Struct):
    """One rank, or several with the same condition, step and SeqNums."""

    first: int  # The lowest of its ranks.
    ranks: str
    where: str
    condition: str  # A letter of `CONDITIONS`.
    detail: str
    step: int | None
    cells: tuple[Cell, ...]
    # For each cell, the SeqNum that its ranks wait in or are awaited at, if they have one.
    stops: tuple[int | None, ...] = ()


class RankTable(msgspec.Struct):
    """The ranks of a world, with a column for each process group or set of sibling groups."""

    columns: list[str]
    rows: list[RankRow]
    hidden_ranks: int


def build(
    world: World, waits: Waits, conditions: list[Condition], stop: BlockedOperation | None
) -> RankTable:
    """Return the table. In a large world, the rows with the gravest condition come first.

    `stop` is the operation that the verdict is about.
    """
    awaited, waiting = _marks(waits.chain_ends, "awaited"), _marks(waits.blocked_ops_of, "waits")
    marked = awaited | waiting  # A chain end waits for nobody.
    column_of = _columns(world, set().union(*waiting.values()))
    # The columns of the stop come first, so that a narrow screen shows them.
    keys = [stop.group.key if stop else "", *chain.from_iterable(marked.values())]
    stopped = [column_of[key] for key in keys if key in column_of]
    columns = list(dict.fromkeys([*stopped, *column_of.values()]))[:_MAX_COLUMNS]
    folded: dict[tuple[Condition, int | None, _Cells, _Stops, int], list[int]] = {}
    absent = members.unreported(world, [(0, world.size, 1)], members.MAX_UNREPORTED)
    listed = sorted(world.numbers + absent)
    known: dict[object, tuple[_Cells, _Stops]] = {}  # Most ranks' cells are some other rank's.
    for number in listed:
        rank = world.ranks.get(number)
        states, marks = rank.state.groups if rank else [], marked.get(number, {})
        seen = tuple(
            [(column_of[s.key], s.seq, marks.get(s.key)) for s in states if s.key in column_of]
        )
        if (row := known.get(seen)) is None:
            cells: dict[str, Cell] = {at: (seq, mark[0] if mark else "") for at, seq, mark in seen}
            stops = {at: mark[1] for at, _, mark in seen if mark}
            row = known[seen] = tuple(map(cells.get, columns)), tuple(map(stops.get, columns))
        alone = number if world.size <= _UNFOLDED_UP_TO else 0
        step = rank.state.step if rank else None
        folded.setdefault((conditions[number], step, *row, alone), []).append(number)
    rows = list(folded.items())
    if world.size > _UNFOLDED_UP_TO:
        rows.sort(key=lambda item: list(CONDITIONS).index(item[0][0].letter))
    return RankTable(
        columns,
        [
            RankRow(ns[0], wording.spans(ns, 2), _where(world, ns), *condition, step, last, at)
            for (condition, step, last, at, _), ns in rows[:_MAX_ROWS]
        ],
        sum(len(numbers) for _, numbers in rows[_MAX_ROWS:]) + world.size - len(listed),
    )


def _marks(
    by_rank: dict[int, list[BlockedOperation]], word: Literal["waits", "awaited"]
) -> dict[int, dict[str, _Mark]]:
    """Return a mark for each of some ranks' blocked operations, by rank and by group key."""
    marks: dict[BlockedOperation, tuple[str, _Mark]] = {
        each: (each.group.key, (word, _shown_seq(each))) for each in set().union(*by_rank.values())
    }
    return {number: dict(map(marks.__getitem__, reversed(its))) for number, its in by_rank.items()}


def _shown_seq(blocked_op: BlockedOperation) -> int | None:
    return (
        None if blocked_op.operation.p2p or blocked_op.in_graph else blocked_op.operation.shown_seq
    )


def _columns(world: World, waited_in: set[str]) -> dict[str, str]:
    """Return a heading for each group in use, by its key. Sibling groups share a heading."""
    used = waited_in | {s.key for r in world.ranks.values() for s in r.state.groups if s.seq}
    groups = {key: world.groups[key] for key in used if key in world.groups}
    several_backends = len({group.backend for group in groups.values()}) > 1
    headings: dict[str, str] = {}
    unnamed = set(groups)
    for rank in world.ranks.values():
        if unnamed.isdisjoint(keys := list(map(_KEY, rank.state.groups))):
            continue
        taken: dict[str, int] = {}
        for group in filter(None, map(groups.get, keys)):
            heading = _heading(group, few=len(groups) <= _MAX_COLUMNS)
            heading += f" ({group.backend})" if several_backends else ""
            repeat = taken[heading] = taken.get(heading, 0) + 1
            headings.setdefault(group.key, f"{heading} {repeat}" if repeat > 1 else heading)
        unnamed.difference_update(keys)
    return {key: text for key, text in headings.items() if groups[key].size > 1 or world.size == 1}


def _heading(group: Group, few: bool) -> str:
    """Return a group's heading. A group with no role is named only if the world has `few`."""
    if group.description == "default_pg":
        return "Default"
    return (group.role or (group.short_label if few else "sub-group")).capitalize()


def _where(world: World, numbers: list[int]) -> str:
    """Return the ranks' host, or the number of hosts if there are several."""
    hosts = {world.ranks[number].identity.host for number in numbers if number in world.ranks}
    hosts.discard("")
    return wording.count(len(hosts), "host") if len(hosts) > 1 else "".join(hosts)
