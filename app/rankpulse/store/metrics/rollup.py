"""Rolls each rank's step records up into one summary for each metric and step, across ranks.

Charts read only the summaries, so their cost does not grow with the number of ranks. Ingest just
appends blocks of records, with `summed` false. The rollup runs later, where its batches can be
large: it reads a world's oldest waiting blocks, adds their values to the summaries, and marks the
blocks. The ranks of one step may come in several batches, so the values that its median needs wait
in `partial_metrics` until the last rank's is in.

The housekeeper calls `roll_up`, and a request for a chart calls `catch_up`, so two threads or
replicas can work on one world at once. Both compute without the write lock, and both start from the
oldest waiting block. The second to write finds some of its blocks marked already, and rolls back.
No value is therefore counted twice.
"""

from __future__ import annotations

import time
from collections import defaultdict
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from typing import Any

import msgspec
from sqlalchemy import Connection, bindparam, exists, func, select, update

from rankpulse.store.metrics import steps, tiers
from rankpulse.store.metrics.statistics import Summary
from rankpulse.store.sql import bulk
from rankpulse.store.sql.database import Database
from rankpulse.store.sql.locks import Scope
from rankpulse.store.sql.schema import metrics, partial_metrics, step_blocks, worlds

MAX_NAMES = 256  # The metrics of one world that are rolled up. Further names are left out.
# A batch takes at most this many blocks, and ends once it has more than this many bytes.
_MAX_BLOCKS, _MAX_BYTES = 2048, 1 << 20
# Each step in a batch is a row to write for each metric, and reports wait meanwhile. So a batch
# also ends once its records touch more than `_MAX_SPANS` spans of `_SPAN` indexes.
_SPAN, _MAX_SPANS = 256, 8
_STEPS_PER_QUERY = 5000
# `catch_up` takes a smaller batch, because a request waits for it, and tries this many times.
_CATCH_UP_BLOCKS, _CATCH_UP_TRIES = 256, 3

Key = tuple[str, int]  # A metric's name and a step.
_FIELDS = Summary.__struct_fields__
_WAITING = (
    select(step_blocks.c.id, func.length(step_blocks.c.records), *step_blocks.c["low", "high"])
    .where(step_blocks.c.world_id == bindparam("world"), ~step_blocks.c.summed)
    .order_by(step_blocks.c.id)
)
_RECORDS = select(step_blocks.c.records).where(
    step_blocks.c.id.in_(bindparam("ids", expanding=True))
)
_MARK = (
    update(step_blocks)
    .where(step_blocks.c.id.in_(bindparam("ids", expanding=True)), ~step_blocks.c.summed)
    .values(summed=True)
)
_KNOWN = (
    select(metrics.c.name, metrics.c.step, *metrics.c[_FIELDS], partial_metrics.c.numbers)
    .outerjoin(
        partial_metrics,
        (partial_metrics.c.world_id == metrics.c.world_id)
        & (partial_metrics.c.name == metrics.c.name)
        & (partial_metrics.c.step == metrics.c.step),
    )
    .where(
        metrics.c.world_id == bindparam("world"),
        metrics.c.name.in_(bindparam("names", expanding=True)),
        metrics.c.step.in_(bindparam("steps", expanding=True)),
    )
)
_WORLD = select(worlds.c.size, worlds.c.metric_names).where(worlds.c.id == bindparam("world"))
_SAVE = f"""
WITH v(world_id, name, step, {", ".join(_FIELDS)}) AS ({{rows}})
INSERT INTO metrics (world_id, name, step, {", ".join(_FIELDS)}) SELECT * FROM v WHERE true
ON CONFLICT (world_id, name, step)
DO UPDATE SET {", ".join(f"{field} = excluded.{field}" for field in _FIELDS)}
"""
# One type for each column of `_SAVE`, so they must follow the order of `Summary`'s fields.
_SAVE_TYPES = (
    "int8 text int8 "  # world_id, name, step
    "float8 float8 float8 "  # low, second_low, band_low
    "float8 float8 float8 "  # high, second_high, band_high
    "int4 int4 "  # low_rank, high_rank
    "float8 float8 "  # median, mean
    "int4 int4 int4"  # finite, nan, infinite
)
_SAVE_PARTIAL = """
WITH v(world_id, name, step, at, numbers) AS ({rows})
INSERT INTO partial_metrics (world_id, name, step, at, numbers) SELECT * FROM v WHERE true
ON CONFLICT (world_id, name, step) DO UPDATE SET at = excluded.at, numbers = excluded.numbers
"""
_DROP_PARTIAL = """
WITH v(world_id, name, step) AS ({rows})
DELETE FROM partial_metrics WHERE (world_id, name, step) IN (SELECT * FROM v)
"""


class _Overtaken(Exception):
    """Another thread or replica has rolled up some of the same blocks first."""


def backlog(connection: Connection) -> dict[int, int]:
    """Return how many blocks wait for the rollup, by world id."""
    waiting = select(step_blocks.c.world_id, func.count()).where(~step_blocks.c.summed)
    found = connection.execute(waiting.group_by(step_blocks.c.world_id))
    return {row[0]: row[1] for row in found}


def waiting_in_job(connection: Connection, job_id: int) -> set[int]:
    """Return the ids of a job's worlds that have blocks waiting for the rollup."""
    waits = exists().where(step_blocks.c.world_id == worlds.c.id, ~step_blocks.c.summed)
    return set(connection.scalars(select(worlds.c.id).where(worlds.c.job_id == job_id, waits)))


