"""Reads ranks' rows, and puts each rank's latest report together again.

A plain report's state is stored whole. A brief's is stored as it came, in pieces: the groups'
positions, the name of their operations, and the details in a table of their own. Each piece is
written, read and decoded only when it has changed, and ranks share the stacks and operations that
they have in common.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from functools import lru_cache
from itertools import repeat

import msgspec
from sqlalchemy import Connection

from rankpulse.diagnosis.snapshot import Rank
from rankpulse.report.limits import MAX_GROUPS
from rankpulse.report.schema import Details, GroupState, Identity, Operation, Rhythm, State, Thread
from rankpulse.store.sql import bulk
from rankpulse.store.world.shared_parts import operations, stacks

_RANKS = """
SELECT {{join}}('[' || rank || ',' || {text}(seen_at) || ',' || {text}(stacks_at)
    || ',' || state || ',' || stacks || ',' || positions || ',' || operations
    || ',' || CASE WHEN identity_revision > {since} THEN identity ELSE 'null' END
    || ',' || CASE WHEN details_revision > {since} AND edition >= 0
        THEN (SELECT details FROM rank_details WHERE rank_id = ranks.id) ELSE 'null' END
    || ']', ',')
FROM ranks WHERE world_id = {world} AND {which} AND revision > {since}
"""


class _Positions(msgspec.Struct, array_like=True, gc=False):
    """As `schema.Positions`. Most ranks have the same rhythms, so those are decoded apart."""

    seq: tuple[int, ...] = ()
    still: tuple[float, ...] = ()
    rhythm: msgspec.Raw = msgspec.Raw(b"[]")
    unusual: tuple[tuple[int, bool, bool, int], ...] = ()
    transfers: tuple[tuple[int, Operation], ...] = ()


class _Row(msgspec.Struct, array_like=True, gc=False):
    number: int
    seen_at: float
    stacks_at: float
    state: State
    stacks: str | list[Thread]
    positions: _Positions | None  # None after a plain report.
    operations: str | None
    # These two are None if they have not changed.
    identity: Identity | None
    details: Details | None


_rows = msgspec.json.Decoder(list[_Row]).decode
_Columns = tuple[Iterable[Operation | None], Iterable[tuple[Operation, ...]]]  # Pending, recent.
_NO_OPERATIONS: _Columns = repeat(None), repeat(())
_USUALLY_ALIKE = "job", "world", "host", "versions", "settings", "groups", "thresholds", "links"


class RankReader:
    """Reads one world's ranks into `ranks`, by number, and remembers their unchanging pieces."""

    def __init__(self, world_id: int) -> None:
        self.ranks: dict[int, Rank] = {}
        self._world_id = world_id
        self._details: dict[int, Details] = {}
        self._stacks: dict[str, list[Thread]] = {}
        self._operations: dict[str | None, _Columns] = {}
        self._last_identity: Identity | None = None

    def read(self, connection: Connection, which: str, since: int = -1) -> bool:
        """Read the ranks that meet an SQL condition, and have changed after the revision `since`.

        Return whether any has a new identity. The condition must hold no text from a user.
        """
        # SQLite's own text for a number has only 15 digits.
        text = "quote" if connection.dialect.name == "sqlite" else ""
        query = _RANKS.format(world=self._world_id, which=which, since=since, text=text)
        rows, ranks = _rows(bulk.gather(connection, query)), self.ranks
        self._load_parts(connection, rows)
        for row in rows:
            if row.details:
                row.details.keys = tuple(map(sys.intern, row.details.keys))
                self._details[row.number] = row.details
            if row.identity:
                self._share(row.identity)
            if row.positions is not None:
                its = self._operations.get(row.operations, _NO_OPERATIONS)
                _complete(row.state, row.positions, self._details[row.number], its)
            named = row.stacks
            threads = self._stacks.get(named, []) if isinstance(named, str) else named
            identity = row.identity or ranks[row.number].identity
            ranks[row.number] = Rank(identity, row.state, row.seen_at, threads, row.stacks_at)
        return any(row.identity for row in rows)

    def _share(self, identity: Identity) -> None:
        """Have an identity use the parts of the one before where they are equal, to save memory."""
        before, self._last_identity = self._last_identity, identity
        for name in _USUALLY_ALIKE if before else ():
            if (part := getattr(before, name)) == getattr(identity, name):
                setattr(identity, name, part)

    def _load_parts(self, connection: Connection, rows: list[_Row]) -> None:
        if len(self._stacks) + len(self._operations) > 3 * len(self.ranks):  # Most are unused.
            self._stacks, self._operations = {}, {}
        names = {row.stacks for row in rows if isinstance(row.stacks, str)} - self._stacks.keys()
        self._stacks |= stacks.load(connection, self._world_id, names)
        names = {row.operations for row in rows if row.operations} - self._operations.keys()
        for name, entries in operations.load(connection, self._world_id, names).items():
            entries += [(None, ())] * (MAX_GROUPS - len(entries))
            self._operations[name] = [each[0] for each in entries], [each[1] for each in entries]


def read(connection: Connection, world_id: int, numbers: list[int]) -> list[Rank]:
    """Return those of these ranks that have reported, in order."""
    reader = RankReader(world_id)
    if numbers:
        reader.read(connection, f"rank IN ({','.join(f'{number:d}' for number in numbers)})")
    return [reader.ranks[number] for number in sorted(reader.ranks)]


@lru_cache(maxsize=256)
def _rhythms(encoded: bytes) -> tuple[Rhythm | None, ...]:
    return msgspec.json.decode(encoded, type=tuple[Rhythm | None, ...])


def _complete(state: State, at: _Positions, details: Details, its: _Columns) -> None:
    """Put the groups and the details back into a brief's state."""
    # The columns are in the order of `GroupState`'s fields.
    columns = details.keys, at.seq, repeat(True), at.still, repeat(False), *its
    groups = state.groups = list(map(GroupState, *columns, _rhythms(bytes(at.rhythm))))
    for place, exact, blind, replayed in at.unusual:
        for group in groups[place : place + 1]:
            group.exact, group.blind, group.replayed = exact, blind, replayed
    for place, transfer in at.transfers:
        for group in groups[place : place + 1]:
            group.pending = transfer
    state.waiting, state.gpu, state.replicas = details.waiting, details.gpu, details.replicas
    state.memory, state.host_usage = details.memory, details.host_usage
    state.device_usage = details.device_usage
