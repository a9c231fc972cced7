"""Deletes a job in many short transactions, so that reports are never kept waiting."""

from __future__ import annotations

from sqlalchemy import ColumnElement, Table, delete, select, tuple_

from rankpulse.store import incidents
from rankpulse.store.database import Database
from rankpulse.store.schema import groups, jobs, metrics, ranks, steps, worlds

_ROWS_AT_ONCE = 2000


def delete_job(database: Database, job_id: int, now: float) -> None:
    its_worlds = select(worlds.c.id).where(worlds.c.job_id == job_id)
    its_ranks = select(ranks.c.id).where(ranks.c.world_id.in_(its_worlds))
    delete_gently(database, steps, steps.c.rank_id.in_(its_ranks))
    for table in (metrics, groups, ranks):
        delete_gently(database, table, table.c.world_id.in_(its_worlds))
    with database.writing() as connection:
        for incident in incidents.open_in_jobs(connection, [job_id]):
            if incident.ended_at is None:
                incidents.note_end(connection, incident.id, now)
        connection.execute(delete(jobs).where(jobs.c.id == job_id))


def delete_gently(database: Database, table: Table, condition: ColumnElement[bool]) -> None:
    key = list(table.primary_key)
    some = delete(table).where(tuple_(*key).in_(select(*key).where(condition).limit(_ROWS_AT_ONCE)))
    while True:
        with database.writing() as connection:
            if connection.execute(some).rowcount < _ROWS_AT_ONCE:
                return
