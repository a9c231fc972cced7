"""Reads and updates the rows of worlds.

A world is "watched" while the monitor must keep diagnosing it. Each commit of its reports sets that
flag, and the monitor clears it once the world has ended and its verdict is final.

`save_diagnosis` is a compare-and-swap. The monitor reads a world's row, diagnoses the world without
holding the write lock, and then saves. Meanwhile another replica may have saved a diagnosis, which
the slower one must not overwrite. The `history` column, which is the state that one diagnosis hands
to the next, serves as the row's version: the UPDATE matches only while its text is still the text
that was read. `revision` cannot serve, because every commit of reports raises it.
"""

from __future__ import annotations

from typing import NamedTuple

import msgspec
from sqlalchemy import ColumnElement, Connection, bindparam, exists, func, select, update

from rankpulse.diagnosis.result import Diagnosis
from rankpulse.diagnosis.snapshot import Rank
from rankpulse.store.sql import bulk
from rankpulse.store.sql.database import document
from rankpulse.store.sql.schema import incidents, jobs, ranks, worlds

# The attempt number of a hidden world: a standby process that was shown as a job until it proved
# to be the launcher of one. Real attempts count from 1.
SET_ASIDE = 0


class WorldRow(NamedTuple):
    """A world's columns, as the monitor and the routes need them."""

    id: int
    job_id: int
    attempt: int
    size: int
    state: str
    heard_at: float
    history: str  # A `History` as JSON.
    stacks_asked_at: float
    revision: int
    report_interval: float
    refused_at: float  # When its reports were last rate limited (429).
    resumed_at: float  # When they last came again after a break, if it is slowed.
    role: str
    findings: str  # `Findings` as JSON.
    superseded: bool  # Whether its job has a later attempt.


class Watched(msgspec.Struct, array_like=True):
    """The little that the monitor needs to know of a world to plan a round."""

    id: int
    job_id: int
    size: int
    state: str
    heard_at: float
    amiss_at: float  # When a report last showed a rank that stood still or had ended.
    interval: float


class Progress(NamedTuple):
    """The columns of a world from which its job's state, size and step are derived."""

    id: int
    role: str
    size: int
    state: str
    step_time: float | None
    heard_at: float
    step: int | None  # In the numbering of the whole run.


# The statements are built once, because the monitor runs them hundreds of times a second.
_ROWS = (
    select(*worlds.c[WorldRow._fields[:-1]], worlds.c.attempt < jobs.c.attempt)
    .join(jobs)
    .order_by(worlds.c.id)
)
_ONE = _ROWS.where(worlds.c.id == bindparam("world"))
_WATCHED = """
SELECT {join}('[' || id || ',' || job_id || ',' || size || ',"' || state || '",'
    || heard_at || ',' || amiss_at || ',' || report_interval || ']', ',')
FROM worlds WHERE watched = true
"""
_SAVE = (
    update(worlds)
    .where(worlds.c.id == bindparam("world"), worlds.c.history == bindparam("earlier"))
    # Ingest may also have merged its job into another, or set the world aside.
    .where(worlds.c.job_id == bindparam("job"), worlds.c.attempt == bindparam("in_attempt"))
    .values(watched=worlds.c.revision > bindparam("settled_revision"))
)
_RUN_STEP = worlds.c.step + worlds.c.step_offset
_LATEST_ATTEMPT = (
    select(*worlds.c[Progress._fields[:-1]], _RUN_STEP)
    .join(jobs)
    .where(jobs.c.id == bindparam("job"), worlds.c.attempt == jobs.c.attempt)
)
_ANY_HEALTHY = select(
    exists().where(
        worlds.c.job_id == bindparam("job"),
        worlds.c.state == "running",
        worlds.c.heard_at > bindparam("after"),
        ~worlds.c.standby,
        ~exists()
        .where(incidents.c.world_id == worlds.c.id, incidents.c.topic == "failure")
        .correlate(worlds),
    )
)
_RATE_LIMITED = """
WITH v(id, at) AS ({rows}) UPDATE worlds SET refused_at = v.at FROM v WHERE worlds.id = v.id
"""
_SLOWED = """
WITH v(id, seconds) AS ({rows}) UPDATE worlds SET report_interval = v.seconds FROM v
WHERE worlds.id = v.id AND worlds.report_interval < v.seconds
"""


def get(connection: Connection, world_id: int) -> WorldRow | None:
    """Return a world's row, or None if there is no such world."""
    row = connection.execute(_ONE, {"world": world_id}).first()
    return WorldRow._make(row) if row else None


def amiss_at(connection: Connection, world_id: int) -> float:
    """Return a world's `Watched.amiss_at`, or 0 if there is no such world."""
    return connection.scalar(select(worlds.c.amiss_at).where(worlds.c.id == world_id)) or 0.0


def watched(connection: Connection) -> list[Watched]:
    """Return the worlds that the monitor must diagnose, oldest first."""
    found = msgspec.json.decode(bulk.gather(connection, _WATCHED), type=list[Watched])
    return sorted(found, key=lambda each: each.id)


def slow_down(connection: Connection, intervals: dict[int, float]) -> None:
    """Have some worlds, by id, report no more often than at these intervals."""
    bulk.execute(connection, _SLOWED, "int8 float8", list(intervals.items()))


