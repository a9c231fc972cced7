"""The request and reply of `POST /api/v1/reports`."""

from __future__ import annotations

from typing import Annotated

import msgspec
from msgspec import Meta

from rankpulse.diagnosis.readings import (
    Count,
    Identity,
    Key,
    NonFinite,
    Reading,
    Seconds,
    State,
    Thread,
)

MAX_BODY_BYTES = 8 << 20
MAX_REPORT_BYTES = 2 << 20
MAX_REPORTS = 1024


class Step(Reading):
    index: Count  # Rises with each record of a process, so that a resent one is stored once.
    step: Count
    metrics: Annotated[dict[Key, float | NonFinite], Meta(max_length=64)]


class Report(Reading):
    """`identity` and `stacks` may be left out while they have not changed."""

    process: Key
    clock: Seconds  # The host's monotonic clock. Of two reports, the later one stands.
    state: State
    started: Seconds | None = None
    identity: Identity | None = None
    stacks: Annotated[list[Thread], Meta(max_length=32)] | None = None
    steps: Annotated[list[Step], Meta(max_length=1000)] = msgspec.field(default_factory=list)


class Batch(msgspec.Struct):
    reports: Annotated[list[Report], Meta(max_length=MAX_REPORTS)]
    clock: Seconds | None = None  # The same clock at sending, which gives each report's age.


class Receipt(msgspec.Struct, omit_defaults=True):
    process: str
    clock: float
    wants: list[str] = []
    error: str | None = None


class Reply(msgspec.Struct, omit_defaults=True):
    interval: float
    receipts: list[Receipt]
    error: str | None = None
