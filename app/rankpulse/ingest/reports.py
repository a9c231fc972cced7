"""Stores the reports of one commit, in a fixed number of statements however many there are.

Reports may repeat and arrive out of order. Of a process's states, the one with the latest clock is
kept. Each step record is stored once, even if it comes in a late report.
"""

from __future__ import annotations

from typing import NamedTuple

import msgspec
from sqlalchemy import Connection

from rankpulse.ingest import rank_lookup
from rankpulse.ingest.changes import Changes
from rankpulse.ingest.rank_lookup import Arrival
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
    for report, _, _, _ in arrivals:
        wants = []
        if (row := rank_rows.get(report.process)) is None:
            wants = [] if report.identity else ["identity"]
            stored.controls.append(None)
        else:
            world = by_id[row.world_id]
            if world.wants_operations:
                wants.append("operations")
            if row.stacks_at < world.stacks_asked_at and report.stacks is None:
                wants.append("stacks")
            if row.rank in world.profiled:
                wants.append("profile")
            stored.controls.append(world)
        stored.receipts.append(Receipt(report.process, report.clock, wants))
    # Go in the order sent, or a new rank's report with its identity could be passed over as late.
    clocks = [receipt.clock for receipt in stored.receipts]
    for place in sorted(range(len(clocks)), key=clocks.__getitem__):
        report, taken_at, _, _ = arrivals[place]
        if (row := rank_rows.get(report.process)) and not changes.add(row, report, taken_at):
            is_introduced = report.identity or row.clock >= 0
            stored.receipts[place].wants.append("whole" if is_introduced else "identity")
    changes.write()
    return stored
