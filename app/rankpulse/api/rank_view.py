"""The route that gives what a rank's page shows, as JSON."""

from __future__ import annotations

import time
from typing import Annotated, NamedTuple

import msgspec
from fastapi import APIRouter, Depends, HTTPException, Request, Response

from rankpulse.api.common import Db, FoundWorld, json_reply, replies
from rankpulse.api.job_view import RankNumber
from rankpulse.report.limits import stale_after
from rankpulse.store import incidents
from rankpulse.store.world import outcomes, ranks, views, worlds
from rankpulse.views import rank_story
from rankpulse.views.rank_waits import RankWait

router = APIRouter(prefix="/api/v1/jobs/{job_id}", tags=["views"])


class RankView(msgspec.Struct):
    """What a rank's page shows."""

    rank: ranks.RankRecord
    condition: str  # A letter of `views.conditions.CONDITIONS`.
    judged_at: float | None
    usual: dict[str, str]  # Versions and settings that differ among ranks, as most have them.
    # The nearest ranks below and above it that have reported.
    previous: int | None = None
    next: int | None = None
    summary: str = ""  # One sentence on how it is doing.
    wait: RankWait | None = None
    incident: int | None = None  # The failure that its world is in, or ended on.


class RankFindings(NamedTuple):
    """A rank's view, and what its page needs besides."""

    view: RankView
    condition: str  # The view's, or "u" if that is too old to trust.
    sentence: rank_story.Sentence
    culprit: int | None
    linked: set[int]  # The ranks in the sentence that have a page.


def _find_rank(request: Request, db: Db, world: FoundWorld, rank: RankNumber) -> RankFindings:
    """Return what is known of a rank, or raise 404 if it has not reported."""
    if (record := ranks.get(db, world.id, rank)) is None:
        raise HTTPException(404, f"rank {rank} of job {world.job_id} has not reported")
    found, view = RankView(record, "j", None, {}), views.load(db, world.id)
    if view:
        found.condition, found.judged_at = view.picture.rank_map[rank], view.built_at
        found.usual = {difference.name: difference.usual for difference in view.differences}
        found.previous, found.next = view.picture.neighbours(rank)
    failure = None
    if ended_on := outcomes.failures(db, world.job_id).get(world.id):
        (failure,) = incidents.with_ids(db, [ended_on.incident_id])
        found.incident = failure.id
    shown = "u" if found.condition in "rwsj" and _is_stale(world, found) else found.condition
    found.wait = views.wait_of(db, world.id, rank) if found.condition in "cw" else None
    groups, is_over = record.identity.groups, world.state != "running"
    sentence = rank_story.tell(
        rank, shown, record.state, groups, record.stack, found.wait, failure, is_over
    )
    is_new = request.app.state.listening.has_just_begun(record.seen_at, world.report_interval)
    if shown == "u" and world.state == "running" and is_new:
        sentence = [f"The server has just started, and rank {rank} has yet to report to it."]
    found.summary = rank_story.as_text(sentence)
    linked = {n for n in sentence if isinstance(n, int) and view and view.picture.has_page(n)}
    culprit = failure.culprits[0] if failure and failure.culprits else None
    return RankFindings(found, shown, sentence, culprit, linked)


def _is_stale(world: worlds.WorldRow, found: RankView) -> bool:
    """Whether a running world's last news of a rank is too old to tell how it is doing."""
    news_at = min(found.rank.seen_at, found.judged_at or time.time())
    allowed = stale_after(world.report_interval)
    return world.state == "running" and time.time() - news_at > allowed


FoundRank = Annotated[RankFindings, Depends(_find_rank)]


@router.get("/ranks/{rank}", responses=replies(RankView))
def get_rank(found: FoundRank) -> Response:
    """One rank's identity, groups, state and stacks, and what it waits for."""
    return json_reply(found.view)
