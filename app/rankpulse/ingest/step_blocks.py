"""Appends the step records of one commit, leaving out those that are stored already.

An agent sends a record again until it gets a receipt, so records can repeat and arrive out of
order. Each has an index that rises within its process. A rank's row remembers its latest unbroken
run of stored indexes, which decides without a query whether most records are new. Only a record
from before that run needs a look at the stored blocks. `store.metrics.steps` describes a block.
"""

from __future__ import annotations

import time
from itertools import repeat
from typing import Any

from sqlalchemy import Connection

from rankpulse.ingest.arrivals import Arrival
from rankpulse.ingest.rank_lookup import RankRow
from rankpulse.store.metrics import steps
from rankpulse.store.metrics.steps import RANKS_PER_BLOCK, Records
from rankpulse.store.sql import bulk

_APPEND = """
WITH v(world_id, block, low, high, at, records) AS ({rows})
INSERT INTO step_blocks (world_id, block, low, high, at, records, summed) SELECT *, false FROM v
"""

# Runs of records with consecutive indexes, each with its metrics' names.
Sent = list[tuple[tuple[str, ...], list[tuple[Any, ...]]]]


def _sent_in(arrival: Arrival, rank: int) -> Sent:
    """Return a report's step records in the form in which a block has them."""
    sent: Sent = []
    for step in arrival.steps:
        sent.append((tuple(step.metrics), [(rank, step.index, step.step, *step.metrics.values())]))
    for run in arrival.records:
        indexes = range(run.first, run.first + len(run.steps))
        sent.append((run.names, [*zip(repeat(rank), indexes, run.steps, *run.values)]))
    return sent


class NewBlocks:
    """The blocks that one commit will append."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._blocks: dict[tuple[int, int], Records] = {}  # By world id and block number.

    def add(self, row: RankRow, arrival: Arrival) -> None:
        """Add the new records among those that a rank has sent, and move the run in its `row`."""
        sent = _sent_in(arrival, row.rank)
        records = self._blocks.setdefault((row.world_id, row.rank // RANKS_PER_BLOCK), {})
        known: set[int] | None = None
        for names, alike in sent:
            # A run has consecutive indexes, so it is usually new as a whole.
            if known is None and alike[0][1] == row.steps_through + 1:
                row.steps_through = alike[-1][1]
                records.setdefault(names, []).extend(alike)
                continue
            for record in alike:
                index = record[1]
                if index > row.steps_through:
                    if index > row.steps_through + 1:
                        row.steps_from = index
                    row.steps_through = index
                elif index >= row.steps_from:
                    continue
                else:  # It is from before a gap, so only the records can tell whether it is new.
                    known = known or self._known_indexes(row, records, sent)
                    if index in known:
                        continue
                if known is not None:
                    known.add(index)
                records.setdefault(names, []).append(record)

    def write(self) -> None:
        """Append the blocks that have records."""
        rows, now = [], time.time()
        for key, records in self._blocks.items():
            if indexes := [record[1] for alike in records.values() for record in alike]:
                packed = steps.pack(list(records.items()))
                rows.append((*key, min(indexes), max(indexes), now, packed))
        bulk.execute(self._connection, _APPEND, "int8 int4 int8 int8 float8 bytea", rows)

    def _known_indexes(self, row: RankRow, unwritten: Records, sent: Sent) -> set[int]:
        """Return a rank's indexes around those `sent` that are stored, or are in this commit."""
        wanted = [record[1] for _, alike in sent for record in alike]
        stored = steps.indexes(self._connection, row.world_id, row.rank, min(wanted), max(wanted))
        records = (record for alike in unwritten.values() for record in alike)
        return stored | {record[1] for record in records if record[0] == row.rank}
