"""Jobs, their incidents and their metrics."""

from __future__ import annotations

from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Depends, Query, Response

from rankpulse.api.common import MAX_ID, Db, FoundJob, FoundWorld, json_reply, replies
from rankpulse.api.views import RankNumber
from rankpulse.protocol import Step
from rankpulse.store import incidents, jobs, metrics

router = APIRouter(prefix="/api/v1/jobs")

_NO_NUL = r"^[^\x00]*$"
Cursor = Annotated[int | None, Query(ge=0, le=MAX_ID, description="`next` of the page before.")]
Limit = Annotated[int, Query(ge=1, le=1000)]


class ListedJob(jobs.Job, kw_only=True):
    incident: incidents.Incident | None  # The gravest that is open.


class JobPage(msgspec.Struct):
    items: list[ListedJob]
    next: str | None


class IncidentPage(msgspec.Struct):
    items: list[incidents.Incident]
    next: str | None


class StepPage(msgspec.Struct):
    items: list[Step]
    next: str | None


def _next(positions: list[int], limit: int) -> str | None:
    """Routes fetch one item more than a page, to learn whether another follows."""
    return str(positions[limit - 1]) if len(positions) > limit else None


def _filter(
    name: Annotated[str | None, Query(pattern=_NO_NUL, description="The exact name.")] = None,
    q: Annotated[
        str, Query(pattern=_NO_NUL, max_length=200, description="Words to look for.")
    ] = "",
    state: Literal["", "trouble", "running", "finished", "failed", "cancelled", "lost"] = "",
    owner: Annotated[str, Query(pattern=_NO_NUL)] = "",
    label: Annotated[str, Query(pattern=_NO_NUL, description="KEY=VALUE.")] = "",
) -> jobs.Filter:
    return jobs.Filter(name, q, state, owner, label)


ChosenFilter = Annotated[jobs.Filter, Depends(_filter)]


def with_verdicts(db: Db, found: list[jobs.Job]) -> list[ListedJob]:
    standing = incidents.open_in_jobs(db, [job.id for job in found])
    gravest = {incident.job_id: incident for incident in reversed(standing)}
    return [ListedJob(**msgspec.structs.asdict(job), incident=gravest.get(job.id)) for job in found]


@router.get("", responses=replies(JobPage))
def list_jobs(
    db: Db,
    chosen: ChosenFilter,
    cursor: Cursor = None,
    limit: Limit = 100,
) -> Response:
    """Jobs, newest first."""
    found = jobs.newest(db, chosen, cursor, limit + 1)
    return json_reply(
        JobPage(with_verdicts(db, found[:limit]), _next([job.id for job in found], limit))
    )


@router.get("/{job_id}", responses=replies(jobs.Job))
def get_job(job: FoundJob) -> Response:
    """One job."""
    return json_reply(job)


@router.get("/{job_id}/incidents", responses=replies(IncidentPage))
def list_incidents(db: Db, job: FoundJob, cursor: Cursor = None, limit: Limit = 100) -> Response:
    """A job's incidents, newest first."""
    found = incidents.of_job(db, job.id, cursor, limit + 1)
    return json_reply(IncidentPage(found[:limit], _next([each.id for each in found], limit)))


@router.get("/{job_id}/ranks/{rank}/steps", responses=replies(StepPage))
def list_steps(
    db: Db,
    world: FoundWorld,
    rank: RankNumber,
    cursor: Cursor = None,
    limit: Limit = 100,
) -> Response:
    """One rank's metrics exactly as it reported them, oldest first."""
    found = metrics.of_rank(db, world.id, rank, -1 if cursor is None else cursor, limit + 1)
    return json_reply(StepPage(found[:limit], _next([step.index for step in found], limit)))
