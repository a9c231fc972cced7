"""Loads a world as a snapshot, and saves what its diagnosis found."""

from __future__ import annotations

from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Connection, select, update

from rankpulse.diagnosis.engine import Diagnosis
from rankpulse.diagnosis.readings import Group, Identity, State, Thread
from rankpulse.diagnosis.snapshot import History, Rank, World
from rankpulse.store import teams
from rankpulse.store.database import document
from rankpulse.store.schema import groups, jobs, ranks, worlds

_identity = msgspec.json.Decoder(Identity).decode
_state = msgspec.json.Decoder(State).decode
_threads = msgspec.json.Decoder(list[Thread]).decode
_group = msgspec.json.Decoder(Group).decode
# Of an attempt's worlds, the first state found here is the job's.
_PRECEDENCE = ("running", "failed", "lost", "cancelled", "finished")


class WorldRow(NamedTuple):
    id: int
    job_id: int
    attempt: int
    size: int
    state: str
    heard_at: float
    history: str
    stacks_asked_at: float
    role: str
    superseded: bool


def _rows(connection: Connection, condition: Any) -> list[WorldRow]:
    columns = [worlds.c[name] for name in WorldRow._fields[:-1]]
    query = select(*columns, worlds.c.attempt < jobs.c.attempt).join(jobs).where(condition)
    return [WorldRow._make(row) for row in connection.execute(query.order_by(worlds.c.id))]


def watched(connection: Connection) -> list[WorldRow]:
    return _rows(connection, worlds.c.watched)


def of_job(connection: Connection, job_id: int) -> list[WorldRow]:
    return _rows(connection, worlds.c.job_id == job_id)


def current(rows: list[WorldRow]) -> WorldRow:
    """The world to show when none is asked for: the latest attempt's largest, running if any is."""
    # Of worlds with roles, the trainers come first. Without roles, each replaces the one before.
    return max(
        rows, key=lambda r: (r.attempt, r.state == "running", r.size, -r.id if r.role else r.id)
    )


def snapshot(connection: Connection, row: WorldRow) -> World:
    found = connection.execute(
        select(
            ranks.c.rank,
            ranks.c.identity,
            ranks.c.state,
            ranks.c.seen_at,
            ranks.c.stacks,
            ranks.c.stacks_at,
        )
        .where(ranks.c.world_id == row.id)
        .order_by(ranks.c.rank)
    )
    stacks: dict[str, list[Thread]] = {}  # Most ranks of a stopped job have the same ones.
    members = {}
    for number, identity, state, seen_at, threads, stacks_at in found:
        if threads not in stacks:
            stacks[threads] = _threads(threads)
        members[number] = Rank(
            _identity(identity), _state(state), seen_at, stacks[threads], stacks_at
        )
    definitions = connection.scalars(select(groups.c.definition).where(groups.c.world_id == row.id))
    return World(
        size=row.size,
        ranks=members,
        groups={group.key: group for group in map(_group, definitions)},
        history=msgspec.json.decode(row.history, type=History),
        stacks_asked_at=row.stacks_asked_at,
    )


def save(connection: Connection, row: WorldRow, found: Diagnosis, rest: bool) -> None:
    """With `rest`, the world is left alone until a new report comes."""
    stepping = [rank.state for rank in found.world.ranks.values() if rank.state.step is not None]
    furthest = max(stepping, key=lambda state: state.step or 0, default=State())
    connection.execute(
        update(worlds)
        .where(worlds.c.id == row.id)
        .values(
            state=found.state,
            step=furthest.step,
            step_time=furthest.step_time,
            history=document(found.history),
            wants_operations=found.wants_operations,
            watched=worlds.c.heard_at > row.heard_at if rest else True,
        )
    )
    attempt = connection.execute(
        select(worlds).join(jobs).where(jobs.c.id == row.job_id, worlds.c.attempt == jobs.c.attempt)
    ).all()
    if not attempt:  # Its job has just been merged into another.
        return
    leader = teams.pacemaker(attempt)
    connection.execute(
        update(jobs)
        .where(jobs.c.id == row.job_id)
        .values(
            state=min((each.state for each in teams.deciding(attempt)), key=_PRECEDENCE.index),
            world_size=teams.rank_count(attempt),
            step=leader.step,
            step_time=leader.step_time,
            heard_at=max(each.heard_at for each in attempt),
        )
    )