def roll_up(database: Database, world_id: int) -> bool:
    """Roll up one batch of a world's oldest waiting blocks, and return whether more may wait."""
    try:
        return _roll_up_batch(database, world_id, _MAX_BLOCKS)
    except _Overtaken:
        return True


def catch_up(database: Database, world_id: int, world_size: int) -> None:
    """Roll up a world's waiting blocks for a reader who wants its newest steps, within a bound.

    It commits at most one small batch, and leaves out a world whose single step would not fit in
    one. Whoever overtakes it may have read before the newest blocks were stored, so it tries again.
    """
    if world_size > _CATCH_UP_BLOCKS * steps.RANKS_PER_BLOCK:
        return
    for _ in range(_CATCH_UP_TRIES):
        with suppress(_Overtaken):
            _roll_up_batch(database, world_id, _CATCH_UP_BLOCKS)
            return


def _roll_up_batch(database: Database, world_id: int, max_blocks: int) -> bool:
    """Roll up one batch, and return whether more may wait. Raise `_Overtaken` on a lost race."""
    with database.reading() as connection:
        ids, values, more = _waiting_values(connection, world_id, max_blocks)
        world = connection.execute(_WORLD, {"world": world_id}).first() if ids else None
        if world is None:
            return False
        names = msgspec.json.decode(world.metric_names)
        new_names = sorted({name for name, _ in values}.difference(names))[: MAX_NAMES - len(names)]
        admitted = {*names, *new_names}
        values = {key: each for key, each in values.items() if key[0] in admitted}
        known = _stored_summaries(connection, world_id, list(values))
    rows, partial, complete, now = [], [], [], time.time()
    for key, (ranks, numbers) in values.items():
        summary, earlier = known.get(key) or (Summary(), [])
        so_far = summary.add(ranks, numbers, earlier)
        rows.append((world_id, *key, *msgspec.structs.astuple(summary)))
        # The median needs the values until the last rank's is in. One or two values need no
        # row of their own, because the summary has them as its lowest and highest.
        if summary.count < world.size and len(so_far) > 2:
            partial.append((world_id, *key, now, msgspec.msgpack.encode(so_far)))
        elif earlier:
            complete.append((world_id, *key))
    with database.writing(Scope(worlds=[world_id])) as connection:
        if connection.execute(_MARK, {"ids": ids}).rowcount != len(ids):
            raise _Overtaken
        bulk.execute(connection, _SAVE, _SAVE_TYPES, rows)
        bulk.execute(connection, _SAVE_PARTIAL, "int8 text int8 float8 bytea", partial)
        bulk.execute(connection, _DROP_PARTIAL, "int8 text int8", complete)
        tiers.follow_changes(connection, world_id, values)
        if new_names:
            listed = msgspec.json.encode(sorted(admitted)).decode()
            connection.execute(
                update(worlds).where(worlds.c.id == world_id).values(metric_names=listed)
            )
    return more


def _waiting_values(
    connection: Connection, world_id: int, max_blocks: int
) -> tuple[list[int], dict[Key, tuple[list[int], list[Any]]], bool]:
    """Return the next batch's block ids, its ranks and values by key, and whether more may wait."""
    ids, more = _next_batch(connection, world_id, max_blocks)
    alike: steps.Records = defaultdict(list)
    for packed in connection.scalars(_RECORDS, {"ids": ids}).all() if ids else ():
        for names, records in steps.unpack(packed):
            alike[names] += records
    values: dict[Key, tuple[list[int], list[Any]]] = defaultdict(lambda: ([], []))
    for names, records in alike.items():
        records.sort(key=itemgetter(2))
        for step, same_step in groupby(records, itemgetter(2)):
            ranks, _, _, *columns = zip(*same_step, strict=True)
            for name, column in zip(names, columns, strict=True):
                all_ranks, numbers = values[name, step]
                all_ranks += ranks
                numbers += column
    return ids, values, more


def _next_batch(connection: Connection, world_id: int, max_blocks: int) -> tuple[list[int], bool]:
    """Return the ids of one batch of the oldest waiting blocks, and whether more may wait."""
    ids, size = [], 0
    spans: set[int] = set()
    rows = connection.execute(_WAITING.limit(max_blocks), {"world": world_id}).all()
    for number, length, low, high in rows:
        ids.append(number)
        spans.update(range(low // _SPAN, high // _SPAN + 1)[: _MAX_SPANS + 1])
        if (size := size + length) > _MAX_BYTES or len(spans) > _MAX_SPANS:
            return ids, True
    return ids, len(ids) == max_blocks


def _stored_summaries(
    connection: Connection, world_id: int, keys: list[Key]
) -> dict[Key, tuple[Summary, list[float]]]:
    """Return the stored summaries for `keys`, each with the values that are kept for its median."""
    names, numbers = list({name for name, _ in keys}), list({step for _, step in keys})
    return {
        (name, step): (Summary(*fields), msgspec.msgpack.decode(packed) if packed else [])
        for first in range(0, len(numbers), _STEPS_PER_QUERY)
        for name, step, *fields, packed in connection.execute(
            _KNOWN,
            {"world": world_id, "names": names, "steps": numbers[first : first + _STEPS_PER_QUERY]},
        )
    }
