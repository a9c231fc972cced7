"""Removes what is old, in transactions too short to hold up reports. Incidents stay."""

from __future__ import annotations

from dataclasses import dataclass

from sqlalchemy import exists, select, update

from rankpulse.store.cleanup import deletion
from rankpulse.store.sql.database import Database
from rankpulse.store.sql.locks import NO_JOB
from rankpulse.store.sql.schema import incidents, jobs, partial_metrics, profiles, step_blocks

# Step records from this many seconds before and after an incident opened stay as long as their job.
AROUND_INCIDENTS = 300.0
# How long the values for a step's median wait for the ranks that have not reported that step.
_PARTIAL_SECONDS = 900.0
_ROWS_AT_ONCE = 1000  # In one transaction.


@dataclass(frozen=True)
class Retention:
    """How many seconds to keep each rank's own step records, and ended jobs. 0 is for ever."""

    detail: float = 24 * 3600
    jobs: float = 90 * 86400


def prune(database: Database, retention: Retention, now: float) -> bool:
    """Remove a batch of what has passed its retention time, and return whether more may be due."""
    stale = partial_metrics.c.at < now - _PARTIAL_SECONDS
    more = deletion.delete_some(database, partial_metrics, stale)
    if retention.detail:
        more |= _prune_detail(database, now - retention.detail)
        added = (profiles.c.at < now - retention.detail) & ~profiles.c.is_new
        more |= deletion.delete_some(database, profiles, added)
    if retention.jobs:
        old = jobs.c.heard_at < now - retention.jobs, jobs.c.state != "running", ~jobs.c.kept
        with database.reading() as connection:
            job_id = connection.scalar(select(jobs.c.id).where(*old).limit(1))
        if job_id is not None:
            deletion.delete_part_of_job(database, job_id, now)
            more = True
    return more


def _prune_detail(database: Database, before: float) -> bool:
    """Delete a batch of old step blocks that are rolled up, and return whether more may be due.

    A block near an incident loses its time instead, so that it is never due again.
    """
    at = step_blocks.c.at
    near = exists().where(
        incidents.c.world_id == step_blocks.c.world_id,
        incidents.c.opened_at.between(at - AROUND_INCIDENTS, at + AROUND_INCIDENTS),
    )
    due = select(step_blocks.c.id, near).where(at < before, step_blocks.c.summed).order_by(at)
    with database.reading() as connection:
        rows = connection.execute(due.limit(_ROWS_AT_ONCE)).all()
    if kept := [number for number, is_near in rows if is_near]:
        with database.writing(NO_JOB) as connection:
            free = select(step_blocks.c.id).where(step_blocks.c.id.in_(kept))
            chosen = step_blocks.c.id.in_(free.with_for_update(skip_locked=True))
            connection.execute(update(step_blocks).where(chosen).values(at=None))
    if gone := [number for number, is_near in rows if not is_near]:
        deletion.delete_some(database, step_blocks, step_blocks.c.id.in_(gone))
    return len(rows) == _ROWS_AT_ONCE
