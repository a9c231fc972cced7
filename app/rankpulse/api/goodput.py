"""The routes that say where one job's time went, and all jobs' GPU-hours."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.responses import StreamingResponse
from msgspec.structs import replace
from sqlalchemy import Connection

from rankpulse.api import csv_files
from rankpulse.api.common import Db, FoundJob, Limit, Moment, json_reply, replies
from rankpulse.goodput import bookkeeper, fleet, summary
from rankpulse.store.kept import Kept
from rankpulse.store.sql.database import UNAVAILABLE

router = APIRouter(prefix="/api/v1", tags=["goodput"])
DEFAULT_DAYS = 7


def _find_goodput(request: Request, db: Db, job: FoundJob) -> summary.Goodput:
    """Return the goodput of the job in the path."""
    with suppress(*UNAVAILABLE):  # A full disk must not keep it from being read.
        bookkeeper.roll_up_step_times(request.app.state.database, job.id)
    return summary.of_job(db, job)


FoundGoodput = Annotated[summary.Goodput, Depends(_find_goodput)]


def last_days(request: Request, db: Connection, days: int, simulated: bool) -> fleet.Fleet:
    """Return the hours of the last `days`, from the ledger that the server keeps."""
    kept: Kept[fleet.Ledger] = request.app.state.ledgers[simulated](days)
    with kept.borrow() as (ledger, changed_since):
        now = time.time()
        return ledger.between(db, now - days * 86400, now, changed_since)


def _find_fleet(
    request: Request,
    db: Db,
    since: Moment = None,
    until: Moment = None,
    simulated: Annotated[bool, Query(description="Simulated jobs, in place of real ones.")] = False,
) -> fleet.Fleet:
    """Return the hours of the period in the query, or raise 422."""
    if since is None and until is None:
        return last_days(request, db, DEFAULT_DAYS, simulated)
    end = time.time() if until is None else until
    start = end - DEFAULT_DAYS * 86400 if since is None else since
    if start >= end:
        raise HTTPException(422, "`since` must be before `until`")
    return fleet.between(db, start, end, simulated)


FoundFleet = Annotated[fleet.Fleet, Depends(_find_fleet)]


@router.get("/jobs/{job_id}/goodput", responses=replies(summary.Goodput))
def get_goodput(found: FoundGoodput) -> Response:
    """Where a job's time went, across all its attempts, and its latest checkpoints."""
    return json_reply(found)


@router.get("/goodput", responses=replies(fleet.Fleet))
def get_fleet(found: FoundFleet, limit: Limit = 100) -> Response:
    """The GPU-hours used and lost, by default in a week. `limit` bounds each list in `by`."""
    return json_reply(replace(found, by={by: rows[:limit] for by, rows in found.by.items()}))


@router.get("/goodput.csv", response_class=StreamingResponse, responses=csv_files.REPLIES)
def export_fleet(found: FoundFleet) -> StreamingResponse:
    """The same hours for every cause, owner, label, host and job."""
    header = "name", "by", "job_id", "gpu_hours_used", "gpu_hours_lost"
    rows = [
        (each.name, by, each.job_id, round(each.used, 6), round(each.lost, 6))
        for by, group in found.by.items()
        for each in group
    ]
    return csv_files.download(iter([csv_files.lines([header, *rows])]), "gpu-hours")
