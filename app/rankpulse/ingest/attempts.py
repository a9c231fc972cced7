"""Decides which job and attempt a world belongs to, and merges a job that arrived in parts.

Every process names its launch, and a launch belongs to one job. A new world of an unknown launch
starts a job, unless `runs` finds that the launch carries an earlier job on. A new world of a known
launch goes into that job, and `_restarts` decides whether it begins the next attempt or belongs to
the current one.

The hosts of one job may have different launches. These become one job when their ranks meet in a
world. A launch may by then have been shown as a job of its own, and `join` merges the two.

In this module and in `placement`, `job` is the row that `job_of` returns: the `id` and `attempt` of
the job of the process's launch, or None if the launch is new.
"""

from __future__ import annotations

from typing import Any

from sqlalchemy import Connection, bindparam, delete, func, insert, select, update

from rankpulse.ingest.runs import EarlierJob
from rankpulse.report.schema import Identity
from rankpulse.report.vocabulary import DRIVER, RAY_TRAIN_WORKER
from rankpulse.store import accounts, search
from rankpulse.store.sql.database import document
from rankpulse.store.sql.schema import alerts, incidents, jobs, launches, worlds
from rankpulse.store.world.worlds import SET_ASIDE

_LAUNCHED = (
    select(jobs.c.id, jobs.c.attempt).join(launches).where(launches.c.launch == bindparam("launch"))
)


def job_of(connection: Connection, identity: Identity) -> Any:
    """Return the `id` and `attempt` of a launch's job, or None if the launch is new."""
    return connection.execute(_LAUNCHED, {"launch": identity.job.launch}).first()


def has_ranks(connection: Connection, job: Any) -> bool:
    """Whether a job's current attempt has a world that is more than a standby process."""
    real = select(worlds.c.id).where(*_in_current_attempt(job), ~worlds.c.standby)
    return connection.execute(real.limit(1)).first() is not None


def carry_on(connection: Connection, identity: Identity, job: Any, earlier: EarlierJob) -> Any:
    """Make a new launch part of the job that `runs.earlier_job` found, and return that job.

    So far the launch has no `job`, or one that is only its standby.
    """
    if job is None:
        connection.execute(insert(launches).values(launch=identity.job.launch, job_id=earlier.id))
    else:
        _set_aside(connection, job)
        _merge(connection, job.id, into=earlier.id)
    describe(connection, earlier.id, identity)
    if not earlier.is_starting:
        _begin_next_attempt(connection, earlier)
    return job_of(connection, identity)


def new_world(
    connection: Connection, identity: Identity, job: Any, started_at: float, seen_at: float
) -> int:
    """Store the world that a process names, and a job for it if need be. Return the world's id."""
    world = identity.world
    if job is None:
        created = insert(jobs).values(
            **_description(identity),
            state="running",
            attempt=1,
            world_size=world.size,
            started_at=started_at,
            heard_at=seen_at,
        )
        job_id, attempt = connection.execute(created.returning(jobs.c.id)).scalar_one(), 1
        connection.execute(insert(launches).values(launch=identity.job.launch, job_id=job_id))
    else:
        took_over = not world.standby and _set_aside(connection, job)
        if took_over or world.role == DRIVER:  # An actor knows neither the script nor its owner.
            describe(connection, job.id, identity)
        job_id, attempt = job.id, _attempt_for_new_world(connection, identity, job)
    created = insert(worlds).values(
        job_id=job_id,
        attempt=attempt,
        rendezvous=world.rendezvous,
        size=world.size,
        role=world.role,
        standby=world.standby is not None,
        state="running",
        started_at=started_at,
        heard_at=seen_at,
        watched=True,
        wants_operations=False,
        history="{}",
    )
    return int(connection.execute(created.returning(worlds.c.id)).scalar_one())


def join(connection: Connection, identity: Identity, job: Any, host_job_id: int) -> None:
    """Make a process's launch and `host_job_id` one job, as the process enters that job's world."""
    if job is None:
        connection.execute(insert(launches).values(launch=identity.job.launch, job_id=host_job_id))
    elif job.id == host_job_id:
        return
    elif not has_ranks(connection, job):
        _set_aside(connection, job)
        host_attempt = connection.scalar(select(jobs.c.attempt).where(jobs.c.id == host_job_id))
        if job.attempt > 1 == host_attempt:  # This launch's standby has carried a run on.
            shown = worlds.c.job_id == host_job_id, worlds.c.attempt != SET_ASIDE
            connection.execute(update(worlds).where(*shown).values(attempt=job.attempt))
            _merge(connection, host_job_id, into=job.id)
        else:
            _merge(connection, job.id, into=host_job_id)
    elif identity.world.restarts_job:
        # A replacement node has a launch of its own. If it was the first to report a restart, its
        # world became a new job, which is really the next attempt of this rank's job.
        its_worlds = worlds.c.job_id == host_job_id, ~worlds.c.standby
        if len(connection.execute(select(worlds.c.id).where(*its_worlds).limit(2)).all()) == 1:
            attempt = _attempt_for_new_world(connection, identity, job)
            connection.execute(update(worlds).where(*its_worlds).values(attempt=attempt))
            _merge(connection, host_job_id, into=job.id)


