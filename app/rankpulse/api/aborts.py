"""Decides whether an incident is a reason for `rankpulse run --abort-on` to end a job."""

from __future__ import annotations

import functools

import msgspec
from sqlalchemy import Connection

from rankpulse.diagnosis.snapshot import RETURN_SECONDS, History
from rankpulse.diagnosis.verdict import GATHERING_SECONDS
from rankpulse.store import incidents, recovery
from rankpulse.store.incidents import Incident
from rankpulse.store.metrics import steps
from rankpulse.store.sql.database import Database
from rankpulse.store.world import ranks, worlds

# More than the 25 steps that a loss scaler is allowed for finding its scale.
BAD_LOSSES = 30
_OLDEST_CHECK = 30.0  # Seconds. An older check confirms no failure.
_RANKS_READ, _RECORDS_READ = 8, 2000


def is_due(database: Database, incident: Incident, now: float) -> bool:
    """Whether an open incident, for which nothing has been ended yet, calls for that now."""
    if not _is_grave(incident) or now < incident.opened_at + GATHERING_SECONDS:
        return False
    with database.reading() as connection:
        world = worlds.get(connection, incident.world_id)
        if world is None or is_replaced(connection, world, now):
            return False
        # This is read after the world, so it is at least as new as its last check.
        failure = incidents.open_in_world(connection, world.id).get("failure")
    if incident.kind == "nonfinite":
        # With a failure open, the incident would become a second one.
        return not failure and _loss_stays_bad(database, incident.world_id, int(now / 2))
    if failure is None or (failure.id, failure.kind) != (incident.id, incident.kind):
        return False
    return _is_grave(failure) and _is_confirmed(failure, world, now)


def _is_confirmed(failure: Incident, world: worlds.WorldRow, now: float) -> bool:
    """Whether a recent check has seen recent reports. If not, the job may have recovered unseen."""
    history = msgspec.json.decode(world.history, type=History)
    if history.checked_at < max(failure.opened_at + GATHERING_SECONDS, now - _OLDEST_CHECK):
        return False
    had_a_break = history.heard_since > (failure.since or failure.opened_at)
    all_are_back_at = history.heard_since + RETURN_SECONDS + world.report_interval
    return not had_a_break or history.heard_at >= all_are_back_at


def _is_grave(incident: Incident) -> bool:
    # An incident whose world has ended is left to the launcher, which may restart the job.
    if incident.ended_at or incident.working:
        return False
    return incident.kind == "nonfinite" or incident.severity == "critical"


def is_replaced(connection: Connection, world: worlds.WorldRow, now: float) -> bool:
    """Whether a launcher has restarted a world's ranks.

    After a restart, the old world counts as running until its silence has lasted. A script with
    two launchers side by side looks like a restart too, but both worlds go on reporting.
    """
    is_silent = now - world.heard_at > GATHERING_SECONDS
    return world.superseded and (is_silent or recovery.has_deaths(connection, world.id))


@functools.lru_cache(maxsize=64)
def _loss_stays_bad(database: Database, world_id: int, tick: int) -> bool:
    """Whether the world has stopped learning. Its hosts share one answer during each `tick`."""
    with database.reading() as connection:
        sample = recovery.ranks_with_a_loss(connection, world_id, _RANKS_READ)
        return bool(sample) and all(_is_beyond_hope(connection, world_id, n) for n in sample)


def _is_beyond_hope(connection: Connection, world_id: int, rank: int) -> bool:
    """Whether a rank's loss was not finite at its last `BAD_LOSSES` steps that had one.

    A finite gradient norm among them shows that the model still learns, as when the loss that is
    reported is a running mean which one bad batch has spoilt.
    """
    stored = ranks.get(connection, world_id, rank)
    reading = stored.state.finite.get("loss") if stored else None
    if reading and reading.in_a_row is not None:  # Older agents do not count them.
        return reading.in_a_row >= BAD_LOSSES
    bad_steps = set()
    for record in reversed(steps.latest(connection, world_id, rank, _RECORDS_READ)):
        loss, norm = (record.metrics.get(name) for name in ("loss", "grad_norm"))
        if isinstance(loss, int | float) or isinstance(norm, int | float):  # NaN is text.
            return False
        if loss is not None:
            bad_steps.add(record.step)
        if len(bad_steps) == BAD_LOSSES:
            return True
    return False
