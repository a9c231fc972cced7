"""Reads what a world's diagnosis must know about the other worlds of the same attempt.

It reads only a few rows, however large those worlds are.
"""

from __future__ import annotations

import math
from typing import Any

import msgspec
from sqlalchemy import Connection, exists, func, select, update

from rankpulse.diagnosis.kinds import SPOILING
from rankpulse.diagnosis.multiworld.siblings import Siblings
from rankpulse.diagnosis.snapshot import History
from rankpulse.report.vocabulary import DRIVER, DRIVERS
from rankpulse.store.sql.schema import incidents, worlds
from rankpulse.store.world import rank_reader
from rankpulse.store.world.worlds import SET_ASIDE, WorldRow

# A driver that still moves this many seconds after a failed world's end has dealt with the failure.
CARRIED_ON = 60.0
_MAX_DRIVERS = 8  # The most drivers and controllers that are read.
_MAX_SAMPLED = 1024  # The most worlds whose idle time is read for a driver.
_UNRESOLVED = incidents.c.resolved_at.is_(None)


def load(connection: Connection, row: WorldRow) -> Siblings | None:
    """Return a world's siblings, or None for a world without a role, which costs no query."""
    if row.attempt == SET_ASIDE:
        return Siblings(set_aside=True)
    if not (role := row.role):
        return None
    attempt = worlds.c.job_id == row.job_id, worlds.c.attempt == row.attempt
    driving = select(worlds.c.id).where(*attempt, worlds.c.role.in_(DRIVERS)).order_by(worlds.c.id)
    drivers = [
        rank
        for world_id in connection.scalars(driving.limit(_MAX_DRIVERS)).all()
        for rank in rank_reader.read(connection, world_id, [0])
    ]
    same_role = exists().where(*attempt, worlds.c.role == role, worlds.c.id != row.id)
    number = row.id if connection.scalar(select(same_role)) else None
    failures = select(incidents.c.id).join(worlds, worlds.c.id == incidents.c.world_id)
    failures = failures.where(*attempt, incidents.c.topic == "failure")
    recent = incidents.c.ended_at.is_(None) | (incidents.c.ended_at > row.heard_at - CARRIED_ON)
    elsewhere = worlds.c.id != row.id, incidents.c.severity == "critical", _UNRESOLVED, recent
    closed = worlds.c.id == row.id, ~_UNRESOLVED, incidents.c.ended_at.is_not(None)
    asked = select(failures.where(*elsewhere).exists(), failures.where(*closed).exists())
    others_failed, outlived = connection.execute(asked).one()
    siblings = Siblings(role, number, drivers, others_failed=others_failed, outlived=outlived)
    if role in DRIVERS:
        # A driver waits for its controller, and a controller waits for the other actors.
        subordinate = worlds.c.role.not_in([DRIVER, role]), worlds.c.state == "running"
        sampled = select(worlds.c.history).where(*attempt, *subordinate).limit(_MAX_SAMPLED)
        idle = (_decode(each, History).uncalled_for for each in connection.scalars(sampled))
        siblings.others_idle_for = min(idle, default=math.inf)
        # The driver of a long call has stood still all along, but was not idle before its end.
        ended = worlds.c.role.not_in([DRIVER, role]), worlds.c.state != "running"
        if ended_at := connection.scalar(
            select(func.max(worlds.c.heard_at)).where(*attempt, *ended)
        ):
            siblings.others_idle_for = min(siblings.others_idle_for, row.heard_at - ended_at)
    return siblings


def left_behind(connection: Connection, row: WorldRow, moved_at: float) -> list[int]:
    """Return the unresolved incidents of worlds that ended well before the driver `row` moved.

    One that has spoilt a finished world's result is left out, since the driver goes on with that.
    """
    others = worlds.c.job_id == row.job_id, worlds.c.attempt == row.attempt, worlds.c.id != row.id
    found = select(incidents.c.id).join(worlds, worlds.c.id == incidents.c.world_id)
    old = incidents.c.ended_at < moved_at - CARRIED_ON
    spoilt = incidents.c.kind.in_(SPOILING) & (incidents.c.severity == "critical")
    is_over = ~spoilt | (worlds.c.state != "finished")
    return list(connection.scalars(found.where(*others, _UNRESOLVED, old, is_over)))


def wake_others(connection: Connection, row: WorldRow) -> None:
    """Have the monitor diagnose the attempt's other worlds again, even those that have ended."""
    others = worlds.c.job_id == row.job_id, worlds.c.attempt == row.attempt, worlds.c.id != row.id
    connection.execute(update(worlds).where(*others).values(watched=True))


def _decode(text: str, kind: Any) -> Any:
    return msgspec.json.decode(text, type=kind)