def describe(connection: Connection, job_id: int, identity: Identity) -> None:
    """Name a job after a process that knows it better than the one that reported first."""
    described = _description(identity)
    connection.execute(update(jobs).where(jobs.c.id == job_id).values(described))
    copied = {name: described[name] for name in ("owner", "scheduler_id", "labels")}
    going_on = incidents.c.resolved_at.is_(None), incidents.c.ended_at.is_(None)
    connection.execute(
        update(incidents).where(incidents.c.job_id == job_id, *going_on).values(copied)
    )


def _description(identity: Identity) -> dict[str, Any]:
    """Return the columns of a job that come from a process's identity."""
    job = identity.job
    return {
        "name": job.name,
        "owner": job.owner,
        "simulated": job.simulated,
        "scheduler_id": job.scheduler_id,
        "labels": document(job.labels),
        "words": search.words_of(job.name, job.owner, job.scheduler_id, job.labels),
        "alert_to": job.alert_to,
        "slack_member": job.slack_member,
        "run": job.run.key if job.run else "",
        "command": job.run.command if job.run else "",
        "incarnation": job.run.incarnation if job.run else "",
    }


def _in_current_attempt(job: Any) -> tuple[Any, Any]:
    """Return the SQL conditions that a world is of a job's current attempt."""
    return worlds.c.job_id == job.id, worlds.c.attempt == job.attempt


def _begin_next_attempt(connection: Connection, job: Any) -> None:
    # The monitor must look at the old worlds again, to close their incidents.
    connection.execute(update(worlds).where(*_in_current_attempt(job)).values(watched=True))
    connection.execute(update(jobs).where(jobs.c.id == job.id).values(attempt=job.attempt + 1))


def _attempt_for_new_world(connection: Connection, identity: Identity, job: Any) -> int:
    """Mark the job as running, begin its next attempt on a restart, and return the attempt."""
    current = _in_current_attempt(job)
    found = select(worlds.c.rendezvous, worlds.c.state, worlds.c.role).where(*current)
    siblings = list(connection.execute(found.order_by(worlds.c.id)))
    keeps_driver = _replaces_workers(identity, siblings)
    if restarted := keeps_driver or _restarts(identity, siblings):
        _begin_next_attempt(connection, job)
    if keeps_driver:
        drivers = update(worlds).where(*current, worlds.c.role == DRIVER)
        connection.execute(drivers.values(attempt=job.attempt + 1))
    connection.execute(update(jobs).where(jobs.c.id == job.id).values(state="running"))
    return int(job.attempt + restarted)


def _replaces_workers(identity: Identity, siblings: list[Any]) -> bool:
    """Whether Ray Train has restarted its failed workers, and nothing runs but the driver."""
    others = [sibling for sibling in siblings if sibling.role != DRIVER]
    return (
        bool(others)
        and identity.world.role == others[-1].role == RAY_TRAIN_WORKER
        and others[-1].state in ("failed", "lost")
        and all(sibling.state != "running" for sibling in others)
    )


def _restarts(identity: Identity, siblings: list[Any]) -> bool:
    """Whether a new world begins a new attempt, given the worlds of the current one.

    Without a driver, it does if its launcher says so, if it reuses a rendezvous address, or if
    every world so far has failed or been cancelled.
    """
    world = identity.world
    if drivers := [sibling for sibling in siblings if sibling.role == DRIVER]:
        # A driver may replace its actors as it likes. Only its own end ends the attempt.
        return world.role == DRIVER or (world.restarts_job and drivers[-1].state != "running")
    return bool(siblings) and (
        world.restarts_job
        or any(sibling.rendezvous == world.rendezvous for sibling in siblings)
        or all(sibling.state in ("failed", "cancelled") for sibling in siblings)
    )


def _set_aside(connection: Connection, job: Any) -> bool:
    """Hide the standby worlds of a job's current attempt, and return whether it had any.

    They are not deleted, because their processes go on reporting.
    """
    shown = *_in_current_attempt(job), worlds.c.standby
    hidden = connection.execute(
        update(worlds).where(*shown).values(attempt=SET_ASIDE, watched=True)
    )
    return hidden.rowcount > 0


def _merge(connection: Connection, job_id: int, into: int) -> None:
    """Move a job's worlds, launches, incidents, alerts and mute `into` another, and delete it."""
    both = jobs.c.id.in_([job_id, into])
    muted_until = connection.scalar(select(func.max(jobs.c.muted_until)).where(both))
    connection.execute(update(jobs).where(both).values(muted_until=muted_until))
    for table in (worlds, launches, incidents, alerts):
        connection.execute(update(table).where(table.c.job_id == job_id).values(job_id=into))
    accounts.empty(connection, job_id)
    connection.execute(delete(jobs).where(jobs.c.id == job_id))
