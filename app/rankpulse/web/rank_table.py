"""The job page's table: each rank's state and SeqNums, with identical ranks folded into a row."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from rankpulse.diagnosis import wording
from rankpulse.diagnosis.readings import Group
from rankpulse.diagnosis.snapshot import Rank, World
from rankpulse.diagnosis.verdict import Verdict
from rankpulse.diagnosis.waits import Waits

MAX_ROWS = 64
_MAX_COLUMNS = 12
_UNFOLDED_UP_TO = 16
_ORDER = ("culprit", "bad", "waiting", "good", "quiet")
_STAGES = {"starting": "Starting", "joining": "Joining", "left": "Left its groups"}
_FREEZES = {"gil": "Holding the GIL", "stopped": "Stopped", "disk": "Stuck in I/O"}


class Cell(NamedTuple):
    seq: int
    waits_here: bool
    awaited_here: bool


class Row(NamedTuple):
    tone: str
    state: str
    detail: str
    step: int | None
    cells: tuple[Cell | None, ...]


@dataclass
class RankTable:
    columns: list[str]
    rows: list[tuple[Row, list[int], str]]  # With its ranks, and where they run.
    hidden_ranks: int
    totals: list[tuple[str, str, int]]  # Tone, state and how many ranks.


def build(world: World, failure: Verdict | None, running: bool) -> RankTable:
    waits, culprits = Waits(world), set(failure.culprits if failure else ())
    awaited = {(n, stop.group.key) for n, stops in waits.chain_ends.items() for stop in stops}
    column_of = _columns(world)
    columns = list(dict.fromkeys(column_of.values()))[:_MAX_COLUMNS]
    folded: dict[tuple[Row, int], list[int]] = {}
    for number, rank in world.ranks.items():
        stops = {stop.group.key for stop in waits.stops_of.get(number, ())}
        cells = {
            column_of[state.key]: Cell(
                state.seq, state.key in stops, (number, state.key) in awaited
            )
            for state in rank.state.groups
            if state.key in column_of
        }
        tone, state, detail = _state(world, rank, waits, running)
        tone = "culprit" if number in culprits else tone
        row = Row(tone, state, detail, rank.state.step, tuple(map(cells.get, columns)))
        folded.setdefault((row, number if world.size <= _UNFOLDED_UP_TO else 0), []).append(number)
    if missing := [number for number in range(world.size) if number not in world.ranks]:
        folded[Row("quiet", "Not reporting", "", None, (None,) * len(columns)), 0] = missing
    rows = [(row, numbers) for (row, _), numbers in folded.items()]
    if world.size > _UNFOLDED_UP_TO:
        rows.sort(key=lambda item: _ORDER.index(item[0].tone))
    totals: Counter[tuple[str, str]] = Counter()
    for row, numbers in sorted(rows, key=lambda item: _ORDER.index(item[0].tone)):
        totals[row.tone, "At fault" if row.tone == "culprit" else row.state] += len(numbers)
    return RankTable(
        columns=columns,
        rows=[(row, numbers, _where(world, numbers)) for row, numbers in rows[:MAX_ROWS]],
        hidden_ranks=sum(len(numbers) for _, numbers in rows[MAX_ROWS:]),
        totals=[(tone, state, count) for (tone, state), count in totals.items()],
    )


def _columns(world: World) -> dict[str, str]:
    """A heading for each group in use. Sibling groups that share a description share a column."""
    used = {s.key for r in world.ranks.values() for s in r.state.groups if s.seq or s.pending}
    several_backends = len({world.groups[key].backend for key in used & world.groups.keys()}) > 1
    headings: dict[str, str] = {}
    for rank in world.ranks.values():
        taken: Counter[str] = Counter()
        for state in rank.state.groups:
            group = world.groups.get(state.key)
            if group and state.key in used and (group.size > 1 or world.size == 1):
                heading = _heading(group, few=len(used) <= _MAX_COLUMNS)
                heading += f" ({group.backend})" if several_backends else ""
                taken[heading] += 1
                repeat = f" {taken[heading]}" if taken[heading] > 1 else ""
                headings.setdefault(state.key, heading + repeat)
    return headings


def _heading(group: Group, few: bool) -> str:
    if group.description == "default_pg":
        return "Default"
    if group.description in ("", "undefined"):
        return f"Group {group.name[:8]}" if few else "Sub-group"
    return group.description.replace("_GROUP", "").replace("_", " ").capitalize()


def _state(world: World, rank: Rank, waits: Waits, running: bool) -> tuple[str, str, str]:
    state, place = rank.state, wording.place(rank).strip()
    if end := state.exit:
        if end.clean:
            return "quiet", "Finished", ""
        said = (end.error or "").partition("\n")[0][:80]
        code = "signal unknown" if end.code is None else f"exit code {end.code}"
        return "bad", "Ended", end.signal or said or code
    if not running or world.is_silent(rank):
        return "bad", "Silent", ""
    if state.frozen:
        return "bad", _FREEZES[state.frozen.why], place
    if stops := waits.stops_of.get(rank.number):
        operation = stops[0].operation
        name = f"in {operation.op}" if operation.op else ""
        return "waiting", "Waiting", name
    if state.stage != "running":
        return "quiet", _STAGES[state.stage], place
    if state.still >= max(3, 2 * (state.step_time or 0)):
        return "waiting", "Standing still", place
    return "good", "Running", state.phase or ""


def _where(world: World, numbers: list[int]) -> str:
    identities = [world.ranks[number].identity for number in numbers if number in world.ranks]
    if len(identities) == 1:
        return f"{identities[0].host} · {identities[0].device} · pid {identities[0].pid}"
    hosts = {identity.host for identity in identities}
    return wording.count(len(hosts), "host") if len(hosts) > 1 else "".join(hosts)
