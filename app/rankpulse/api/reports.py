"""Takes the agents' reports."""

from __future__ import annotations

import asyncio
import time
from typing import Annotated

import msgspec
from fastapi import APIRouter, HTTPException, Request, Response

from rankpulse.api.bodies import UNREADABLE, explain, read_body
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

router = APIRouter(tags=["reporting"])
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


@router.post(
    "/api/v1/reports",
    responses=replies(Reply),
    openapi_extra={"requestBody": {"required": True, **content(Batch)}},
)
async def post_reports(request: Request) -> Response:
    """Store a batch of reports. If some are bad the status is 422, and the others are stored."""
    body = await read_body(request, MAX_BODY_BYTES)
    now, monitor = time.time(), request.app.state.monitor
    try:
        batch = _envelope(body)
    except UNREADABLE as error:
        raise HTTPException(422, explain(error, "$")) from None
    arrivals, refusals = [], []
    for position, raw in enumerate(batch.reports):
        try:
            if len(raw) > MAX_REPORT_BYTES:
                raise msgspec.DecodeError(f"A report may have at most {MAX_REPORT_BYTES} bytes")
            report = _report(raw)
        except UNREADABLE as error:
            refusals.append(_refusal(raw, explain(error, f"$.reports[{position}]")))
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


def _refusal(raw: msgspec.Raw, problem: str) -> Receipt:
    try:
        sender = msgspec.json.decode(raw, type=_Sender)
    except UNREADABLE:
        sender = _Sender()
    return Receipt(sender.process, sender.clock, error=problem)
