"""The routes that take the agents' reports, and their announcements of a stop."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Callable

import msgspec
from fastapi import APIRouter, HTTPException, Request, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from rankpulse.api import batches
from rankpulse.api.bodies import UNREADABLE, explain, read_body
from rankpulse.api.common import content, json_reply, replies
from rankpulse.ingest.rank_lookup import Arrival
from rankpulse.ingest.writer import RETRY_AFTER, RateLimited
from rankpulse.report.limits import MAX_BODY_BYTES
from rankpulse.report.schema import Batch, Receipt, Reply, Stop, StopReply
from rankpulse.store.sql.database import UNAVAILABLE

router = APIRouter(tags=["reporting"])
_REPORTS, _STOPS = "/api/v1/reports", "/api/v1/stops"
_MAX_STOP_BYTES = 1024
# Finds the first report's process without decoding the body, which is enough to choose its lane.
_FIRST_SENDER = re.compile(rb'"process"\s*:\s*"([^"]{1,100})"')


class FastPath:
    """ASGI middleware that takes reports past FastAPI's routing, which costs more than storing."""

    def __init__(self, app: ASGIApp, error_reply: Callable[[Request, Exception], Response]) -> None:
        self._app, self._error_reply = app, error_reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (path := scope.get("path")) not in (_REPORTS, _STOPS) or scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        try:
            response = await (post_reports if path == _REPORTS else post_stop)(request)
        except (HTTPException, *UNAVAILABLE) as error:
            response = self._error_reply(request, error)
        return await response(scope, receive, send)


@router.post(
    _REPORTS,
    responses=replies(Reply),
    openapi_extra={"requestBody": {"required": True, **content(Batch)}},
)
async def post_reports(request: Request) -> Response:
    """Store a batch of reports. If some are bad the status is 422, and the others are stored."""
    body, state, now = await read_body(request, MAX_BODY_BYTES), request.app.state, time.time()
    sender, size = _FIRST_SENDER.search(body, 0, 4096), len(body)
    try:
        lane = state.writer.admit(sender[1].decode(errors="replace") if sender else "", size)
    except RateLimited as limited:
        body, sender = b"", None  # Free the body before the pause.
        # Hold back a sender that ignores Retry-After. Even reading its requests slows other jobs.
        await asyncio.sleep(limited.early_by)
        headers = {"Retry-After": str(RETRY_AFTER)}
        raise HTTPException(429, "the server is overloaded", headers) from None
    since = state.listening.since
    rejected: list[Receipt] = []

    def decode() -> list[Arrival]:
        batch, rejected[:] = batches.decode(body)
        sent = batch.clock or 0
        reports = batch.reports + batch.briefs
        return [Arrival(each, now - max(0, sent - each.clock), since, batch) for each in reports]

    reply = await state.writer.submit(lane, decode, size)
    if rejected:
        reply.receipts, reply.error = reply.receipts + rejected, rejected[0].error
    return json_reply(reply, 422 if rejected else 200)


@router.post(
    _STOPS,
    responses=replies(StopReply),
    openapi_extra={"requestBody": {"required": True, **content(Stop)}},
)
async def post_stop(request: Request) -> Response:
    """Ask whether a host with a rank that has stopped may report sooner. Nothing is stored."""
    try:
        stop = msgspec.json.decode(await read_body(request, _MAX_STOP_BYTES), type=Stop)
    except UNREADABLE as error:
        raise HTTPException(422, explain(error, "$")) from None
    return json_reply(StopReply(1.0 if request.app.state.writer.may_hurry(stop.process) else None))
