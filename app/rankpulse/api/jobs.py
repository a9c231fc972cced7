"""Jobs, their incidents and their metrics."""

from __future__ import annotations

from typing import Annotated

import msgspec
from fastapi import APIRouter, Path, Query, Response

from rankpulse.api.common import MAX_ID, Db, FoundJob, FoundWorld, json_reply, replies
from rankpulse.diagnosis.readings import MAX_WORLD_SIZE
from rankpulse.protocol import Step
from rankpulse.store import incidents, jobs, metrics

router = APIRouter(prefix="/api/v1/jobs")

Cursor = Annotated[int | None, Query(ge=0, le=MAX_ID, description="`next` of the page before.")]
Limit = Annotated[int, Query(ge=1, le=1000)]


class JobPage(msgspec.Struct):
    items: list[jobs.Job]
    next: str | None


class IncidentPage(msgspec.Struct):
    items: list[incidents.Incident]
    next: str | None


class StepPage(msgspec.Struct):
    items: list[Step]
    next: str | None


class Metrics(msgspec.Struct):
    items: list[metrics.Series]


def _next(positions: list[int], limit: int) -> str | None:
    """Routes fetch one item more than a page, to learn whether another follows."""
    return str(positions[limit - 1]) if len(positions) > limit else None


@router.get("", responses=replies(JobPage))
def list_jobs(
    db: Db,
    name: Annotated[str | None, Query(pattern=r"^[^\x00]*$")] = None,
    cursor: Cursor = None,
    limit: Limit = 100,
) -> Response:
    """Jobs, newest first."""
    found = jobs.newest(db, name, cursor, limit + 1)
    return json_reply(JobPage(found[:limit], _next([job.id for job in found], limit)))


@router.get("/{job_id}", responses=replies(jobs.Job))
def get_job(job: FoundJob) -> Response:
    """One job."""
    return json_reply(job)


@router.get("/{job_id}/incidents", responses=replies(IncidentPage))
def list_incidents(db: Db, job: FoundJob, cursor: Cursor = None, limit: Limit = 100) -> Response:
    """A job's incidents, newest first."""
    found = incidents.of_job(db, job.id, cursor, limit + 1)
    return json_reply(IncidentPage(found[:limit], _next([each.id for each in found], limit)))


@router.get("/{job_id}/metrics", responses=replies(Metrics))
def get_metrics(db: Db, world: FoundWorld) -> Response:
    """Each metric's lowest, mean and highest value across ranks, in about 600 points at most."""
    return json_reply(Metrics(metrics.series(db, world.id)))


@router.get("/{job_id}/ranks/{rank}/steps", responses=replies(StepPage))
def list_steps(
    db: Db,
    world: FoundWorld,
    rank: Annotated[int, Path(ge=0, lt=MAX_WORLD_SIZE)],
    cursor: Cursor = None,
    limit: Limit = 100,
) -> Response:
    """One rank's metrics exactly as it reported them, oldest first."""
    found = metrics.of_rank(db, world.id, rank, -1 if cursor is None else cursor, limit + 1)
    return json_reply(StepPage(found[:limit], _next([step.index for step in found], limit)))
