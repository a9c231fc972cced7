"""The job list and a job's page. Each polls its own address, and htmx swaps in what changed."""

from __future__ import annotations

from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.responses import HTMLResponse

from rankpulse.api.common import Db, FoundJob, FoundWorld
from rankpulse.store import incidents, jobs, worlds
from rankpulse.web import rank_table
from rankpulse.web.rendering import render

router = APIRouter(include_in_schema=False)
_JOBS_PER_PAGE = 50
_INCIDENTS_SHOWN = 20


@router.get("/")
def job_list(
    request: Request, db: Db, page: Annotated[int, Query(ge=1, le=10**9)] = 1
) -> HTMLResponse:
    found = jobs.by_urgency(db, (page - 1) * _JOBS_PER_PAGE, _JOBS_PER_PAGE + 1)
    gravest: dict[int, incidents.Incident] = {}
    for incident in incidents.open_in_jobs(db, [job.id for job in found]):
        gravest.setdefault(incident.job_id, incident)
    return render(
        request,
        "jobs.html",
        jobs=found[:_JOBS_PER_PAGE],
        incidents=gravest,
        page=page,
        more=len(found) > _JOBS_PER_PAGE,
        server=str(request.base_url).rstrip("/"),
    )


@router.get("/jobs/{job_id}")
def job_page(request: Request, db: Db, job: FoundJob, row: FoundWorld) -> HTMLResponse:
    standing = incidents.open_in_jobs(db, [job.id])
    failure = next((each for each in standing if each.is_failure), None)
    all_worlds = worlds.of_job(db, job.id)
    if failure and "world" not in request.query_params:
        row = next(each for each in all_worlds if each.id == failure.world_id)
    elif failure and failure.world_id != row.id:
        failure = incidents.open_in_world(db, row.id).get("failure")
    world = worlds.snapshot(db, row)
    world.settings = request.app.state.settings
    ranks = world.ranks.values()
    gaps = list(dict.fromkeys(gap for rank in ranks for gap in rank.identity.gaps))[:8]
    if dropped := sum(rank.state.dropped_steps for rank in ranks):
        gaps.append(f"Agents dropped {dropped:,} step records that they could not deliver.")
    recent = incidents.of_job(db, job.id, None, _INCIDENTS_SHOWN)
    return render(
        request,
        "job.html",
        job=job,
        world=row,
        worlds=all_worlds,
        reporting=len(ranks),
        failure=failure,
        advisories=[each for each in standing if not each.is_failure and each.world_id == row.id],
        past=[each for each in recent if each.resolved_at is not None],
        table=rank_table.build(world, failure, running=row.state == "running"),
        gaps=gaps,
    )


def error_page(request: Request, status: int, message: str) -> HTMLResponse:
    return render(request, "error.html", status, code=status, message=message)
