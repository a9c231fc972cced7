"""The page of all jobs' GPU-hours, and the goodput section of a job's page."""

from __future__ import annotations

import time
from functools import partial
from typing import Annotated
from urllib.parse import urlencode

from fastapi import APIRouter, HTTPException, Query, Request
from fastapi.responses import HTMLResponse

from rankpulse.api.common import Db
from rankpulse.api.goodput import DEFAULT_DAYS, FoundGoodput, last_days
from rankpulse.goodput import fleet
from rankpulse.web import periods
from rankpulse.web.rendering import render

router = APIRouter(include_in_schema=False)


@router.get("/jobs/{job_id}/goodput")
def goodput_section(request: Request, found: FoundGoodput) -> HTMLResponse:
    """Return the section that a job's page fetches, less often than its verdict."""
    return render(request, "parts/goodput.html", goodput=found)


@router.get("/goodput")
def fleet_page(
    request: Request,
    db: Db,
    days: Annotated[int, Query(ge=1, le=3650)] = DEFAULT_DAYS,
    first: periods.Day = None,
    last: periods.Day = None,
) -> HTMLResponse:
    """Show the last `days`, or the days from `first` through `last`."""
    since, until = periods.bounds(first, last)
    until = until or time.time()
    since = since or until - days * periods.DAY
    if since >= until:
        raise HTTPException(422, "the period's first day comes after its last")
    afresh = partial(fleet.between, db, since, until)
    hours = afresh if first or last else partial(last_days, request, db, days)
    found = hours(simulated=False)
    if not found.used and (demo := hours(simulated=True)).used:
        found = demo
    query = {"since": int(since), "until": int(until) + (not last), "simulated": found.simulated}
    return render(
        request,
        "goodput.html",
        fleet=found,
        days=None if first or last else days,
        first=periods.day_of(since),
        last=periods.day_of(until - 1),
        query=urlencode(query).lower(),
    )
