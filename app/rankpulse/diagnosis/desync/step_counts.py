"""Detects drift: an optimizer step in which members issued different numbers of collectives.

If a rank skips a collective and its next one has the same shape, the two are matched and the job
runs on with mixed data. Each rank reports how many collectives it issued in each recent step (its
`Rhythm`). One step on which the members differ, between steps on which they all agree, is a drift.
`history` keeps the first one, so that a later hang can be traced back to it.
"""

from __future__ import annotations

from collections import defaultdict
from itertools import accumulate

from rankpulse.diagnosis import wording
from rankpulse.diagnosis.snapshot import Drift, World
from rankpulse.diagnosis.verdict import Verdict
from rankpulse.diagnosis.waits import wait_evidence
from rankpulse.diagnosis.waits.graph import BlockedOperation, Waits
from rankpulse.report.schema import Group, Rhythm

# Steps on which all members must agree, before and after the one that differs.
_STEADY_STEPS = 5
# A job that runs on for this many steps has got over a drift, which then explains nothing new.
_RECENT_STEPS = 1000
ADVICE = (
    "Since that step, collectives have mixed data from different steps, so the results are "
    "suspect. Find the branch that skips or adds a collective, and resume from before it."
)


def current(world: World) -> Drift | None:
    """Return the drift that the history holds or that the reports show, unless it is old."""
    known = world.history.drift
    if known is None:
        return _detect(world)
    members = (rank.state_in(known.group) for rank in world.ranks.values())
    latest = min((state.rhythm.step for state in members if state and state.rhythm), default=0)
    return known if latest - known.step <= _RECENT_STEPS else _detect(world)


def _detect(world: World) -> Drift | None:
    """Return a drift that the current reports show, in a group whose members all report counts."""
    ranks = world.ranks
    uneven = {
        state.key
        for rank in ranks.values()
        for state in rank.state.groups
        if state.rhythm and len(state.rhythm.runs) > 2
    }
    if not uneven:
        return None
    rhythms: dict[str, dict[int, Rhythm]] = defaultdict(dict)
    for number, rank in ranks.items():
        for state in rank.state.groups:
            if state.rhythm and state.key in uneven and state.key in world.groups:
                rhythms[state.key][number] = state.rhythm
    for key, members in rhythms.items():
        if len(members) == world.groups[key].size and (drift := _compare(key, members)):
            return drift
    return None


def culprits_in(world: World, group: Group) -> tuple[list[int], str] | None:
    """Return the culprits of an earlier drift in this group and the reason, if there was one."""
    drift = world.history.drift
    if drift is None or drift.group != group.key:
        return None
    return drift.culprits, f"It began earlier: {describe(drift)}."


def confirmed_by_wait(
    world: World, waits: Waits, blocked_op: BlockedOperation, now: float
) -> Verdict | None:
    """Return a critical desync verdict if an earlier drift explains this blocked operation.

    It does if the awaited ranks are exactly those that issued the fewest collectives: the others
    run out of partners as soon as those ranks pause.
    """
    drift = world.history.drift
    if drift is None or drift.group != blocked_op.group.key:
        return None
    if set(blocked_op.awaited) != set(min(drift.counts)[1]):
        return None
    finding = (
        f"Desync in {blocked_op.group.label}: {describe(drift)}, and now "
        f"{wording.operation(blocked_op.operation)} has no partner"
    )
    return Verdict(
        kind="desync",
        severity="critical",
        evidence=wait_evidence.chain(waits, blocked_op),
        advice=ADVICE,
        **wait_evidence.summaries(finding, blocked_op, waits, drift.culprits, now),
        **wait_evidence.fields(blocked_op, waits, drift.culprits),
    )


def describe(drift: Drift) -> str:
    """Return a clause that says how many collectives each side issued, culprits first."""
    sides = sorted(drift.counts, key=lambda side: set(drift.culprits).isdisjoint(side[1]))
    issued = [
        f"{wording.ranks(ranks)} issued {wording.count(n, 'collective')}" for n, ranks in sides
    ]
    return f"in optimizer step {drift.step}, {' but '.join(issued[:3])}"


def _compare(key: str, members: dict[int, Rhythm]) -> Drift | None:
    """Return the first step on which the members differ, if they agree on the steps around it."""
    # Ranks with the same runs are compared once. The last run's length only dates a report.
    alike: dict[tuple[tuple[int, int], ...], list[int]] = defaultdict(list)
    for number, rhythm in members.items():
        first = rhythm.step - sum(steps for steps, _ in rhythm.runs) + 1
        starts = accumulate((steps for steps, _ in rhythm.runs), initial=first)
        alike[tuple(zip(starts, (each for _, each in rhythm.runs), strict=False))].append(number)
    if len(alike) < 2 or () in alike:
        return None
    low = max(runs[0][0] for runs in alike)
    high = min(rhythm.step for rhythm in members.values())

    def issued(step: int) -> dict[int, list[int]]:
        counts: dict[int, list[int]] = defaultdict(list)
        for runs, numbers in alike.items():
            counts[next(each for start, each in reversed(runs) if start <= step)] += numbers
        return counts

    for step in sorted({start for runs in alike for start, _ in runs}):
        around = range(step - _STEADY_STEPS, step + _STEADY_STEPS + 1)
        if around[0] < low or around[-1] > high or step < high - _RECENT_STEPS:
            continue
        if [each for each in around if len(issued(each)) > 1] == [step]:
            usual = {count for each in around if each != step for count in issued(each)}
            counts = issued(step)
            return Drift(key, step, _strays(counts, usual), sorted(counts.items()))
    return None


def _strays(counts: dict[int, list[int]], usual: set[int]) -> list[int]:
    """Return the ranks outside the largest side. In a tie, the usual count decides, if it can."""
    largest, second, *_ = sorted(counts, key=lambda count: -len(counts[count]))
    if len(counts[largest]) == len(counts[second]):
        if len(usual) != 1 or not usual <= set(counts):
            return []
        (largest,) = usual
    return sorted(n for count, numbers in counts.items() if count != largest for n in numbers)
