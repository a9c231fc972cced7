"""The front page: the cluster at a glance, and its jobs."""

from __future__ import annotations

import time
from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.responses import HTMLResponse

from rankpulse.api.common import Db, site_of
from rankpulse.api.goodput import DEFAULT_DAYS
from rankpulse.api.jobs import ChosenFilter, with_verdicts
from rankpulse.store import accounts, alerts, jobs
from rankpulse.store.metrics import glance
from rankpulse.store.world import worlds
from rankpulse.web.rendering import render

router = APIRouter(include_in_schema=False)
_JOBS_PER_PAGE = 50
_Ids = Annotated[str, Query(pattern=r"^([0-9]{1,18}(-[0-9]{1,18})*)?$", max_length=4000)]


@router.get("/")
def cluster_page(
    request: Request,
    db: Db,
    chosen: ChosenFilter,
    page: Annotated[int, Query(ge=1, le=10**9)] = 1,
    seen: _Ids = "",
    before: _Ids = "",
) -> HTMLResponse:
    """Show the jobs: the most urgent on the first page, and the rest newest first.

    Urgency changes while someone turns the pages, and ids do not. So each later page has the jobs
    below an id, without those `seen` on the first. `before` has that id for each page so far.
    """
    first_page, bounds = _numbers(seen), _numbers(before)
    if bounds:
        page = len(bounds) + 1
        found = jobs.newest(db, chosen, bounds[-1], _JOBS_PER_PAGE + 1, first_page)
    else:
        found = jobs.by_urgency(db, chosen, (page - 1) * _JOBS_PER_PAGE, _JOBS_PER_PAGE + 1)
    ids = [job.id for job in found[:_JOBS_PER_PAGE]]
    previous = following = None
    if page > 1:
        previous = _place(first_page, bounds[:-1]) if bounds else {"page": str(page - 1)}
    if len(found) > _JOBS_PER_PAGE and bounds:
        following = _place(first_page, [*bounds, ids[-1]])
    elif len(found) > _JOBS_PER_PAGE:
        newest = jobs.newest(db, jobs.ALL, None, 1)[0].id
        following = _place(ids, [newest + 1]) if page == 1 else {"page": str(page + 1)}
    now, everyone = time.time(), jobs.counts(db)
    searched = chosen._replace(state="")
    destinations = list(request.app.state.dispatcher.destinations)
    return render(
        request,
        "cluster.html",
        jobs=with_verdicts(db, found[:_JOBS_PER_PAGE]),
        sparklines=glance.sparklines(db, ids),
        intervals=worlds.longest_intervals(db, ids),
        not_heard_of=alerts.jobs_not_heard_of(db, ids),
        filters={name: value for name, value in chosen._asdict().items() if value},
        everyone=everyone,
        counts=everyone if searched == jobs.ALL else jobs.counts(db, searched),
        ranks=jobs.rank_counts(db),
        hours_lost=accounts.hours_lost(db, now - DEFAULT_DAYS * 86400, now),
        troubles=[each for one in destinations if (each := alerts.trouble_of(db, one.name))],
        alerts_problem=request.app.state.dispatcher.problem,
        page=page,
        previous=previous,
        following=following,
        server=site_of(request),
        make_token=request.app.state.database.command("token create --scope report"),
    )


def _numbers(text: str) -> list[int]:
    return [int(each) for each in text.split("-") if each]


def _place(first_page: list[int], bounds: list[int]) -> dict[str, str]:
    """Return the parameters of a page, which are none for the first."""
    lists = {"seen": first_page, "before": bounds} if bounds else {}
    return {name: "-".join(map(str, numbers)) for name, numbers in lists.items()}
