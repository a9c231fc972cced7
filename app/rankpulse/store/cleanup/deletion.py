"""Deletes a job in many short transactions, so that reports are never kept waiting."""

from __future__ import annotations

from sqlalchemy import ColumnElement, Table, delete, select, tuple_

from rankpulse.store import alerts, incidents
from rankpulse.store.sql.database import Database
from rankpulse.store.sql.locks import Scope
from rankpulse.store.sql.schema import (
    groups,
    jobs,
    metric_tiers,
    metrics,
    operations,
    profiles,
    ranks,
    spans,
    stacks,
    step_blocks,
    worlds,
)

_ROWS_AT_ONCE = 1000  # In one transaction.
_LARGE_TABLES = (
    step_blocks,
    metric_tiers,
    metrics,
    profiles,
    spans,
    stacks,
    operations,
    groups,
    ranks,
)


def delete_job(database: Database, job_id: int, now: float) -> None:
    """Delete a job with all its rows. Its account stays, and so do its incidents, as ended."""
    while delete_part_of_job(database, job_id, now):
        pass


def delete_part_of_job(database: Database, job_id: int, now: float) -> bool:
    """Delete a batch of a job's rows, or at last the job, and return whether any of it is left."""
    its_worlds = select(worlds.c.id).where(worlds.c.job_id == job_id)
    for table in _LARGE_TABLES:
        if delete_some(database, table, table.c.world_id.in_(its_worlds), job_id):
            return True
    with database.writing() as connection:
        incidents.note_deletion(connection, job_id, now)
        alerts.drop_muted(connection, job_id, now)
        connection.execute(delete(jobs).where(jobs.c.id == job_id))
    return False


def delete_some(
    database: Database, table: Table, condition: ColumnElement[bool], *job_ids: int
) -> bool:
    """Delete a batch of the rows that meet a condition, and return whether more may be left.

    `job_ids` are the jobs to lock. A row that another writer holds is left for the next time.
    """
    key = list(table.primary_key)
    chosen = select(*key).where(condition).limit(_ROWS_AT_ONCE).with_for_update(skip_locked=True)
    some = delete(table).where(tuple_(*key).in_(chosen))
    with database.writing(Scope(jobs=job_ids)) as connection:
        return connection.execute(some).rowcount == _ROWS_AT_ONCE
