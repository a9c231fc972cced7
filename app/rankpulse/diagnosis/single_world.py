"""Lists the rules, and runs them over one world.

A world has at most one failure, so the failure rules are tried in order and the first verdict wins.
Which list is tried depends on whether a rank has ended uncleanly. Every advisory rule runs on every
check. This module also decides the world's state, and whether its open failure is over.
"""

from __future__ import annotations

from dataclasses import replace

import msgspec

from rankpulse.diagnosis import history, killed_whole, leaks
from rankpulse.diagnosis.deaths.order import Deaths
from rankpulse.diagnosis.desync import earlier_signs
from rankpulse.diagnosis.result import Diagnosis, JobState
from rankpulse.diagnosis.rules import (
    comm_hang,
    connecting,
    crash,
    cycle,
    divergence,
    drift,
    ending,
    fallout,
    hardware,
    held_lock,
    idle,
    init_hang,
    lingering,
    loss_spike,
    lost,
    memory_growth,
    mismatch,
    nonfinite,
    same_data,
    slowdown,
    stall,
    straggler,
    timeout_mismatch,
)
from rankpulse.diagnosis.snapshot import World
from rankpulse.diagnosis.verdict import Fallout, Verdict
from rankpulse.diagnosis.waits import thresholds
from rankpulse.diagnosis.waits.graph import Waits

_AFTER_A_DEATH = (ending, crash, fallout)
_WHILE_ALIVE = (
    mismatch,
    stall,
    held_lock,
    cycle,
    connecting,
    comm_hang,
    init_hang,
    lost,
    lingering,
    idle,
    drift,
)
_ADVISORIES = (
    nonfinite,
    divergence,
    memory_growth,
    hardware,
    straggler,
    slowdown,
    loss_spike,
    same_data,
    timeout_mismatch,
)


def apply_rules(world: World, now: float) -> Diagnosis:
    """Return the diagnosis of a world taken alone, without regard to its job's other worlds."""
    world = replace(world)  # A copy, so that the caller's history does not change.
    world.history = history.note_contact(world, now)
    open_failure = world.open_failure
    presumed = open_failure if killed_whole.is_presumed(world, open_failure) else None
    if presumed:  # To the rules it is still the silence that it was.
        world.open_failure = msgspec.structs.replace(presumed, kind="lost")
    disproved = presumed is not None and killed_whole.is_disproved(world, presumed)
    if disproved:
        world.open_failure = presumed = None
    waits, deaths = Waits(world), Deaths(world, now)
    world.history = history.learn(world, waits)
    state = _state(world, deaths, now)
    failure = _find_failure(world, waits, deaths, state, presumed, now)
    recovered = disproved or (not presumed and _has_recovered(world, deaths, waits, failure))
    world.open_failure = open_failure
    return Diagnosis(
        world=world,
        waits=waits,
        failure=failure and leaks.cite(world, failure),
        advisories=_find_advisories(world, waits, now),
        state=state,
        wants_operations=thresholds.wants_operations(world, waits),
        recovered=recovered,
    )


def _find_advisories(world: World, waits: Waits, now: float) -> list[Verdict]:
    """Return the advisories. A slowdown that is a straggler's doing is no incident of its own."""
    found = list(filter(None, (rule.find(world, waits, now) for rule in _ADVISORIES)))
    if any(each.kind == "straggler" for each in found) and not world.findings.all_are_slower:
        return [each for each in found if each.kind != "slowdown"]
    return found


def _find_failure(
    world: World,
    waits: Waits,
    deaths: Deaths,
    state: JobState,
    presumed: Verdict | None,
    now: float,
) -> Verdict | None:
    """Return the verdict of the first rule that finds a failure.

    `presumed` is the open failure, if that takes a silence for an out-of-memory kill.
    """
    if state == "finished" and world.alive:
        return None
    if state == "lost":
        silence = lost.find(world, waits, now)
        silence = silence and killed_whole.explain(world, silence, presumed, now)
        return _after_silence(world.open_failure, silence)
    if deaths.unclean:
        found = (rule.find(world, waits, deaths, now) for rule in _AFTER_A_DEATH)
    else:
        found = (rule.find(world, waits, now) for rule in _WHILE_ALIVE)
    verdict = next(filter(None, found), None)
    if verdict and verdict.kind == "lost":
        return killed_whole.explain(world, verdict, presumed, now)
    return earlier_signs.cite(world, verdict) if verdict and verdict.kind == "desync" else verdict


def _after_silence(earlier: Verdict | None, silence: Verdict | None) -> Verdict | None:
    """Return the verdict on a lost world. Silence does not replace a hang that came before it."""
    if earlier is None or earlier.kind == "lost":
        return silence
    if silence is None or silence.severity != "critical" or earlier.severity == "critical":
        return None
    if earlier.working or earlier.since is None:  # The job was going on, so the silence is news.
        return silence
    evidence = [*earlier.evidence, Fallout("Then the whole job went silent.")]
    return msgspec.structs.replace(earlier, severity="critical", evidence=evidence)


def _state(world: World, deaths: Deaths, now: float) -> JobState:
    """Return whether the world is running, finished, failed, cancelled or lost."""
    allowed_silence = world.settings.silence if deaths.unclean else world.settings.job_silence
    if world.alive and world.quiet_for(now) < allowed_silence:
        return "running"
    if deaths.unclean:
        return "cancelled" if deaths.cancelled else "failed"
    if world.alive:
        return "finished" if all(map(world.may_have_finished, world.alive)) else "lost"
    if len(world.ranks) < world.size and now - world.heard_at < world.settings.silence:
        return "running"  # The first report of a short job's other ranks may be on its way.
    return "finished"


def _has_recovered(world: World, deaths: Deaths, waits: Waits, failure: Verdict | None) -> bool:
    """Whether reports show that the open failure is over. `failure` is this check's verdict."""
    open_failure = world.open_failure
    if open_failure is None:
        return False
    if deaths.unclean:
        # A job-wide kill looks like a crash until all its reports are in.
        return deaths.cancelled and open_failure.kind == "crash" and not open_failure.waiting
    stuck_at = {
        (each.group.name, each.operation.shown_seq)
        for each in waits.blocked_ops
        if each.operation.seq
    }
    if (open_failure.group, open_failure.seq) in stuck_at:
        return False  # Even if it seems to have begun later: agents' clocks skip a suspension.
    if (began := open_failure.since) is None:
        # A silent desync is over when it has grown old, and gives way to a fault of another kind.
        return failure.kind != "desync" if failure else world.history.drift is None
    if open_failure.kind == "lost" and not open_failure.waiting:
        return all(rank.seen_at > began + 1 for rank in world.alive) and not (
            failure and failure.kind == "lost"
        )
    if failure is not None and failure.since is not None:
        is_silence = failure.kind == "lost" or killed_whole.is_presumed(world, failure)
        return not is_silence and failure.since > began + 3  # Another fault has followed.
    if any(blocked_op.since < began + 3 for blocked_op in waits.blocked_ops):
        return False
    is_heard = world.quiet_for(world.history.checked_at) < world.settings.silence
    was_pause = open_failure.kind == "stall" and not (failure or open_failure.waiting)
    if was_pause and is_heard and any(thresholds.is_working(world, rank) for rank in world.alive):
        return True  # Nobody waited, and a rank is at work again.
    involved = [
        world.ranks[n] for n in open_failure.waiting if n in world.ranks
    ] or world.ranks.values()
    return any(rank.seen_at - rank.still > began + 1.5 or rank.state.exit for rank in involved)
