"""Finds jobs."""

from __future__ import annotations

from typing import Any

import msgspec
from sqlalchemy import Connection, exists, select

from rankpulse.diagnosis.engine import JobState
from rankpulse.store.schema import incidents, jobs


class Job(msgspec.Struct):
    id: int
    name: str
    state: JobState
    world_size: int
    owner: str
    simulated: bool
    attempt: int
    step: int | None
    step_time: float | None
    started_at: float
    heard_at: float


def _load(connection: Connection, query: Any) -> list[Job]:
    return [Job(**row) for row in connection.execute(query).mappings()]


def get(connection: Connection, job_id: int) -> Job | None:
    return next(iter(_load(connection, select(jobs).where(jobs.c.id == job_id))), None)


def newest(connection: Connection, name: str | None, before: int | None, limit: int) -> list[Job]:
    query = select(jobs).order_by(jobs.c.id.desc()).limit(limit)
    if name is not None:
        query = query.where(jobs.c.name == name)
    if before is not None:
        query = query.where(jobs.c.id < before)
    return _load(connection, query)


def by_urgency(connection: Connection, offset: int, limit: int) -> list[Job]:
    """Running jobs in trouble, then other running jobs, then the rest, each newest first."""
    running = jobs.c.state == "running"
    failing = exists().where(
        incidents.c.job_id == jobs.c.id,
        incidents.c.topic == "failure",
        incidents.c.resolved_at.is_(None),
    )
    order = (running & failing).desc(), running.desc(), jobs.c.id.desc()
    return _load(connection, select(jobs).order_by(*order).offset(offset).limit(limit))
