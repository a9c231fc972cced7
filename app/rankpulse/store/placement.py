"""Gives a process that reports for the first time its rank, world, attempt and job."""

from __future__ import annotations

from typing import Any

import msgspec
from sqlalchemy import Connection, bindparam, insert, select, update

from rankpulse.diagnosis.readings import Identity, State
from rankpulse.store.database import document
from rankpulse.store.schema import jobs, launches, ranks, worlds

# A process that starts this long after a world was last heard belongs to a later run.
_STALE_SECONDS = 10.0
# Built once: thousands of ranks arrive together, and building costs more than running.
_LATEST_WORLD = (
    select(worlds.c.id, worlds.c.job_id, worlds.c.state, worlds.c.heard_at)
    .where(worlds.c.rendezvous == bindparam("rendezvous"), worlds.c.size == bindparam("size"))
    .order_by(worlds.c.id.desc())
    .limit(1)
)
_HOLDER = select(ranks).where(
    ranks.c.world_id == bindparam("world"), ranks.c.rank == bindparam("rank")
)
_LAUNCHED = (
    select(jobs.c.id, jobs.c.attempt).join(launches).where(launches.c.launch == bindparam("launch"))
)
_NEW_RANK = insert(ranks).returning(ranks.c.id)


def place(
    connection: Connection,
    process: str,
    identity: Identity,
    started_at: float,
    seen_at: float,
    listening_since: float,
) -> tuple[int, int] | None:
    """Return the ids of its rank and world, or None if a later process holds its seat."""
    sought = {"rendezvous": identity.world.rendezvous, "size": identity.world.size}
    world: Any = connection.execute(_LATEST_WORLD, sought).first()
    if world is not None:
        holder = connection.execute(_HOLDER, {"world": world.id, "rank": identity.rank}).first()
        if holder is not None:
            held_by = msgspec.json.decode(holder.identity, type=Identity)
            if _wraps(identity, held_by):
                return None
            stage = msgspec.json.decode(holder.state, type=State).stage
            if _wraps(held_by, identity) and stage == "starting":
                handover = update(ranks).values(process=process, clock=-1)
                connection.execute(handover.where(ranks.c.id == holder.id))
                return holder.id, world.id
        # Runs reuse addresses. A taken seat, or a world that had fallen silent, means a new run.
        alive_until = world.heard_at
        if world.state == "running":
            alive_until = max(alive_until, listening_since) + _STALE_SECONDS
        if holder is not None or started_at > alive_until:
            world = None
    if world is None:
        world = _new_world(connection, identity, started_at, seen_at)
    if _job_of(connection, identity) is None:
        connection.execute(insert(launches).values(launch=identity.job.launch, job_id=world.job_id))
    rank = connection.execute(
        _NEW_RANK,
        {
            "world_id": world.id,
            "rank": identity.rank,
            "host": identity.host,
            "process": process,
            "started_at": started_at,
            "seen_at": seen_at,
            "clock": -1,
            "identity": document(identity),
            "state": "{}",
            "stacks": "[]",
        },
    )
    return rank.scalar_one(), world.id


def _wraps(outer: Identity, inner: Identity) -> bool:
    """Whether `outer` is a script that a launcher started, and `inner` the rank that it runs."""
    return (outer.host, outer.pid) == (inner.host, inner.wrapper_pid)


def _job_of(connection: Connection, identity: Identity) -> Any:
    return connection.execute(_LAUNCHED, {"launch": identity.job.launch}).first()


def _new_world(
    connection: Connection, identity: Identity, started_at: float, seen_at: float
) -> Any:
    job, world = _job_of(connection, identity), identity.world
    if job is None:
        created = insert(jobs).values(
            name=identity.job.name,
            owner=identity.job.owner,
            simulated=identity.job.simulated,
            scheduler_id=identity.job.scheduler_id,
            labels=document(identity.job.labels),
            state="running",
            attempt=1,
            world_size=world.size,
            started_at=started_at,
            heard_at=seen_at,
        )
        job_id, attempt = connection.execute(created.returning(jobs.c.id)).scalar_one(), 1
    else:
        siblings = connection.execute(
            select(worlds).where(worlds.c.job_id == job.id, worlds.c.attempt == job.attempt)
        ).all()
        restarted = (
            world.restarts_job
            or any(sibling.rendezvous == world.rendezvous for sibling in siblings)
            or all(sibling.state in ("failed", "cancelled") for sibling in siblings)
        )
        job_id, attempt = job.id, job.attempt + restarted
        connection.execute(
            update(jobs).where(jobs.c.id == job_id).values(attempt=attempt, state="running")
        )
        if restarted:  # Looked at once more, to close the incidents of the attempt before.
            before = worlds.c.id.in_([sibling.id for sibling in siblings])
            connection.execute(update(worlds).where(before).values(watched=True))
    created = insert(worlds).values(
        job_id=job_id,
        attempt=attempt,
        rendezvous=world.rendezvous,
        size=world.size,
        role=world.role,
        state="running",
        heard_at=seen_at,
        watched=True,
        wants_operations=False,
        history="{}",
    )
    return connection.execute(created.returning(worlds)).one()