def longest_intervals(connection: Connection, job_ids: list[int]) -> dict[int, float]:
    """Return the longest report interval among each job's running worlds, by job id."""
    longest = select(worlds.c.job_id, func.max(worlds.c.report_interval)).group_by(worlds.c.job_id)
    running = worlds.c.job_id.in_(job_ids), worlds.c.state == "running"
    return {row[0]: row[1] for row in connection.execute(longest.where(*running))}


def of_job(connection: Connection, job_id: int) -> list[WorldRow]:
    """Return the worlds of all of a job's attempts, oldest first."""
    found = connection.execute(_ROWS.where(worlds.c.job_id == job_id))
    return [WorldRow._make(row) for row in found]


def of_latest_attempt(connection: Connection, job_id: int) -> list[Progress]:
    """Return the progress of each world in a job's latest attempt."""
    return [Progress._make(row) for row in connection.execute(_LATEST_ATTEMPT, {"job": job_id})]


def step_and_offset(connection: Connection, world_id: int) -> tuple[int | None, int]:
    """Return a world's step, and what must be added to its steps to give the run's."""
    query = select(worlds.c.step, worlds.c.step_offset).where(worlds.c.id == world_id)
    step, offset = connection.execute(query).one()
    return step, offset


def in_attempts_through(row: WorldRow) -> ColumnElement[bool]:
    """Return the SQL condition that a world is of this one's attempt or an earlier one."""
    return worlds.c.attempt <= row.attempt


def ended_before(row: WorldRow) -> ColumnElement[bool]:
    """Return the SQL condition that a world of the same job is one that this can resume from."""
    broke = (worlds.c.role == row.role) & worlds.c.state.in_(["failed", "lost", "cancelled"])
    return (worlds.c.attempt < row.attempt) | ((worlds.c.id < row.id) & broke)


def step_before(connection: Connection, row: WorldRow) -> int:
    """Return the run's step at the end of the last earlier world that took one, or 0."""
    earlier = worlds.c.job_id == row.job_id, ended_before(row)
    query = select(_RUN_STEP).where(*earlier, worlds.c.role == row.role, _RUN_STEP.is_not(None))
    return connection.scalar(query.order_by(worlds.c.id.desc()).limit(1)) or 0


def set_step_offset(connection: Connection, world_id: int, offset: int) -> None:
    connection.execute(update(worlds).where(worlds.c.id == world_id).values(step_offset=offset))


def any_healthy(connection: Connection, job_id: int, heard_after: float) -> bool:
    """Whether any attempt of a job has a world that runs, reports and has never had a failure."""
    return bool(connection.scalar(_ANY_HEALTHY, {"job": job_id, "after": heard_after}))


def heard_since(connection: Connection, since: float) -> list[int]:
    """Return the ids of the worlds that have reported since a time."""
    return list(connection.scalars(select(worlds.c.id).where(worlds.c.heard_at >= since)))


def others_heard_at(connection: Connection, job_id: int) -> float:
    """Return when a watched world of any other real job last reported, or 0 if there is none."""
    others = worlds.c.watched, worlds.c.job_id != job_id, ~jobs.c.simulated
    return connection.scalar(select(func.max(worlds.c.heard_at)).join(jobs).where(*others)) or 0


def ask_for_stacks(connection: Connection, world_id: int, now: float) -> None:
    """Make receipts ask each of a world's ranks for its stacks."""
    connection.execute(update(worlds).where(worlds.c.id == world_id).values(stacks_asked_at=now))


def mark_rate_limited(connection: Connection, times: dict[int, float]) -> None:
    """Store when each world, by id, was last answered with 429."""
    bulk.execute(connection, _RATE_LIMITED, "int8 float8", list(times.items()))


def mark_incomplete_rate_limited(connection: Connection, at: float) -> None:
    """Mark each running world that still lacks ranks as rate limited.

    A new process that was answered with 429 may be one of the missing ranks.
    """
    rank_count = select(func.count()).where(ranks.c.world_id == worlds.c.id).scalar_subquery()
    incomplete = worlds.c.watched, worlds.c.state == "running", worlds.c.size > rank_count
    connection.execute(update(worlds).where(*incomplete).values(refused_at=at))


def save_diagnosis(
    connection: Connection,
    row: WorldRow,
    found: Diagnosis,
    furthest: Rank | None,
    interval: float,
    settled: bool,
) -> bool:
    """Save a diagnosis unless `row` is out of date, and return whether it was saved.

    The world takes its step from the rank `furthest`. A `settled` world is no longer watched,
    unless a report has arrived since `row` was read.
    """
    values = {
        "state": found.state,
        "step": furthest.state.step if furthest else None,
        "step_time": furthest.state.step_time if furthest else None,
        "history": document(found.history),
        "wants_operations": found.wants_operations,
        "report_interval": interval,
    }
    if furthest and (stepping := furthest.state.stepping):
        values["first_step"] = stepping.first
        values["first_step_at"] = furthest.seen_at - stepping.first_ago
        values["last_step_at"] = furthest.seen_at - stepping.last_ago
    conditions = {
        "world": row.id,
        "earlier": row.history,
        "job": row.job_id,
        "in_attempt": row.attempt,
        "settled_revision": row.revision if settled else -1,
    }
    return bool(connection.execute(_SAVE, values | conditions).rowcount)
