"""Carries forward what a single snapshot cannot show, such as the usual length of a job's waits.

Diagnosis keeps no state of its own. Each check takes the `History` that the last one returned,
updates a copy and returns it for the caller to store. It holds the wait in progress, and the job's
earlier waits and pauses, so that thresholds rise for a job in which those are normal. It holds when
the whole world was last heard again after a silence, so that ranks which are slow to come back from
an outage are not called silent. It also keeps a drift, a divergence and a leak for as long as they
matter, since later reports no longer show them.
"""

from __future__ import annotations

import msgspec

from rankpulse.diagnosis import idleness, leaks, replicas
from rankpulse.diagnosis.desync import step_counts
from rankpulse.diagnosis.snapshot import History, Wait, World
from rankpulse.diagnosis.waits import habits, thresholds, time_spent
from rankpulse.diagnosis.waits.graph import Waits

_REMEMBERED_RESTS = 8
_GAP_JITTER = 1.5  # An idle gap has ended when it is this many seconds shorter than before.
# The most seconds of silence that are put down to a late check. A slowed world's checks are further
# apart, so its breaks are noted as reports are stored, and come in `World.listening_since`.
_LONGEST_CHECK_GAP = 4.0


def note_contact(world: World, now: float) -> History:
    """Return the history, updated with when the world was last heard and since when unbroken."""
    history = world.history
    longest_gap = max(_LONGEST_CHECK_GAP, world.settings.silence - 1)
    unwatched = min(now - history.checked_at, longest_gap)
    resumed = world.heard_at - history.heard_at > world.settings.silence / 2 + unwatched
    since = world.heard_at if resumed else history.heard_since
    since = max(since, world.listening_since)
    return msgspec.structs.replace(
        history,
        heard_at=world.heard_at,
        heard_since=since,
        checked_at=now,
        others_heard_at=max(history.others_heard_at, world.others_heard_at),
    )


def learn(world: World, waits: Waits) -> History:
    """Return the history, updated with the current wait, any wait or gap that ended, and drift."""
    history = msgspec.structs.replace(world.history)
    earlier, history.wait = history.wait, _current_wait(world, waits, history.wait)
    if earlier and world.alive and not (history.wait and _continues(history.wait.since, earlier)):
        habits.remember(history, earlier)
    gap, rest = idleness.idle_for(world), idleness.motionless_for(world)
    if gap < history.gap - _GAP_JITTER:
        history.longest_gap = max(history.longest_gap, history.gap)
    if rest < history.rest - _GAP_JITTER and history.rest >= world.settings.idle_critical / 3:
        history.rests = [*history.rests, history.rest][-_REMEMBERED_RESTS:]
    history.gap, history.rest = gap, rest
    if history.is_starting and world.step is not None:
        history.lengths, history.rests = {}, []
        history.longest_gap = history.gap = history.rest = 0
    history.is_starting = world.step is None
    history.drift = step_counts.current(world)
    replicas.compare(world, history)
    leaks.remember(world, history)
    return history


def _continues(since: float, earlier: Wait) -> bool:
    """Whether a wait that began at `since` is `earlier`, as it began before that was last seen."""
    return since < earlier.since + max(earlier.seconds - 0.5, 0.5)


def _current_wait(world: World, waits: Waits, earlier: Wait | None) -> Wait | None:
    """Return the longest wait in the graph, with what `earlier` knew if it is the same wait."""
    if not waits.blocked_ops:
        return None
    oldest = max(waits.blocked_ops, key=lambda blocked_op: blocked_op.seconds)
    awaited = [world.ranks[number] for number in waits.chain_ends if number in world.ranks]
    is_same = earlier and _continues(oldest.since, earlier)
    wait = msgspec.structs.replace(earlier) if earlier and is_same else Wait(0, 0, step=world.step)
    wait.since, wait.seconds = oldest.since, oldest.seconds
    wait.phase = thresholds.phase_of(awaited) or wait.phase
    wait.group = (waits.first_to_abort or oldest).group.key
    wait.expected_for = thresholds.expected_for(world.ranks[n] for n in waits.blocked_ops_of)
    if awaited:
        time_spent.note(wait, min(awaited, key=lambda r: (bool(r.outside_wait), r.number)))
    return wait
