"""Finds the rank behind each report of a commit, and has the new processes placed."""

from __future__ import annotations

from typing import NamedTuple

import msgspec
from sqlalchemy import Connection

from rankpulse.ingest import placement
from rankpulse.ingest.arrivals import Arrival
from rankpulse.report.schema import Identity, State
from rankpulse.store.sql import bulk
from rankpulse.store.sql.database import document


class _Newcomer(NamedTuple):
    """A process that has no rank yet, by its latest report. Its identity lacks the groups."""

    arrival: Arrival
    identity: Identity
    state: State
    started_at: float  # By the server's clock.


class RankRow(msgspec.Struct, array_like=True, gc=False):
    """The columns of a rank that storing its report needs. They are updated during a commit."""

    position: int  # Of its process in the query.
    rank_id: int
    world_id: int
    rank: int
    clock: float  # Of the report whose state is stored.
    stacks_at: float
    edition: int  # Of its details, or `PLAIN`.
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
    rank_rows = _find(connection, list({arrival.process for arrival in arrivals}))
    new = _newcomers([each for each in arrivals if each.report and each.process not in rank_rows])
    if not new:
        return rank_rows
    # Thousands of ranks start together, and placing each takes several queries. So only the first
    # of a launch and world is placed. The others go into its world in bulk where there is room.
    by_world: dict[bytes, list[_Newcomer]] = {}
    for each in new.values():
        key = msgspec.json.encode((each.identity.job, each.identity.world))
        by_world.setdefault(key, []).append(each)
    for first, *others in by_world.values():
        if (world_id := _place(connection, first, all_locked)) and others:
            rows = [
                (world_id, i.rank, i.host, a.process, started_at, a.taken_at, document(i))
                for a, i, _, started_at in others
            ]
            bulk.execute(
                connection, _INSERT_IF_FREE, "int8 int4 text text float8 float8 text", rows
            )
            inserted = _find(connection, [each.arrival.process for each in others])
            others = [each for each in others if each.arrival.process not in inserted]
        for other in others:
            _place(connection, other, all_locked)
    return _find(connection, [*rank_rows, *new])  # A new process may have taken over a known rank.


def _newcomers(arrivals: list[Arrival]) -> dict[str, _Newcomer]:
    """Return those of these reports' processes that have sent an identity, by process id."""
    found: dict[str, _Newcomer] = {}
    for arrival in arrivals:
        report, earlier = arrival.report, found.get(arrival.process)
        if report and report.identity and not (earlier and earlier.arrival.clock >= report.clock):
            identity = msgspec.structs.replace(report.identity, groups=[])
            age = max(0, report.clock - (report.started or report.clock))
            found[report.process] = _Newcomer(
                arrival, identity, report.state, arrival.taken_at - age
            )
    return found


def _place(connection: Connection, newcomer: _Newcomer, all_locked: bool) -> int | None:
    """Place one process, and return its world's id, or None if it is hidden."""
    arrival, identity, state, started_at = newcomer
    times = started_at, arrival.taken_at, arrival.carried.listening_since
    placed = placement.place(connection, arrival.process, identity, state, *times, all_locked)
    return placed and placed[1]


def _find(connection: Connection, processes: list[str]) -> dict[str, RankRow]:
    """Return the rank of each of these processes that has one."""
    found = bulk.gather(connection, _FIND, "int4 text", list(enumerate(processes)))
    return {processes[rank_row.position]: rank_row for rank_row in _decode_rows(found)}
