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
from rankpulse.ingest import arrivals
from rankpulse.ingest.writer import RateLimited, Writer
from rankpulse.report.limits import MAX_BODY_BYTES
from rankpulse.report.schema import Batch, Receipt, Reply, Stop, StopReply
from rankpulse.store.sql.database import UNAVAILABLE

router = APIRouter(tags=["reporting"])
_REPORTS, _STOPS = "/api/v1/reports", "/api/v1/stops"
_MAX_STOP_BYTES = 1024
# These find the first report's process and any death without decoding a body, to choose its lane.
_FIRST_PROCESS = re.compile(rb'"process"\s*:\s*"([^"]{1,100})"')
_EXIT, _CLEAN_EXIT = b'"exit":{', b'"exit":{"code":0'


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
    rejected: list[Receipt] = []
    try:
        reply = await _submit(request, await read_body(request, MAX_BODY_BYTES), rejected)
    except RateLimited as limited:
        limited.with_traceback(None)  # Free the body before the pause.
        # Hold back a sender that ignores Retry-After. Even reading its requests slows other jobs.
        await asyncio.sleep(limited.early_by)
        headers = {"Retry-After": str(limited.retry_after)}
        raise HTTPException(429, "the server is overloaded", headers) from None
    if rejected:
        reply.receipts, reply.error = reply.receipts + rejected, rejected[0].error
    return json_reply(reply, 422 if rejected else 200)


def _submit(request: Request, body: bytes, rejected: list[Receipt]) -> asyncio.Future[Reply]:
    """Queue a body for the writer. Once it is decoded, `rejected` has its bad reports' receipts."""
    state, found = request.app.state, _FIRST_PROCESS.search(body, 0, 4096)
    now, since = time.time(), state.listening.since

    def decode() -> list[arrivals.Arrival]:
        batch, rejected[:] = batches.decode(body)
        return arrivals.of(batch, now, since)

    process = found[1].decode(errors="replace") if found else ""
    writer: Writer = state.writer
    has_a_death = _EXIT in body and body.count(_EXIT) > body.count(_CLEAN_EXIT)
    return writer.submit(process, decode, len(body), has_a_death)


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
