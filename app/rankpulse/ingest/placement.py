"""Gives a process that reports for the first time its rank and world.

A world has no id that all its ranks know. They share only a rendezvous address and a size, and
later runs reuse both. So the candidates are the recent worlds of that size at that address, and the
process joins the likeliest one that lacks its rank and was still alive when the process started. If
there is none, the process starts a new world, which `attempts` puts into a job.

Several processes can claim one rank without being different runs, because a launcher's variables
are inherited: a script that wraps the training process, or a helper that the same shell script
runs. The training process takes the rank over from those, and they are not shown. The process that
has a rank's row is called its holder.
"""

from __future__ import annotations

from typing import Any

import msgspec
from sqlalchemy import Connection, bindparam, insert, select, union, update

from rankpulse.ingest import attempts, runs, standby
from rankpulse.report.schema import Identity, State
from rankpulse.store.sql.database import document, upsert
from rankpulse.store.sql.schema import aliases, jobs, ranks, worlds

# A process that starts this many seconds after a running world was last heard is of a later run.
_STALE_SECONDS = 10.0
_MAX_CANDIDATES = 8  # How many of the latest worlds at an address are considered.
# The statements are built once, because building one costs more than running it.
# An alias never matches an alias: unrelated hosts share private addresses, such as Docker's.
_AT_ADDRESS = union(
    select(worlds.c.id).where(worlds.c.rendezvous.in_(bindparam("spellings", expanding=True))),
    select(aliases.c.world_id).where(aliases.c.rendezvous == bindparam("rendezvous")),
)
_CANDIDATES = (
    select(
        worlds.c.id, worlds.c.job_id, worlds.c.state, worlds.c.heard_at, jobs.c.name, jobs.c.owner
    )
    .join(jobs)
    .where(worlds.c.id.in_(_AT_ADDRESS), worlds.c.size == bindparam("size"))
    .order_by(worlds.c.id.desc())
    .limit(_MAX_CANDIDATES)
)
_HOLDER = select(ranks).where(
    ranks.c.world_id == bindparam("world"), ranks.c.rank == bindparam("rank")
)
_NEW_RANK = insert(ranks).returning(ranks.c.id)


class NeedsAllLocked(Exception):
    """A process must be placed, which may change any job, and only some are locked."""


def place(
    connection: Connection,
    process: str,
    identity: Identity,
    state: State,
    started_at: float,
    seen_at: float,
    listening_since: float,
    all_locked: bool,
) -> tuple[int, int] | None:
    """Store a new process as a rank. Return the ids of its row and world, or None to hide it.

    Hiding it writes nothing. All else raises `NeedsAllLocked`, unless the jobs are `all_locked`.
    """

    def before_writing() -> None:
        if not all_locked:
            raise NeedsAllLocked

    job = attempts.job_of(connection, identity)
    if identity.world.standby and (
        not standby.is_a_job(identity, state, seen_at - started_at)
        or (job and attempts.has_ranks(connection, job))
    ):
        return None
    world_id = None
    for world in _candidates(connection, identity, job):
        holder = connection.execute(_HOLDER, {"world": world.id, "rank": identity.rank}).first()
        if holder is None and started_at <= _alive_until(world, listening_since):
            before_writing()
            attempts.join(connection, identity, job, world.job_id)
            world_id = world.id
            break
        if holder is None:
            continue
        held_by = msgspec.json.decode(holder.identity, type=Identity)
        if _wraps(identity, held_by):
            return None
        if _is_replaced(held_by, msgspec.json.decode(holder.state, type=State), identity):
            before_writing()
            handover = update(ranks).values(process=process, clock=-1)
            connection.execute(handover.where(ranks.c.id == holder.id))
            if identity.rank == 0:
                attempts.describe(connection, world.job_id, identity)
            return holder.id, world.id
        if state.stage == "starting" and _share_a_script(held_by, identity):
            return None  # A helper beside the rank, unless it goes on to join a world.
    if world_id is None:  # Each candidate has this rank already, or had fallen silent.
        before_writing()
        is_new = job is None or (job.attempt == 1 and not attempts.has_ranks(connection, job))
        if is_new and (
            earlier := runs.earlier_job(
                connection, identity, job and job.id, seen_at, listening_since
            )
        ):
            job = attempts.carry_on(connection, identity, job, earlier)
        world_id = attempts.new_world(connection, identity, job, started_at, seen_at)
    if identity.world.aliases:
        rows = [{"world_id": world_id, "rendezvous": each} for each in identity.world.aliases]
        connection.execute(upsert(connection, aliases).on_conflict_do_nothing(), rows)
    rank = connection.execute(
        _NEW_RANK,
        {
            "world_id": world_id,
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
    return rank.scalar_one(), world_id


def _candidates(connection: Connection, identity: Identity, job: Any) -> list[Any]:
    """Return each job's latest world of this address and size, the likeliest first.

    That is the world of the process's own job, and then those of jobs with the same name and owner.
    """
    world = identity.world
    spellings = [world.rendezvous, *world.aliases]
    sought = {"spellings": spellings, "rendezvous": world.rendezvous, "size": world.size}
    latest: dict[int, Any] = {}
    for row in connection.execute(_CANDIDATES, sought):
        latest.setdefault(row.job_id, row)
        if job and row.job_id == job.id:
            break  # A launch never goes back to a world older than its own.
    described = identity.job.name, identity.job.owner
    return sorted(
        latest.values(),
        key=lambda row: (not job or row.job_id != job.id, (row.name, row.owner) != described),
    )


def _alive_until(world: Any, listening_since: float) -> float:
    """Return the latest time at which a process can have started and still be of this world."""
    running = world.state == "running"
    return float(
        max(world.heard_at, listening_since) + _STALE_SECONDS if running else world.heard_at
    )


def _is_replaced(holder: Identity, state: State, newcomer: Identity) -> bool:
    """Whether a rank's holder only wraps the newcomer, or ran before it in the same script."""
    ran_before = state.exit is not None and state.step is None and _share_a_script(holder, newcomer)
    return state.stage == "starting" and (ran_before or _wraps(holder, newcomer))


def _share_a_script(one: Identity, other: Identity) -> bool:
    """Whether one wrapper script started both processes."""
    return one.wrapper_script is not None and one.wrapper_script == other.wrapper_script


def _wraps(outer: Identity, inner: Identity) -> bool:
    """Whether `outer` is a script that a launcher started, and `inner` the rank that it runs."""
    return (outer.host, outer.pid) == (inner.host, inner.wrapper_pid)
