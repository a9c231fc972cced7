"""Reads a world's ranks and process groups for the API and the pages."""

from __future__ import annotations

import msgspec
from sqlalchemy import Connection, select

from rankpulse.diagnosis.snapshot import Rank
from rankpulse.report.schema import Frame, Group, Identity, State, Thread
from rankpulse.store.sql import bulk
from rankpulse.store.sql.schema import groups, ranks
from rankpulse.store.world import rank_reader


class RankRecord(msgspec.Struct):
    """All that is stored about one rank, apart from its step records."""

    identity: Identity  # With its groups.
    state: State
    stacks: list[Thread]
    seen_at: float
    stacks_at: float

    @property
    def stack(self) -> list[Frame]:
        """The training thread's, as last sent."""
        return self.stacks[0].frames if self.stacks else []


def get(connection: Connection, world_id: int, number: int) -> RankRecord | None:
    """Return a rank with the definitions of its process groups, or None if it has not reported."""
    for rank in rank_reader.read(connection, world_id, [number]):
        keys = [group.key for group in rank.state.groups]
        found = process_groups(connection, world_id, keys)
        rank.identity.groups = sorted(found, key=lambda group: keys.index(group.key))
        return RankRecord(rank.identity, rank.state, rank.threads, rank.seen_at, rank.stacks_at)
    return None


def lowest(connection: Connection, world_id: int) -> int | None:
    """Return the lowest rank that has reported, or None if none has."""
    query = select(ranks.c.rank).where(ranks.c.world_id == world_id)
    rank: int | None = connection.scalar(query.order_by(ranks.c.rank).limit(1))
    return rank


def after(
    connection: Connection,
    world_id: int,
    last: int,
    limit: int,
    *,
    host: str | None = None,
    among: list[int] | None = None,
) -> list[Rank]:
    """Return a page of the ranks above `last`, limited to one `host` or to those `among` a list."""
    chosen = [ranks.c.world_id == world_id, ranks.c.rank > last]
    if host is not None:
        chosen.append(ranks.c.host == host)
    query = select(ranks.c.rank).where(*chosen).order_by(ranks.c.rank)
    if among is None:
        numbers = list(connection.scalars(query.limit(limit)))
    else:  # It can list more ranks than a query may have parameters.
        numbers = sorted(set(connection.scalars(query)).intersection(among))[:limit]
    return rank_reader.read(connection, world_id, numbers)


def hosts(connection: Connection, world_id: int) -> list[tuple[int, str]]:
    """Return the number and the host of each rank, in rank order."""
    quote = "json_quote" if connection.dialect.name == "sqlite" else "to_json"
    pairs = f"SELECT {{join}}('[' || rank || ',' || {quote}(host) || ']', ',') FROM ranks"
    found = bulk.gather(connection, f"{pairs} WHERE world_id = {world_id:d}")
    return sorted(msgspec.json.decode(found, type=list[tuple[int, str]]))


def process_groups(
    connection: Connection, world_id: int, keys: list[str] | None = None
) -> list[Group]:
    """Return all of a world's process groups, or those with the given keys."""
    query = select(groups.c.definition).where(groups.c.world_id == world_id)
    found = connection.scalars(query if keys is None else query.where(groups.c.key.in_(keys)))
    return [msgspec.json.decode(definition, type=Group) for definition in found]


def groups_after(connection: Connection, world_id: int, last: str, limit: int) -> list[Group]:
    """Return a page of the process groups whose keys sort after `last`."""
    query = select(groups.c.definition).where(groups.c.world_id == world_id, groups.c.key > last)
    found = connection.scalars(query.order_by(groups.c.key).limit(limit))
    return [msgspec.json.decode(each, type=Group) for each in found]


def members(connection: Connection, world_id: int, key: str) -> list[int]:
    """Return the ranks of a process group, or none if the key is unknown."""
    query = select(groups.c.definition).where(groups.c.world_id == world_id, groups.c.key == key)
    found = connection.scalar(query)
    return msgspec.json.decode(found, type=Group).ranks if found else []
