"""The routes that give what a job's page shows, as JSON."""

from __future__ import annotations

import time
from typing import Annotated

import msgspec
from fastapi import APIRouter, Depends, HTTPException, Path, Request, Response

from rankpulse.api import rank_map
from rankpulse.api.common import OPERATES_JOB, Db, FoundJob, FoundWorld, errors, json_reply, replies
from rankpulse.report.limits import MAX_WORLD_SIZE
from rankpulse.store import alerts, checkpoints, incidents, jobs
from rankpulse.store.metrics import glance
from rankpulse.store.world import outcomes, views, worlds
from rankpulse.views.view import View

router = APIRouter(prefix="/api/v1/jobs/{job_id}", tags=["views"])
RankNumber = Annotated[int, Path(ge=0, lt=MAX_WORLD_SIZE)]
# How many of the latest incidents and alerts a job's page shows.
INCIDENTS_SHOWN, _ALERTS_SHOWN = 20, 8
_SAVES_SEARCHED = 8  # For one that is complete.


class WorldBrief(msgspec.Struct):
    """A world in brief. It is `superseded` when its job has a later attempt."""

    id: int
    attempt: int
    size: int
    state: str
    heard_at: float
    superseded: bool
    role: str
    report_interval: float  # Seconds between a rank's reports.


class JobView(msgspec.Struct):
    """What a job's page shows about the job and one of its worlds."""

    job: jobs.Job
    world: WorldBrief
    worlds: list[WorldBrief]
    failure: incidents.Incident | None
    advisories: list[incidents.Incident]
    earlier: list[incidents.Incident]
    view: View | None  # None until the world has been diagnosed once.
    alerts: list[alerts.Alert]
    # The failure that the world ended on, once a restart has closed it, with its kept picture.
    closed_failure: incidents.IncidentRecord | None = None
    step: int | None = None  # The world's last, in the run's numbering.
    step_time: float | None = None
    step_offset: int = 0  # Added to a step that its ranks reported, it gives the run's.
    loss: glance.Latest | None = None
    checkpoint: checkpoints.Checkpoint | None = None  # The job's last complete one.


def brief(row: worlds.WorldRow) -> WorldBrief:
    """Return the columns of a world that the API shows."""
    return WorldBrief(*(getattr(row, name) for name in WorldBrief.__struct_fields__))


def _shown_world(request: Request, db: Db, row: FoundWorld) -> worlds.WorldRow:
    """Return the world that the query asks for, or else one that failed, or the current one."""
    if "world" not in request.query_params:
        gravest = next(iter(incidents.open_in_jobs(db, [row.job_id])), None)
        if gravest and gravest.is_failure:
            return worlds.get(db, gravest.world_id) or row
    return row


ShownWorld = Annotated[worlds.WorldRow, Depends(_shown_world)]


def job_view(db: Db, job: FoundJob, row: ShownWorld) -> JobView:
    """Return a job's view of one of its worlds."""
    rows, open_incidents = worlds.of_job(db, job.id), incidents.open_in_jobs(db, [job.id])
    open_incidents = [each for each in open_incidents if each.world_id == row.id]
    shown = {each.id for each in open_incidents}
    recent = [  # Apart, so that many short waits do not push a crash off the page.
        each
        for short in (False, True)
        for each in incidents.newest(
            db, incidents.Filter(job.id, short_waits=short), None, INCIDENTS_SHOWN
        )
    ]
    recent.sort(key=lambda each: -each.id)
    failure = next((each for each in open_incidents if each.is_failure), None)
    view = views.load(db, row.id)
    if view and failure and not view.picture.chain and row.state != "running":
        # The waits ended with the ranks, but the incident has kept a picture of them.
        kept = incidents.get(db, failure.id)
        view.picture = kept.picture if kept and kept.picture.chain else view.picture
    ended_on = (
        None if failure or row.state == "running" else outcomes.failures(db, job.id).get(row.id)
    )
    step, step_time, step_offset = outcomes.progress(db, row.id)
    saves = checkpoints.newest(db, job.id, _SAVES_SEARCHED)
    return JobView(
        job=job,
        world=brief(row),
        worlds=[brief(each) for each in rows if each.attempt != worlds.SET_ASIDE],
        failure=failure,
        advisories=[each for each in open_incidents if not each.is_failure],
        earlier=[each for each in recent if each.id not in shown],
        view=view,
        alerts=alerts.newest(db, None, _ALERTS_SHOWN, job_id=job.id),
        closed_failure=incidents.get(db, ended_on.incident_id) if ended_on else None,
        step=step,
        step_time=step_time,
        step_offset=step_offset,
        loss=glance.latest(db, row.id, "loss"),
        checkpoint=next((each for each in saves if each.complete), None),
    )


FoundJobView = Annotated[JobView, Depends(job_view)]


@router.get("/view", responses=replies(JobView))
def get_view(found: FoundJobView) -> Response:
    """All that the job's page shows, apart from its charts."""
    return json_reply(found)


@router.get("/map", responses=replies(rank_map.Arrangement))
def get_map(db: Db, world: FoundWorld, by: str = "host") -> Response:
    """The ranks in blocks, by host or by one of the reply's `choices`."""
    if (found := rank_map.arrange(db, world.id, by)) is None:
        raise HTTPException(404, "`by` is not one of this world's choices")
    return json_reply(found)


@router.post("/stacks", status_code=204, responses=errors(), dependencies=[OPERATES_JOB])
def ask_for_stacks(request: Request, world: FoundWorld) -> None:
    """Ask every rank for its stacks. They arrive with its next report."""
    with request.app.state.database.writing() as connection:
        worlds.ask_for_stacks(connection, world.id, time.time())
