"""Step metrics: each rank's own records, and their summary across ranks."""

from __future__ import annotations

from typing import Any

import msgspec
from sqlalchemy import BigInteger, Connection, case, cast, func, literal_column, select

from rankpulse.protocol import Step
from rankpulse.store.database import document, upsert
from rankpulse.store.schema import metrics, ranks, steps

MAX_POINTS = 600
MAX_SERIES = 64
# Postgres raises on overflow and underflow, so summaries stay far from both. Records are exact.
_LARGEST, _SMALLEST = 1e150, 1e-150


class Series(msgspec.Struct):
    """One metric. A point covers all ranks, and several steps when there are many."""

    name: str
    step: list[int] = []
    low: list[float | None] = []
    mean: list[float | None] = []
    high: list[float | None] = []
    nan: list[int] = []
    infinite: list[int] = []


def store(connection: Connection, records: list[tuple[int, int, Step]]) -> None:
    """`records` holds a world's id, a rank's id and a step."""
    unique = {(rank_id, step.index): (world_id, step) for world_id, rank_id, step in records}
    if not unique:
        return
    added = connection.execute(
        upsert(connection, steps)
        .on_conflict_do_nothing()
        .returning(steps.c.rank_id, steps.c.position),
        [
            {
                "rank_id": rank,
                "position": index,
                "step": step.step,
                "metrics": document(step.metrics),
            }
            for (rank, index), (_, step) in unique.items()
        ],
    )
    values: dict[tuple[int, str, int], list[float | str]] = {}
    for rank_id, position in added:
        world_id, step = unique[rank_id, position]
        for name, value in step.metrics.items():
            values.setdefault((world_id, name, step.step), []).append(value)
    if values:
        connection.execute(
            _merge(connection), [_summary(*key, each) for key, each in values.items()]
        )


def _summary(world_id: int, name: str, step: int, values: list[float | str]) -> dict[str, Any]:
    finite = [value for value in values if not isinstance(value, str)]
    mean = sum(min(max(value, -_LARGEST), _LARGEST) for value in finite) / max(len(finite), 1)
    return {
        "world_id": world_id,
        "name": name,
        "step": step,
        "low": min(finite, default=None),
        "high": max(finite, default=None),
        "mean": mean if abs(mean) > _SMALLEST else 0.0,
        "finite": len(finite),
        "nan": values.count("NaN"),
        "infinite": len(values) - len(finite) - values.count("NaN"),
    }


def _merge(connection: Connection) -> Any:
    statement = upsert(connection, metrics)
    old, new = metrics.c, statement.excluded
    weighted = (old.mean * old.finite + new.mean * new.finite) / (old.finite + new.finite)
    return statement.on_conflict_do_update(
        index_elements=["world_id", "name", "step"],
        set_={
            "low": case((new.low < old.low, new.low), else_=func.coalesce(old.low, new.low)),
            "high": case((new.high > old.high, new.high), else_=func.coalesce(old.high, new.high)),
            "mean": case((new.finite > 0, weighted), else_=old.mean),
            **{name: old[name] + new[name] for name in ("finite", "nan", "infinite")},
        },
    )


def series(connection: Connection, world_id: int) -> list[Series]:
    column, of_world = metrics.c, metrics.c.world_id == world_id
    spans = connection.execute(
        select(column.name, func.min(column.step), func.max(column.step))
        .where(of_world)
        .group_by(column.name)
        .order_by(column.name)
        .limit(MAX_SERIES)
    ).all()
    found = []
    for name, first, last in spans:
        width = literal_column(str((last - first) // MAX_POINTS + 1), BigInteger)
        points = connection.execute(
            select(
                func.min(column.step),
                func.min(column.low),
                func.avg(case((column.finite > 0, column.mean))),
                func.max(column.high),
                cast(func.sum(column.nan), BigInteger),
                cast(func.sum(column.infinite), BigInteger),
            )
            .where(of_world, column.name == name)
            .group_by(column.step // width)
            .order_by(func.min(column.step))
        )
        found.append(Series(name, *map(list, zip(*points, strict=True))))
    return found


def of_rank(connection: Connection, world_id: int, rank: int, after: int, limit: int) -> list[Step]:
    found = connection.execute(
        select(steps)
        .join(ranks)
        .where(ranks.c.world_id == world_id, ranks.c.rank == rank, steps.c.position > after)
        .order_by(steps.c.position)
        .limit(limit)
    )
    return [Step(row.position, row.step, msgspec.json.decode(row.metrics)) for row in found]
