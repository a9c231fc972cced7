"""Builds the grid of a group's ranks against the SeqNums around a blocked operation.

A missing or different operation stands out in it. Ranks with the same cells share a row, so the
grid stays small in a large world.
"""

from __future__ import annotations

from collections import Counter
from typing import Literal

import msgspec

from rankpulse.diagnosis import members, wording
from rankpulse.diagnosis.collectives import SAME_SIZE
from rankpulse.diagnosis.snapshot import World
from rankpulse.report.schema import Group, GroupState, Operation

_BEFORE, _AFTER = 3, 2  # How many SeqNums are shown on each side of the blocked one.
_MAX_ROWS = 12


class GridCell(msgspec.Struct, frozen=True):
    """What a row's ranks did at one SeqNum.

    "issued" means that they reached it, but the operation is not known. "absent" means that they
    have not reached it, and "unknown" that their state is missing or may be out of date.
    """

    state: Literal["done", "unfinished", "issued", "absent", "unknown"]
    op: str = ""
    size: str = ""
    odd: bool = False  # It differs from what most ranks issued.


class GridRow(msgspec.Struct):
    """Ranks with the same cells. `ranks` lists them as text, and `first` is the first of them."""

    first: int
    ranks: str
    at_fault: bool
    cells: list[GridCell]


class Grid(msgspec.Struct):
    """A group's ranks against the SeqNums in `columns`, around the blocked SeqNum `seq`.

    `hidden_ranks` counts the ranks whose rows did not fit.
    """

    group: str
    seq: int
    columns: list[int]
    rows: list[GridRow]
    hidden_ranks: int


def build(world: World, group: Group, seq: int, culprits: list[int]) -> Grid:
    """Return a group's grid around `seq`, with the culprits' rows first and then the smallest."""
    columns, blamed = list(range(max(1, seq - _BEFORE), seq + _AFTER + 1)), set(culprits)
    folded: dict[tuple[bool, tuple[GridCell, ...]], list[int]] = {}
    known: dict[object, list[int]] = {}  # The same rows, by objects that most ranks share.
    absent = members.unreported(world, group.members, members.MAX_UNREPORTED)
    listed = sorted(members.reported(world, group) + absent)
    for number in listed:
        rank = world.ranks.get(number)
        # A frozen, silent or dead rank may have gone further than it last told.
        outdated = (
            rank is None or bool(rank.state.frozen or rank.state.exit) or world.is_silent(rank)
        )
        if world.from_files:
            outdated = rank is None or rank.state_in(group.key) is None
        state = (rank and rank.state_in(group.key)) or GroupState(group.key)
        about = id(state.recent), id(state.pending), state.seq, outdated
        if (row := known.get((number in blamed, about))) is None:
            cells = tuple(_cell(state, column, outdated) for column in columns)
            row = known[number in blamed, about] = folded.setdefault((number in blamed, cells), [])
        row.append(number)
    votes: list[Counter[str]] = [Counter() for _ in columns]
    for (at_fault, cells), numbers in folded.items():
        for vote, cell in zip(votes, cells, strict=True):
            vote[_signature(cell)] += 0 if at_fault or not cell.op else len(numbers)
    rows = sorted(folded.items(), key=lambda item: (not item[0][0], len(item[1]), item[1][0]))
    return Grid(
        group.label,
        seq,
        columns,
        [
            GridRow(
                numbers[0],
                wording.spans(numbers, 4),
                at_fault,
                list(map(_marked_if_odd, cells, votes)),
            )
            for (at_fault, cells), numbers in rows[:_MAX_ROWS]
        ],
        sum(len(numbers) for _, numbers in rows[_MAX_ROWS:]) + group.size - len(listed),
    )


def _cell(state: GroupState, seq: int, outdated: bool) -> GridCell:
    for entry in (*state.recent, state.pending):
        if entry and entry.op and entry.seq == seq and not entry.p2p:
            return GridCell("done" if entry.done else "unfinished", entry.op, _size(entry))
    return GridCell("issued" if seq <= state.seq else "unknown" if outdated else "absent")


def _size(entry: Operation) -> str:
    """Return an operation's size, such as "1,024 Float", or "1,024 values" with no dtype."""
    if entry.elements is None:
        return ""
    if entry.dtype:
        return f"{entry.elements:,} {entry.dtype}"
    return wording.count(entry.elements, "value")


def _signature(cell: GridCell) -> str:
    """Return what must match across ranks: the operation, and its size if that must be equal."""
    return f"{cell.op} {cell.size if cell.op in SAME_SIZE else ''}"


def _marked_if_odd(cell: GridCell, votes: Counter[str]) -> GridCell:
    """Mark a cell as odd if another operation in its column has at least as many votes."""
    own = _signature(cell)
    # On a tie with no culprit, both sides differ.
    odd = bool(cell.op) and any(
        count >= max(1, votes[own]) for name, count in votes.items() if name != own
    )
    return msgspec.structs.replace(cell, odd=odd)
