"""The route that takes the agents' reports."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Callable

from fastapi import APIRouter, HTTPException, Request, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from rankpulse.api import batches
from rankpulse.api.bodies import read_body
from rankpulse.api.common import content, json_reply, replies
from rankpulse.ingest.rank_lookup import Arrival
from rankpulse.ingest.writer import RETRY_AFTER, RateLimited
from rankpulse.report.limits import MAX_BODY_BYTES
from rankpulse.report.schema import Batch, Receipt, Reply
from rankpulse.store.sql.database import UNAVAILABLE

router = APIRouter(tags=["reporting"])
_PATH = "/api/v1/reports"
# Finds the first report's process without decoding the body, which is enough to choose its lane.
_FIRST_SENDER = re.compile(rb'"process"\s*:\s*"([^"]{1,100})"')


class FastPath:
    """ASGI middleware that takes reports past FastAPI's routing, which costs more than storing."""

    def __init__(self, app: ASGIApp, error_reply: Callable[[Request, Exception], Response]) -> None:
        self._app, self._error_reply = app, error_reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") != _PATH or scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        try:
            response = await post_reports(request)
        except (HTTPException, *UNAVAILABLE) as error:
            response = self._error_reply(request, error)
        return await response(scope, receive, send)


@router.post(
    _PATH,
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
