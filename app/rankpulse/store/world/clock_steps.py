"""Mends a world's stored times after the server's clock has been set back.

A time in the future would stand until the clock had caught up with it. Until then a rank that falls
silent would seem to have just reported, no incident could recover, and no alert would be due. A
step forward needs no mending: it looks like an outage of the server, and is treated as one.
"""

from __future__ import annotations

from typing import Any

import msgspec
from sqlalchemy import Connection, Table, case, or_, select, update

from rankpulse.diagnosis.snapshot import History
from rankpulse.store.sql.database import document
from rankpulse.store.sql.schema import alerts, incidents, ranks, worlds
from rankpulse.store.world.worlds import WorldRow

TOLERANCE = 5.0  # Seconds by which a time may be ahead, as another replica's can be.


def step_back(latest: float, now: float) -> float:
    """Return by how many seconds the clock has gone back since it read `latest`, or 0."""
    ahead = latest - now
    return ahead if ahead > TOLERANCE else 0.0


def rewind(connection: Connection, row: WorldRow, seconds: float, now: float) -> None:
    """Move each of a world's times that is in the future back by `seconds`."""
    limit = now + TOLERANCE

    def moved(at: Any) -> Any:
        return at - seconds if at and at > limit else at

    def shift(table: Table, names: tuple[str, ...], condition: Any) -> None:
        columns = [table.c[name] for name in names]
        values = {c.name: case((c > limit, c - seconds), else_=c) for c in columns}
        ahead = or_(*(column > limit for column in columns))
        connection.execute(update(table).where(condition, ahead).values(values))

    its_incidents = incidents.c.world_id == row.id
    its_times = "heard_at", "amiss_at", "refused_at", "resumed_at", "stacks_asked_at"
    shift(worlds, its_times, worlds.c.id == row.id)
    shift(ranks, ("started_at", "seen_at", "stacks_at"), ranks.c.world_id == row.id)
    queued = alerts.c.incident_id.in_(select(incidents.c.id).where(its_incidents))
    shift(alerts, ("queued_at", "held_until", "due_at"), queued)
    shift(incidents, ("opened_at", "updated_at", "ended_at", "resolved_at"), its_incidents)
    unresolved = its_incidents & incidents.c.resolved_at.is_(None)
    for number, stored in connection.execute(
        select(*incidents.c["id", "verdict"]).where(unresolved)
    ).all():
        verdict = msgspec.json.decode(stored)
        verdict["since"] = moved(verdict.get("since"))
        changed = update(incidents).where(incidents.c.id == number)
        connection.execute(changed.values(verdict=document(verdict)))
    history = msgspec.json.decode(row.history, type=History)
    history.heard_at, history.checked_at = moved(history.heard_at), moved(history.checked_at)
    # Its ranks get time to be heard again, as after an outage, and a wait is timed anew.
    history.heard_since, history.others_heard_at, history.compared_at = now, 0, 0
    history.wait = None
    connection.execute(
        update(worlds).where(worlds.c.id == row.id).values(history=document(history))
    )
