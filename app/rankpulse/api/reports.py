"""Takes the agents' reports."""

from __future__ import annotations

import asyncio
import time
import zlib
from typing import Annotated

import msgspec
from fastapi import APIRouter, HTTPException, Request, Response

from rankpulse.api.common import content, json_reply, replies
from rankpulse.diagnosis.readings import Key, Seconds
from rankpulse.protocol import (
    MAX_BODY_BYTES,
    MAX_REPORT_BYTES,
    MAX_REPORTS,
    Batch,
    Receipt,
    Reply,
    Report,
)
from rankpulse.store.reports import Arrival
from rankpulse.store.writer import Overloaded

router = APIRouter()
INTERVAL = 1.0


class _Envelope(msgspec.Struct):
    """A batch whose reports are still undecoded, so that a bad one costs only itself."""

    reports: Annotated[list[msgspec.Raw], msgspec.Meta(max_length=MAX_REPORTS)]
    clock: Seconds | None = None


class _Sender(msgspec.Struct):
    process: Key = ""
    clock: Seconds = 0


_envelope = msgspec.json.Decoder(_Envelope).decode
_report = msgspec.json.Decoder(Report).decode
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


@router.post(
    "/api/v1/reports",
    responses=replies(Reply),
    openapi_extra={"requestBody": {"required": True, **content(Batch)}},
)
async def post_reports(request: Request) -> Response:
    """Store a batch of reports. If some are bad the status is 422, and the others are stored."""
    body = await _read_body(request)
    now, monitor = time.time(), request.app.state.monitor
    try:
        batch = _envelope(body)
    except _UNREADABLE as error:
        raise HTTPException(422, _explain(error, "$")) from None
    arrivals, refusals = [], []
    for position, raw in enumerate(batch.reports):
        try:
            if len(raw) > MAX_REPORT_BYTES:
                raise msgspec.DecodeError(f"A report may have at most {MAX_REPORT_BYTES} bytes")
            report = _report(raw)
        except _UNREADABLE as error:
            refusals.append(_refusal(raw, _explain(error, f"$.reports[{position}]")))
        else:
            age = 0 if batch.clock is None else max(0, batch.clock - report.clock)
            arrivals.append(Arrival(report, now - age, monitor.listening_since))
    try:
        receipts = await asyncio.wrap_future(request.app.state.writer.submit(arrivals))
    except Overloaded:
        monitor.note_outage(now)
        raise HTTPException(429, "the server is overloaded", {"Retry-After": "5"}) from None
    problem = refusals[0].error if refusals else None
    return json_reply(Reply(INTERVAL, receipts + refusals, problem), 422 if refusals else 200)


async def _read_body(request: Request) -> bytes:
    too_large = HTTPException(413, f"the body may have at most {MAX_BODY_BYTES} bytes, unzipped")
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding == "identity":
        return bytes(body)
    if encoding != "gzip":
        raise HTTPException(415, "Content-Encoding must be gzip, or absent")
    try:
        unzipped = zlib.decompressobj(wbits=31).decompress(body, MAX_BODY_BYTES + 1)
    except zlib.error as error:
        raise HTTPException(400, f"the body is not valid gzip: {error}") from None
    if len(unzipped) > MAX_BODY_BYTES:
        raise too_large
    return unzipped


def _explain(error: Exception, path: str) -> str:
    message = "JSON is nested too deeply" if isinstance(error, RecursionError) else str(error)
    problem, found, place = message.rpartition(" - at `$")
    return f"{problem[:300]} - at `{path}{place}" if found else f"{message[:300]} - at `{path}`"


def _refusal(raw: msgspec.Raw, problem: str) -> Receipt:
    try:
        sender = msgspec.json.decode(raw, type=_Sender)
    except _UNREADABLE:
        sender = _Sender()
    return Receipt(sender.process, sender.clock, error=problem)
