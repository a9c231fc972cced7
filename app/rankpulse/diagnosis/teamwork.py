"""Diagnoses one world of a job that has several, so that one fault is still one incident."""

from __future__ import annotations

import re
from dataclasses import replace

import msgspec

from rankpulse.diagnosis import actor_fates, engine
from rankpulse.diagnosis.deaths import TOGETHER, exit_of
from rankpulse.diagnosis.engine import Diagnosis
from rankpulse.diagnosis.snapshot import World
from rankpulse.diagnosis.team import DRIVER, DRIVERS, IDLE, Team
from rankpulse.diagnosis.verdict import Verdict

# Long enough for the world in which a driver's error began to give its own verdict.
_ORIGIN_SECONDS = 3.0
_GENERATING = re.compile(r"rollout|generat|sampl", re.IGNORECASE)
_HEADING = re.compile(
    r"In the (?:driver|controller|.+? world(?: \d+)?)( \(driver's stage: .+?\))?, "
)


def diagnose(world: World, team: Team | None, now: float) -> Diagnosis:
    if team is None:
        return engine.diagnose(world, now)
    if team.set_aside:
        return replace(engine.diagnose(world, now), failure=None, advisories=[], recovered=True)
    judged = world
    if team.role == DRIVER:
        judged = actor_fates.of_driver(world)
    elif team.driver:
        judged = actor_fates.of_actors(world, team.driver)
    found = engine.diagnose(judged, now)
    failure = found.failure
    if failure and team.role in DRIVERS and _failed_by_an_actor(judged):
        if team.others_failed or now - judged.heard_at < _ORIGIN_SECONDS:
            return replace(found, failure=None, recovered=True)
        failure = msgspec.structs.replace(
            failure,
            culprits=[],
            advice="The error came from an actor that reports no failure. Read Ray's log of it.",
        )
    if failure and _is_expected_pause(failure, judged, team):
        failure = None
        found.recovered |= world.standing is not None and _is_pause(world.standing)
    if failure and _may_be_dismissal(judged, team, now):
        failure = None
    return replace(
        found,
        failure=failure and _placed(failure, team, world.standing),
        advisories=[_placed(each, replace(team, drivers=[]), None) for each in found.advisories],
    )


def _failed_by_an_actor(world: World) -> bool:
    return any(rank.state.exit and rank.state.exit.from_actor for rank in world.ranks.values())


def _is_pause(failure: Verdict) -> bool:
    """Nothing moves, and nobody waits."""
    return failure.kind == "stall" and not (failure.waiting or failure.culprits or failure.group)


def _is_expected_pause(failure: Verdict, world: World, team: Team) -> bool:
    if not _is_pause(failure):
        return False
    generating = bool(_GENERATING.search(team.stage))
    if team.role in DRIVERS:
        return generating or team.others_idle_for < world.settings.idle_warning
    # A rank with a phase of its own, such as one forward pass, has no such excuse.
    return generating and all(rank.state.phase in (None, IDLE) for rank in world.alive)


def _may_be_dismissal(world: World, team: Team, now: float) -> bool:
    """Actors are killed one by one, so the first of them looks like a fault for a moment."""
    if team.role == DRIVER or not team.driver or actor_fates.has_own_death(world):
        return False
    killed = [rank for rank in world.ranks.values() if actor_fates.was_killed(rank)]
    if not killed:
        return False
    released = team.driver.state.exit or team.driver.state.stage == "left"
    if released and all(exit_of(rank).signal == "SIGTERM" for rank in killed):
        return True
    return now - min(rank.seen_at for rank in killed) < TOGETHER


def _placed(verdict: Verdict, team: Team, standing: Verdict | None) -> Verdict:
    """Begin the summary with the world and the driver's stage."""
    if _HEADING.match(verdict.summary):  # A verdict that stands from before.
        return verdict
    heading = f"In the {team.role}"
    if team.role not in DRIVERS:
        heading += " world" if team.number is None else f" world {team.number}"
    # The driver may move on, but the fault began in the stage that was named first.
    if standing and (earlier := _HEADING.match(standing.summary)) and earlier[1]:
        heading += earlier[1]
    elif team.stage:
        heading += f" (driver's stage: {team.stage})"
    rest = verdict.summary
    rest = rest[0].lower() + rest[1:] if rest[1:2].islower() else rest
    return msgspec.structs.replace(verdict, summary=f"{heading}, {rest}")
