"""Finds the rank behind each report of a commit, and has the new processes placed."""

from __future__ import annotations

from typing import NamedTuple

import msgspec
from sqlalchemy import Connection

from rankpulse.ingest import placement
from rankpulse.report.schema import Batch, Identity, Report
from rankpulse.store.sql import bulk
from rankpulse.store.sql.database import document

_NO_BATCH = Batch([])


class Arrival(NamedTuple):
    """A report, with what the server knew when it arrived."""

    report: Report
    taken_at: float  # By the server's clock.
    listening_since: float  # As it was when the report arrived.
    batch: Batch = _NO_BATCH  # The one that it came in, which has what a brief names.

    @property
    def started_at(self) -> float:
        """When the process started, by the server's clock."""
        report = self.report
        return self.taken_at - max(0, report.clock - (report.started or report.clock))


class RankRow(msgspec.Struct, array_like=True, gc=False):
    """The columns of a rank that storing its report needs. They are updated during a commit."""

    position: int  # Of its process in the query.
    rank_id: int
    world_id: int
    rank: int
    clock: float  # Of the report whose state is stored.
    stacks_at: float
    edition: int  # Of its details, or -1 after a plain report.
    # Every step record from the first index to the second is stored, and none after it.
    steps_from: int
    steps_through: int


_FIND = """
WITH v(n, process) AS ({rows})
SELECT {join}('[' || n || ',' || id || ',' || world_id || ',' || rank || ',' || clock || ','
    || stacks_at || ',' || edition || ',' || steps_from || ',' || steps_through || ']', ',')
FROM v CROSS JOIN ranks WHERE ranks.process = v.process
"""
_INSERT_IF_FREE = """
WITH v(world_id, rank, host, process, started_at, seen_at, identity) AS ({rows})
INSERT INTO ranks (world_id, rank, host, process, started_at, seen_at, identity, clock, state,
    stacks, stacks_at)
SELECT v.*, -1, '{}', '[]', 0 FROM v WHERE true ON CONFLICT DO NOTHING
"""
_decode_rows = msgspec.json.Decoder(list[RankRow]).decode


def find_or_place(
    connection: Connection, arrivals: list[Arrival], all_locked: bool
) -> dict[str, RankRow]:
    """Return the rank of each process, by process id, after placing those that are new.

    A process is left out if it has not sent its identity, or if placement hides it.
    """
    rank_rows = _find(connection, list({arrival.report.process for arrival in arrivals}))
    new: dict[str, tuple[Arrival, Identity]] = {}
    for arrival in arrivals:
        report = arrival.report
        if report.identity and report.process not in rank_rows:
            earlier = new.get(report.process)
            if earlier is None or earlier[0].report.clock < report.clock:
                new[report.process] = arrival, msgspec.structs.replace(report.identity, groups=[])
    if not new:
        return rank_rows
    # Thousands of ranks start together, and placing each takes several queries. So only the first
    # of a launch and world is placed. The others go into its world in bulk where there is room.
    by_world: dict[bytes, list[tuple[Arrival, Identity]]] = {}
    for arrival, identity in new.values():
        key = msgspec.json.encode((identity.job, identity.world))
        by_world.setdefault(key, []).append((arrival, identity))
    for first, *others in by_world.values():
        if (world_id := _place(connection, *first, all_locked)) and others:
            rows = [
                (world_id, i.rank, i.host, a.report.process, a.started_at, a.taken_at, document(i))
                for a, i in others
            ]
            bulk.execute(
                connection, _INSERT_IF_FREE, "int8 int4 text text float8 float8 text", rows
            )
            inserted = _find(connection, [arrival.report.process for arrival, _ in others])
            others = [each for each in others if each[0].report.process not in inserted]
        for other in others:
            _place(connection, *other, all_locked)
    return _find(connection, [*rank_rows, *new])  # A new process may have taken over a known rank.


def _place(
    connection: Connection, arrival: Arrival, identity: Identity, all_locked: bool
) -> int | None:
    """Place one process, and return its world's id, or None if it is hidden."""
    times = arrival.started_at, arrival.taken_at, arrival.listening_since
    report = arrival.report
    placed = placement.place(connection, report.process, identity, report.state, *times, all_locked)
    return placed and placed[1]


def _find(connection: Connection, processes: list[str]) -> dict[str, RankRow]:
    """Return the rank of each of these processes that has one."""
    found = bulk.gather(connection, _FIND, "int4 text", list(enumerate(processes)))
    return {processes[rank_row.position]: rank_row for rank_row in _decode_rows(found)}
