"""Feeds the detectors a world's rolled-up steps, and stores their state and their findings."""

from __future__ import annotations

from typing import Any

import msgspec
from sqlalchemy import Connection, delete, insert, select, update

from rankpulse.diagnosis.curves.findings import Findings
from rankpulse.diagnosis.curves.pace import PaceDetector
from rankpulse.diagnosis.curves.spikes import Losses, SpikeDetector
from rankpulse.report.limits import LONGEST_INTERVAL
from rankpulse.store.sql.database import document
from rankpulse.store.sql.schema import detectors, metrics, worlds

_STEPS_AT_ONCE = 5000
# Seconds for which a step waits for ranks that gave the steps before it.
_PATIENCE = 1.5 * LONGEST_INTERVAL


class Cursor(msgspec.Struct):
    """How far one metric has been read."""

    step: int = -1
    ranks: int = 0  # How many ranks gave that step.
    # The first step that some ranks were missing from, and since when.
    held_step: int = -1
    held_at: float = 0


class Detectors(msgspec.Struct):
    """All that is kept of a world's curves between two readings."""

    spikes: SpikeDetector = msgspec.field(default_factory=SpikeDetector)
    pace: PaceDetector = msgspec.field(default_factory=PaceDetector)
    loss: Cursor = msgspec.field(default_factory=Cursor)
    step_time: Cursor = msgspec.field(default_factory=Cursor)


def load(connection: Connection, world_id: int) -> Detectors:
    stored = connection.scalar(select(detectors.c.state).where(detectors.c.world_id == world_id))
    return msgspec.json.decode(stored, type=Detectors) if stored else Detectors()


def advance(connection: Connection, world_id: int, found: Detectors, now: float) -> bool:
    """Give the detectors the steps that they have not had. Return whether anything changed."""
    before = document([found.loss, found.step_time])
    losses = _whole_steps(connection, world_id, "loss", found.loss, now)
    for row in losses:
        if row.finite:
            found.spikes.add(Losses(row.step, row.mean, row.high, row.second_high, row.high_rank))
    times = _whole_steps(connection, world_id, "step_time", found.step_time, now)
    for row in times:
        if row.finite:
            found.pace.add(row.step, row.mean)
    return document([found.loss, found.step_time]) != before


def save(connection: Connection, world_id: int, found: Detectors) -> None:
    connection.execute(delete(detectors).where(detectors.c.world_id == world_id))
    connection.execute(insert(detectors).values(world_id=world_id, state=document(found)))


def save_findings(connection: Connection, world_id: int, findings: Findings) -> None:
    """Store findings, and have the world diagnosed again even if it has ended."""
    values = {"findings": document(findings), "watched": True}
    connection.execute(update(worlds).where(worlds.c.id == world_id).values(values))


def latest(connection: Connection, name: str) -> dict[int, float]:
    """Return a metric's latest mean in each running job that has it, by the job's id.

    Of a job's worlds, the largest counts. The mean is NaN if any rank's value was not finite.
    """
    ours = metrics.c.world_id == worlds.c.id, metrics.c.name == name
    last = select(metrics.c.step).where(*ours).order_by(metrics.c.step.desc()).limit(1)
    query = (
        select(worlds.c.job_id, metrics.c.mean, metrics.c.nan + metrics.c.infinite)
        .where(*ours, metrics.c.step == last.correlate(worlds).scalar_subquery())
        .where(worlds.c.watched, worlds.c.state == "running")
        .order_by(worlds.c.attempt, worlds.c.size)
    )
    return {job: float("nan") if bad else mean for job, mean, bad in connection.execute(query)}


def _whole_steps(
    connection: Connection, world_id: int, name: str, cursor: Cursor, now: float
) -> list[Any]:
    """Return the rows after a cursor, up to the last that no rank is missing from, and move it.

    Not every rank need give a metric, so a step is whole if it has as many as those before it.
    """
    column = metrics.c
    count = (column.finite + column.nan + column.infinite).label("ranks")
    query = select(*column["step", "mean", "high", "second_high", "high_rank", "finite"], count)
    query = query.where(column.world_id == world_id, column.name == name, column.step > cursor.step)
    rows = list(connection.execute(query.order_by(column.step).limit(_STEPS_AT_ONCE)))
    whole = len(rows)
    while whole and rows[whole - 1].ranks < (cursor.ranks or rows[0].ranks):
        whole -= 1
    if whole < len(rows) < _STEPS_AT_ONCE:
        if cursor.held_step != rows[whole].step:
            cursor.held_step, cursor.held_at = rows[whole].step, now
        if now - cursor.held_at < _PATIENCE:
            del rows[whole:]
    if rows:
        # A step that a job records twice has more than the others.
        usual = min(row.ranks for row in rows[-2:])
        cursor.step, cursor.ranks = rows[-1].step, usual
    return rows
