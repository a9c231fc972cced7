"""Keeps a world in memory, and brings it up to date by reading only the rows that have changed.

The monitor diagnoses a world several times a second, and decoding thousands of ranks each time
would cost more than the diagnosis. So each commit of reports raises the world's `revision`, and
stamps the new number on the ranks and process groups that it changes. The cache remembers the last
revision that it read, and asks only for rows with a higher one. A rank's identity and its
details are large and seldom change, so each has a revision of its own.

The database stays the only shared state: a replica that takes a world over starts with an empty
cache, and reads every row once.
"""

from __future__ import annotations

import msgspec
from sqlalchemy import Connection

from rankpulse.diagnosis.curves.findings import Findings
from rankpulse.diagnosis.snapshot import History, World
from rankpulse.report.schema import Group
from rankpulse.store.sql import bulk
from rankpulse.store.world.rank_reader import RankReader
from rankpulse.store.world.worlds import WorldRow

# Decoding holds the GIL, so it is done for this many ranks at a time.
_RANKS_AT_ONCE = 1024
_GROUPS = """
SELECT {{join}}(definition, ',') FROM process_groups WHERE world_id = {world} AND revision > {since}
"""
_groups = msgspec.json.Decoder(list[Group]).decode


class SnapshotCache:
    """The ranks and process groups of one world, as last read."""

    def __init__(self) -> None:
        self._revision = -1
        self._reader: RankReader | None = None
        self._groups: dict[str, Group] = {}
        self.groups_revision = -1  # The revision at which any group last changed.

    def snapshot(self, connection: Connection, row: WorldRow) -> World:
        """Return the world as it is stored. Later calls update the same ranks and groups in place.

        The caller reads `row` first. A commit in between then has a higher revision than `row`, so
        the next call reads it again, and nothing is missed.
        """
        reader = self._reader = self._reader or RankReader(row.id)
        if row.revision != self._revision:
            self._refresh(connection, row, reader)
            self._revision = row.revision
        return World(
            size=row.size,
            ranks=reader.ranks,
            groups=self._groups,
            history=msgspec.json.decode(row.history, type=History),
            findings=msgspec.json.decode(row.findings, type=Findings),
            stacks_asked_at=row.stacks_asked_at,
        )

    def _refresh(self, connection: Connection, row: WorldRow, reader: RankReader) -> None:
        """Read the ranks and process groups that changed after the cached revision."""
        known, introduced = len(reader.ranks), False
        for first in range(0, row.size, _RANKS_AT_ONCE):
            which = f"rank >= {first} AND rank < {first + _RANKS_AT_ONCE}"
            introduced |= reader.read(connection, which, self._revision)
        if len(reader.ranks) != known:
            reader.ranks = dict(sorted(reader.ranks.items()))
        if introduced:  # A report defines process groups only in its identity.
            query = _GROUPS.format(world=row.id, since=self._revision)
            if changed := _groups(bulk.gather(connection, query)):
                self._groups |= {group.key: group for group in changed}
                self.groups_revision = row.revision
