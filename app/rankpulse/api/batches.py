"""Decodes the body of a request of reports, so that a bad report costs only itself."""

from __future__ import annotations

from typing import Annotated, Any

import msgspec
from fastapi import HTTPException

from rankpulse.api.bodies import UNREADABLE, explain
from rankpulse.report.limits import MAX_BODY_BYTES, MAX_REPORT_BYTES, MAX_REPORTS
from rankpulse.report.schema import (
    Batch,
    Brief,
    Entries,
    Hash,
    Key,
    Receipt,
    Report,
    Seconds,
    Threads,
)

_Listed = Annotated[list[msgspec.Raw], msgspec.Meta(max_length=MAX_REPORTS)]
_Named = Annotated[dict[Hash, msgspec.Raw], msgspec.Meta(max_length=MAX_REPORTS)]


class _Envelope(msgspec.Struct):
    """A batch whose contents are still undecoded."""

    reports: _Listed
    clock: Seconds | None = None
    briefs: _Listed = []
    stacks: _Named = {}
    operations: _Named = {}


class _Sender(msgspec.Struct):
    """As much of a bad report as its receipt needs."""

    process: Key = ""
    clock: Seconds = 0


class _Bad(Exception):
    """A piece of a batch is not valid. The message says why and where."""


_batch = msgspec.json.Decoder(Batch).decode
_envelope = msgspec.json.Decoder(_Envelope).decode
_DECODERS: dict[str, msgspec.json.Decoder[Any]] = {
    "reports": msgspec.json.Decoder(Report),
    "briefs": msgspec.json.Decoder(Brief),
    "stacks": msgspec.json.Decoder(Threads),
    "operations": msgspec.json.Decoder(Entries),
}


def decode(body: bytes) -> tuple[Batch, list[Receipt]]:
    """Return a body's valid reports, and a receipt with the error for each that is not valid."""
    try:
        if len(body) <= MAX_REPORT_BYTES:
            return _batch(body), []
    except UNREADABLE:
        pass
    # A list's items take up to 20 times their bytes in memory before its length is checked.
    if body.count(b",") > MAX_BODY_BYTES // 8:
        raise HTTPException(422, f"the body may have at most {MAX_BODY_BYTES // 8} values")
    try:
        return _piece_by_piece(_envelope(body))
    except UNREADABLE as error:
        raise HTTPException(422, explain(error, "$")) from None


def _piece_by_piece(envelope: _Envelope) -> tuple[Batch, list[Receipt]]:
    """Decode what is valid. A brief is bad too if the stacks or operations that it names are."""
    batch, rejected = Batch([], envelope.clock), []
    problems: dict[str, str] = {}  # By name.
    for field in ("stacks", "operations"):
        for name, raw in getattr(envelope, field).items():
            try:
                getattr(batch, field)[name] = _piece(raw, field, name)
            except _Bad as problem:
                problems[name] = str(problem)
    for field in ("reports", "briefs"):
        for position, raw in enumerate(getattr(envelope, field)):
            try:
                report = _piece(raw, field, position)
                for name in (report.stacks, report.operations) if field == "briefs" else ():
                    if name in problems:
                        raise _Bad(problems[name])
                getattr(batch, field).append(report)
            except _Bad as problem:
                rejected.append(_error_receipt(raw, str(problem)))
    return batch, rejected


def _piece(raw: msgspec.Raw, field: str, place: int | str) -> Any:
    try:
        if len(raw) > MAX_REPORT_BYTES:
            raise msgspec.DecodeError(f"A report may have at most {MAX_REPORT_BYTES} bytes")
        return _DECODERS[field].decode(raw)
    except UNREADABLE as error:
        raise _Bad(explain(error, f"$.{field}[{place}]")) from None


def _error_receipt(raw: msgspec.Raw, problem: str) -> Receipt:
    """Return the receipt for a bad report, with its process and clock if they can be read."""
    try:
        sender = msgspec.json.decode(raw, type=_Sender)
    except UNREADABLE:
        sender = _Sender()
    return Receipt(sender.process, sender.clock, error=problem)
