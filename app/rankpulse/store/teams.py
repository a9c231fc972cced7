"""Reads what a world must know of its job's other worlds: a few rows, whatever their size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec
from sqlalchemy import Connection, exists, select

from rankpulse.diagnosis.readings import Identity, State
from rankpulse.diagnosis.snapshot import Rank
from rankpulse.diagnosis.team import DRIVER, DRIVERS, IDLE, Team
from rankpulse.store.attempts import SET_ASIDE
from rankpulse.store.schema import incidents, ranks, worlds

_MAX_DRIVERS, _MAX_SAMPLED = 8, 64


def load(connection: Connection, row: Any) -> Team | None:
    """None for a world that stands alone, which costs no query."""
    if row.attempt == SET_ASIDE:
        return Team(set_aside=True)
    if not (role := row.role):
        return None
    attempt = worlds.c.job_id == row.job_id, worlds.c.attempt == row.attempt
    firsts = select(ranks.c.identity, ranks.c.state, ranks.c.seen_at).join(worlds)
    firsts = firsts.where(*attempt, ranks.c.rank == 0).order_by(worlds.c.id)
    found = connection.execute(firsts.where(worlds.c.role.in_(DRIVERS)).limit(_MAX_DRIVERS))
    drivers = [
        Rank(_decode(identity, Identity), _decode(state, State), seen_at)
        for identity, state, seen_at in found
    ]
    namesake = exists().where(*attempt, worlds.c.role == role, worlds.c.id != row.id)
    number = row.id if connection.scalar(select(namesake)) else None
    team = Team(role, number, drivers)
    if role in DRIVERS:
        # The driver waits for its controller as a controller waits for the rest.
        led = worlds.c.role.not_in([DRIVER, role]), worlds.c.state == "running"
        sampled = connection.execute(firsts.where(*led).limit(_MAX_SAMPLED))
        for state in (_decode(each.state, State) for each in sampled):
            idle_for = state.still if state.phase == IDLE else 0
            team.others_idle_for = min(team.others_idle_for, idle_for)
        failure = incidents.c.topic == "failure", incidents.c.severity == "critical"
        elsewhere = incidents.c.job_id == row.job_id, incidents.c.world_id != row.id
        standing = exists().where(*failure, *elsewhere, incidents.c.resolved_at.is_(None))
        team.others_failed = bool(connection.scalar(select(standing)))
    return team


def deciding(attempt: Sequence[Any]) -> Sequence[Any]:
    """The worlds whose states make the job's. A driver that ends well has dealt with the rest."""
    if any(world.role == DRIVER and world.state == "finished" for world in attempt):
        return [world for world in attempt if world.state in ("running", "finished")]
    return attempt


def rank_count(attempt: Sequence[Any]) -> int:
    """Worlds with a role run side by side. Others follow each other in the same processes."""
    parts = [world for world in attempt if world.role and world.role not in DRIVERS]
    running = [world for world in parts if world.state == "running"]
    return int(max(sum(world.size for world in running or parts), *(w.size for w in attempt)))


def pacemaker(attempt: Sequence[Any]) -> Any:
    """The world whose step is the job's: a driver's, or always the same one of its worlds'."""
    return max(
        attempt,
        key=lambda world: (
            world.step is not None,
            world.role in DRIVERS,
            (world.state == "running", -world.id) if world.role else (False, world.heard_at),
        ),
    )


def _decode(text: str, kind: Any) -> Any:
    return msgspec.json.decode(text, type=kind)
