"""Ranks wait for each other in different operations, so that none can ever finish."""

from __future__ import annotations

from rankpulse.diagnosis import patience, stop_evidence, wording
from rankpulse.diagnosis.rules import drift, mismatch
from rankpulse.diagnosis.snapshot import World
from rankpulse.diagnosis.verdict import Evidence, Severity, Verdict
from rankpulse.diagnosis.waits import Stop, Waits

# Reports from different moments can draw a cycle that never existed. They must overlap this long.
_OVERLAP = 1.0


def find(world: World, waits: Waits, now: float) -> Verdict | None:
    for knot in waits.knots:
        if is_deadlock(world, knot) and (verdict := _judge(world, waits, knot, now)):
            return verdict
    return None


def is_deadlock(world: World, knot: list[Stop]) -> bool:
    if len(knot) < 2 or _transfers_match(knot):
        return False
    # Sequence numbers alone do not show which operation is the oldest, unless calls block.
    return not any(
        stop.perhaps or not world.ranks[min(stop.waiters)].groups[stop.group.key].blind
        for stop in knot
        if stop.inferred
    )


def _transfers_match(knot: list[Stop]) -> bool:
    if not all(stop.operation.p2p for stop in knot):
        return False
    sends = {(s.group.key, n, peer) for s in knot for n in s.waiters for peer in s.operation.to}
    return any(
        (stop.group.key, peer, number) in sends
        for stop in knot
        for number in stop.waiters
        for peer in stop.operation.source or (() if stop.operation.to else stop.awaited)
    )


def _judge(world: World, waits: Waits, knot: list[Stop], now: float) -> Verdict | None:
    ranks = [world.ranks[number] for stop in knot for number in stop.waiters]
    began = [
        world.ranks[number].seen_at - world.ranks[number].groups[stop.group.key].still
        for stop in knot
        for number in stop.waiters
    ]
    seconds = min(rank.seen_at for rank in ranks) - max(began)
    # A rank that issued its operation asynchronously may yet go on to untie the knot.
    free = [rank for rank in ranks if rank.state.still < 1 or not rank.seems_blocked_by_peers]
    severity: Severity | None = "critical" if seconds >= _OVERLAP else None
    if free:
        severity = patience.severity(world, seconds, free, patience.shortest_timeout(waits))
    if severity is None:
        return None
    culprits, reason = _culprits(world, knot)
    knot = sorted(knot, key=lambda s: (set(culprits).isdisjoint(s.waiters), min(s.waiters)))
    sides = [
        f"{wording.ranks(stop.waiters)} in {wording.operation(stop.operation)} of "
        f"{stop.group.label}{wording.place(world.ranks[min(stop.waiters)])}"
        for stop in knot[:2]
    ]
    summary = f"Desync: ranks wait for each other, {' and '.join(sides)}."
    on_cpu = all(stop.group.backend == "gloo" for stop in knot)
    stop = stop_evidence.leading(knot)
    if free and on_cpu:  # Nothing but its own code holds such a rank up.
        culprits = [rank.number for rank in free] if len(free) < len(ranks) else []
        reason = "Its own operation is asynchronous, so it is not what holds this rank up."
        summary = wording.sentence(
            f"{wording.who(free)} {wording.verb(culprits, 'has', 'have')} kept others waiting for "
            f"{wording.duration(seconds)}{wording.place(free[0])}; "
            f"{stop_evidence.countdown(stop, waits, culprits, now)}"
        )
    elif free:
        culprits, reason = (
            [],
            (
                f"The stack of {wording.who(free)} shows no wait. If it issued its operation "
                "asynchronously, this is a stall on that line instead, so no rank is named."
            ),
        )
    return Verdict(
        kind="stall" if free and on_cpu else "desync",
        severity=severity,
        summary=summary,
        evidence=[*wording.stacks(ranks), Evidence(reason), *stop_evidence.chain(waits, stop)],
        advice=mismatch.ADVICE,
        **stop_evidence.fields(stop, waits, culprits),
    )


def _culprits(world: World, knot: list[Stop]) -> tuple[list[int], str]:
    for stop in knot:
        if known := drift.culprits_in(world, stop.group):
            return known
    if len(knot) == 2:
        # Only ranks that belong to both operations had a choice, so only they vote.
        fewer, more = sorted(
            (set(one.waiters) & set(other.members) for one, other in (knot, knot[::-1])), key=len
        )
        if len(fewer) < len(more):
            return sorted(fewer), f"{len(more):,} ranks of both groups agree on which comes first."
    entries = {number: entry for stop in knot for number, entry in stop.waiters.items()}
    if strays := mismatch.left_the_pattern(entries):
        return strays, wording.sentence(f"{wording.ranks(strays)} left the order of earlier steps")
    return [], "No side is a majority and earlier steps do not decide, so no rank is named."
