"""Stores the reports of one commit, in a fixed number of statements however many there are.

Reports may repeat and arrive out of order. Of a process's states, the one with the latest clock is
kept. Each step record is stored once, even if it comes in a late report.
"""

from __future__ import annotations

from operator import itemgetter
from typing import NamedTuple

import msgspec
from sqlalchemy import Connection

from rankpulse.ingest import rank_lookup
from rankpulse.ingest.arrivals import Arrival
from rankpulse.ingest.changes import Changes
from rankpulse.ingest.rank_lookup import RankRow
from rankpulse.report.schema import Receipt
from rankpulse.store.sql import bulk


class WorldControls(msgspec.Struct, array_like=True):
    """What the server asks of a world's ranks, and the world's latest revision."""

    world_id: int
    revision: int
    interval: float
    stacks_asked_at: float
    wants_operations: int
    profiled: frozenset[int]


class Stored(NamedTuple):
    """For each report, in order, its receipt and its world's controls."""

    receipts: list[Receipt]
    controls: list[WorldControls | None]  # None for a process that has no rank.


_WORLDS = """
WITH v(id) AS ({rows})
SELECT {join}('[' || worlds.id || ',' || revision || ',' || report_interval || ','
    || stacks_asked_at || ',' || CAST(wants_operations AS INTEGER) || ',' || profiled || ']', ',')
FROM v CROSS JOIN worlds WHERE worlds.id = v.id
"""
_decode_worlds = msgspec.json.Decoder(list[WorldControls]).decode


def store(connection: Connection, arrivals: list[Arrival], all_locked: bool = True) -> Stored:
    """Store reports, and return a receipt for each that says what else the server wants.

    Unless the jobs are `all_locked`, a new process may raise `placement.NeedsAllLocked`.
    """
    rank_rows = rank_lookup.find_or_place(connection, arrivals, all_locked)
    world_ids = [(each,) for each in {row.world_id for row in rank_rows.values()}]
    found = _decode_worlds(bulk.gather(connection, _WORLDS, "int8", world_ids))
    by_id = {world.world_id: world for world in found}
    changes = Changes(connection, 1 + max((world.revision for world in found), default=0))
    changes.keep_parts(arrivals, rank_rows)
    stored = Stored([], [])
    placed: list[tuple[float, RankRow, Arrival, list[str]]] = []
    for arrival in arrivals:
        wants: list[str] = []
        stored.receipts.append(Receipt(arrival.process, arrival.clock, wants))
        if (row := rank_rows.get(arrival.process)) is None:
            wants += [] if arrival.identity else ["identity"]
            stored.controls.append(None)
            continue
        stored.controls.append(world := by_id[row.world_id])
        placed.append((arrival.clock, row, arrival, wants))
        if world.wants_operations:
            wants.append("operations")
        if row.stacks_at < world.stacks_asked_at and arrival.stacks is None:
            wants.append("stacks")
        if row.rank in world.profiled:
            wants.append("profile")
    # Go in the order sent, or a new rank's report with its identity could be passed over as late.
    for _, row, arrival, wants in sorted(placed, key=itemgetter(0)):
        if wanted := changes.add(row, arrival):
            wants.append(wanted)
    changes.write()
    return stored
