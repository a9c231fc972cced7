"""Follows a world's curves and profiles, and leaves the rules what they show.

This is the housekeeper's work, so that it never delays the verdict on a hang.
"""

from __future__ import annotations

import math

import msgspec
from sqlalchemy import Connection

from rankpulse.diagnosis import profiles
from rankpulse.diagnosis.curves.findings import Findings
from rankpulse.diagnosis.curves.pace import Slowdown
from rankpulse.diagnosis.profiles import Gain
from rankpulse.report.limits import sends_profiles
from rankpulse.store import incidents
from rankpulse.store.metrics import curves
from rankpulse.store.profiles import eras, recent
from rankpulse.store.sql.database import Database
from rankpulse.store.sql.locks import Scope
from rankpulse.store.world import worlds

_ERAS_WAIT = 90.0  # Seconds. A rank's oldest profile is overwritten after twice as long.
_EXPLAINED_STRAGGLERS = 4
_STRAGGLERS_PROFILES = 3  # The time for which a straggler has been seen, at the least.


def update(database: Database, world_id: int, now: float) -> None:
    """Take in a world's new steps and profiles, and store any change in its findings."""
    with database.reading() as connection:
        if (row := worlds.get(connection, world_id)) is None:
            return
        before = msgspec.json.decode(row.findings, type=Findings)
        detectors = curves.load(connection, world_id)
        has_moved = curves.advance(connection, world_id, detectors, now)
        # Adding to the eras is costly, so it waits for a batch, a slowdown or the world's end.
        is_urgent = row.state != "running" or (detectors.pace.slowdown and not before.slower_in)
        new = recent.new_in(connection, world_id, math.inf if is_urgent else now - _ERAS_WAIT)
        changes = eras.with_added(connection, world_id, new.sample) if new.sample else None
    if has_moved or changes:
        with database.writing(Scope(worlds=[world_id])) as connection:
            if worlds.get(connection, world_id) is None:  # Its job has been deleted.
                return
            curves.save(connection, world_id, detectors)
            if changes:
                eras.save(connection, changes)
                recent.mark_added(connection, world_id, new)
    with database.reading() as connection:
        found = _of_curves(detectors, before, now)
        _explain(connection, world_id, found, before, has_moved, bool(changes))
    if found != before and not row.superseded:
        newly_slow = found.stragglers.keys() - before.stragglers.keys()
        with database.writing(Scope(worlds=[world_id])) as connection:
            curves.save_findings(connection, world_id, found)
            if unasked := sorted(n for n in newly_slow if not sends_profiles(n, row.size)):
                recent.ask(connection, world_id, unasked)


def _of_curves(detectors: curves.Detectors, before: Findings, now: float) -> Findings:
    spike = detectors.spikes.spike
    found = Findings(spike, slowdown=detectors.pace.slowdown)
    if spike and spike.recovered_step is not None:
        is_known = before.spike is not None and before.spike.step == spike.step
        found.recovered_at = (is_known and before.recovered_at) or now
    return found


def _explain(
    connection: Connection,
    world_id: int,
    found: Findings,
    before: Findings,
    has_moved: bool,
    has_new_eras: bool,
) -> None:
    """Add where a slowdown's or a straggler's time goes. An answer stands until the eras change."""
    if found.slowdown:
        is_due = has_new_eras or (has_moved and not before.slower_in)
        gains = _slower_in(connection, world_id, found.slowdown) if is_due else []
        found.slower_in = gains or before.slower_in
    straggler = incidents.open_in_world(connection, world_id).get("straggler")
    for rank in straggler.culprits[:_EXPLAINED_STRAGGLERS] if straggler else ():
        known = before.stragglers.get(rank, [])
        is_due = has_new_eras or (not known and (has_moved or rank not in before.stragglers))
        gains = _slower_than_peers(connection, world_id, rank) if is_due else []
        found.stragglers[rank] = gains or known


def _slower_in(connection: Connection, world_id: int, slowdown: Slowdown) -> list[Gain]:
    before = eras.before(connection, world_id, slowdown.since_step)
    after = recent.of_world(connection, world_id, slowdown.since_step)
    return profiles.main_gains(before, after) if before and after else []


def _slower_than_peers(connection: Connection, world_id: int, rank: int) -> list[Gain]:
    own, peers = recent.of_rank_and_peers(connection, world_id, rank, _STRAGGLERS_PROFILES)
    return profiles.main_gains(peers, own) if own and peers else []
