"""Stores each distinct set of stacks, or of operations, once for a world and under a name.

Most ranks of a hung job have the same. A rank's `stacks` and `operations` columns hold such a name
as JSON. For an upload, or a row from before schema 0004, `stacks` holds the threads themselves.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping
from typing import Any, Generic, TypeVar

import msgspec
from sqlalchemy import Connection, Table, delete, select

from rankpulse.report.schema import Operation, Thread
from rankpulse.store.sql import bulk, schema
from rankpulse.store.sql.database import document

T = TypeVar("T")
Key = tuple[int, str]  # A world's id and a name.
Entries = list[tuple[Operation | None, tuple[Operation, ...]]]

_KEEP = """
WITH v(world_id, name, content) AS ({{rows}})
INSERT INTO {table} (world_id, name, {column}) SELECT * FROM v WHERE true ON CONFLICT DO NOTHING
"""
_FIND = """
WITH v(world_id, name) AS ({{rows}})
SELECT {{join}}('[' || {column} || ',"' || v.name || '"]', ',')
FROM v CROSS JOIN {table} WHERE {table}.world_id = v.world_id AND {table}.name = v.name
"""
_keys = msgspec.json.Decoder(list[Key]).decode


class SharedParts(Generic[T]):
    """One table of them. The column of `ranks` that names its rows has the table's name."""

    def __init__(self, table: Table, column: str, kind: Any) -> None:
        self._table = table
        self._keep = _KEEP.format(table=table.name, column=column)
        self._exist = _FIND.format(table=table.name, column="v.world_id")
        self._load = _FIND.format(table=table.name, column=column)
        self._decode = msgspec.json.Decoder(list[tuple[kind, str]]).decode

    def keep(self, connection: Connection, parts: Mapping[Key, T | None]) -> set[Key]:
        """Store the parts that are new. Return the keys of those that are None and not stored."""
        stored = _keys(bulk.gather(connection, self._exist, "int8 text", list(parts)))
        new = parts.keys() - stored
        rows = [(*key, document(parts[key])) for key in new if parts[key] is not None]
        bulk.execute(connection, self._keep, "int8 text text", rows)
        return {key for key in new if parts[key] is None}

    def load(self, connection: Connection, world_id: int, names: Collection[str]) -> dict[str, T]:
        """Return the part that is stored under each name."""
        found = bulk.gather(connection, self._load, "int8 text", [(world_id, n) for n in names])
        return {name: part for part, name in self._decode(found)}

    def forget_unused(self, connection: Connection, world_id: int) -> None:
        """Delete the parts that no rank of a world names any more."""
        table, ranks = self._table, schema.ranks
        used = select(ranks.c[table.name]).where(ranks.c.world_id == world_id)
        quoted = '"' + table.c.name + '"'
        connection.execute(delete(table).where(table.c.world_id == world_id, quoted.not_in(used)))


stacks = SharedParts[list[Thread]](schema.stacks, "threads", list[Thread])
operations = SharedParts[Entries](schema.operations, "entries", Entries)


def name_of(threads: list[Thread]) -> str:
    """Return the name for some threads, which is a hash of their JSON."""
    return hashlib.sha256(msgspec.json.encode(threads)).hexdigest()[:24]
