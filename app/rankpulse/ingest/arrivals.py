"""Turns a decoded batch into the few pieces of text that are stored.

A decoded report is a hundred small objects. A commit's worth of them would lie all over a large
server's heap, where each costs a cache miss. So they are encoded and dropped request by request.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from rankpulse.ingest.cadence import is_suspect
from rankpulse.report.schema import Batch, Brief, Identity, Records, Report, Step, Thread
from rankpulse.store.sql.database import document
from rankpulse.store.world import shared_parts

PLAIN = -1  # The `edition` of a report that is not a brief.
# A rank that is still for longer than this, and than its steps take, has its world checked first.
_STILL_SECONDS = 1.5


class Carried(NamedTuple):
    """What the reports of one request share."""

    listening_since: float  # As it was when they arrived.
    stacks: dict[str, list[Thread]]  # By name.
    operations: dict[str, shared_parts.Entries]


class Arrival(msgspec.Struct, gc=False):
    """A report as it is stored. `state`, `positions` and `details` are JSON."""

    process: str
    clock: float
    taken_at: float  # By the server's clock.
    carried: Carried
    report: Report | None  # Kept only for an identity, spans or a profile.
    is_amiss: bool  # Its rank stands still or has ended.
    is_suspect: bool
    state: str
    steps: Sequence[Step]
    records: Sequence[Records] = ()
    stacks: str | None = None  # Their name.
    operations: str | None = None  # Their name.
    positions: str = "null"
    edition: int = PLAIN
    details: str | None = None

    @property
    def identity(self) -> Identity | None:
        return self.report.identity if self.report else None


def of(batch: Batch, now: float, listening_since: float) -> list[Arrival]:
    """Return the arrivals of a batch that came in at the server's time `now`."""
    carried, sent_at = Carried(listening_since, batch.stacks, batch.operations), batch.clock or 0
    found = []
    for report in batch.reports + batch.briefs:
        state, clock = report.state, report.clock
        is_long = state.still > _STILL_SECONDS and state.still > (state.step_time or 0)
        arrival = Arrival(
            report.process,
            clock,
            now - (sent_at - clock) if sent_at > clock else now,
            carried,
            report if report.identity or report.spans or report.profile else None,
            is_long or bool(state.exit or state.frozen),
            is_suspect(state),
            document(state),
            report.steps,
        )
        if isinstance(report, Brief):
            arrival.records, arrival.edition = report.records, report.edition
            arrival.stacks, arrival.operations = report.stacks, report.operations
            arrival.positions = document(report.positions)
            if report.details:
                arrival.details = document(report.details)
        elif report.stacks is not None:
            arrival.stacks = shared_parts.name_of(report.stacks)
            carried.stacks[arrival.stacks] = report.stacks
        found.append(arrival)
    return found
