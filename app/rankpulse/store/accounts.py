"""Stores each job's periods, and adds them up across jobs. Both outlive the job."""

from __future__ import annotations

import time
from collections.abc import Sequence, Set
from typing import Any, Literal, get_args

import msgspec
from sqlalchemy import Connection, case, delete, func, insert, or_, select, true, union_all, update

from rankpulse.store.jobs import Job
from rankpulse.store.sql.database import document, upsert
from rankpulse.store.sql.schema import accounts, incidents, jobs, periods

Activity = Literal[
    "training", "startup", "checkpoint", "evaluation", "stalled", "redone", "down", "other"
]
ACTIVITIES: tuple[Activity, ...] = get_args(Activity)
_WASTED = ("stalled", "redone", "down")
# An account is drawn up again after a twentieth of its job's age, but within these seconds.
_SOONEST, _LATEST, _AGE_SHARE = 5.0, 300.0, 20
_SETTLED_AFTER = 60.0  # A job's incidents can change for this long after its last report.


class Period(msgspec.Struct):
    """A time in which a job did one thing."""

    began_at: float
    ended_at: float
    activity: Activity
    attempt: int
    devices: int  # Those that it held, or that it would have used had it not been down.
    incident_id: int | None  # The one that the time was lost to.

    @property
    def seconds(self) -> float:
        return self.ended_at - self.began_at

    @property
    def gpu_hours(self) -> float:
        return self.seconds * self.devices / 3600

    @property
    def is_used(self) -> bool:
        return self.activity != "down"

    @property
    def is_lost(self) -> bool:
        return is_lost(self.activity, self.incident_id)


class Account(msgspec.Struct):
    """What is kept of a job beside its periods."""

    id: int
    name: str
    owner: str
    labels: dict[str, str]
    hosts: dict[int, dict[str, int]]  # By attempt, each host's number of devices.


def due(connection: Connection, now: float) -> list[int]:
    """Return the ids of the jobs whose account is missing or out of date, ended jobs first."""
    age = now - accounts.c.drawn_up_at
    may_differ = (accounts.c.through < jobs.c.heard_at) | (
        accounts.c.drawn_up_at < jobs.c.heard_at + _SETTLED_AFTER
    )
    is_time = or_(
        age > _LATEST, age * _AGE_SHARE > now - jobs.c.started_at, jobs.c.state != "running"
    )
    query = (
        select(jobs.c.id)
        .outerjoin(accounts, accounts.c.id == jobs.c.id)
        .where(accounts.c.id.is_(None) | (may_differ & is_time & (age > _SOONEST)))
        .order_by(
            jobs.c.state == "running", func.coalesce(accounts.c.drawn_up_at, 0), jobs.c.id.desc()
        )
    )
    return list(connection.scalars(query))


def periods_of(connection: Connection, job_id: int) -> list[Period]:
    """Return a job's stored periods, in order."""
    query = select(*periods.c[Period.__struct_fields__]).where(periods.c.account_id == job_id)
    return [Period(*row) for row in connection.execute(query.order_by(periods.c.began_at))]


def save(
    connection: Connection,
    job: Job,
    hosts: dict[int, dict[str, int]],
    kept_until: float,
    added: Sequence[Period],
    now: float,
) -> None:
    """Store a job's account. Its periods from `kept_until` on are replaced by `added`."""
    if connection.scalar(select(jobs.c.id).where(jobs.c.id == job.id)) is None:
        return  # It has just been merged into another.
    values = {
        "name": job.name,
        "owner": job.owner,
        "labels": document(job.labels),
        "simulated": job.simulated,
        "through": job.heard_at,
        "drawn_up_at": now,
        "hosts": document(hosts),
        "changed_at": time.time(),  # An upsert does not set it by itself.
    }
    row = upsert(connection, accounts).values(id=job.id, **values)
    connection.execute(row.on_conflict_do_update(index_elements=["id"], set_=values))
    outdated = periods.c.account_id == job.id, periods.c.began_at >= kept_until
    connection.execute(delete(periods).where(*outdated))
    if rows := [{"account_id": job.id, **msgspec.structs.asdict(each)} for each in added]:
        connection.execute(insert(periods), rows)


def empty(connection: Connection, job_id: int) -> None:
    """Remove the periods of a job that has been merged into another, which takes them over.

    Its account stays, so that kept totals see that it has changed.
    """
    connection.execute(delete(periods).where(periods.c.account_id == job_id))
    its = update(accounts).where(accounts.c.id == job_id)
    connection.execute(its.values(changed_at=time.time()))


def changed(connection: Connection, changed_since: float, old_end: float, end: float) -> set[int]:
    """Return the ids of the accounts whose totals may be out of date.

    They or their incidents have changed, or they ran between the period's old and new end.
    """
    queries = (
        select(accounts.c.id).where(accounts.c.changed_at >= changed_since),
        select(incidents.c.job_id).where(incidents.c.changed_at >= changed_since),
        select(periods.c.account_id).where(*_between(old_end, end)),
    )
    return set(connection.scalars(union_all(*queries)))


def totals(
    connection: Connection, since: float, until: float, simulated: bool, ids: Set[int] | None = None
) -> list[Any]:
    """Add up the `device_seconds` between two times, of the accounts with `ids` or of all.

    There is a row for each `account_id`, `attempt`, `activity` and `incident_id`. It has these,
    the incident's `kind`, when its first period began, and the sum, in that order.
    """
    by = [*periods.c["account_id", "attempt", "activity", "incident_id"], incidents.c.kind]
    query = (
        select(*by, func.min(periods.c.began_at), _device_seconds(since, until))
        .select_from(periods.join(accounts))
        .outerjoin(incidents, incidents.c.id == periods.c.incident_id)
        .where(*_between(since, until), accounts.c.simulated == simulated, periods.c.devices > 0)
        .where(true() if ids is None else periods.c.account_id.in_(ids))
    )
    return list(connection.execute(query.group_by(*by)).all())


def hours_lost(connection: Connection, since: float, until: float) -> dict[bool, float]:
    """Return the GPU-hours that were lost between two times, by whether the jobs are simulated."""
    lost = periods.c.activity.in_(_WASTED) | periods.c.incident_id.is_not(None)
    query = select(accounts.c.simulated, _device_seconds(since, until)).join_from(periods, accounts)
    found = connection.execute(
        query.where(*_between(since, until), lost).group_by(accounts.c.simulated)
    )
    return {simulated: seconds / 3600 for simulated, seconds in found}


def _device_seconds(since: float, until: float) -> Any:
    began_at = case((periods.c.began_at < since, since), else_=periods.c.began_at)
    ended_at = case((periods.c.ended_at > until, until), else_=periods.c.ended_at)
    return func.sum((ended_at - began_at) * periods.c.devices)


def active(
    connection: Connection, since: float, until: float, ids: Set[int] | None = None
) -> dict[int, Account]:
    """Return the accounts with `ids`, or all that have a period between two times, by id."""
    chosen = select(periods.c.account_id).where(*_between(since, until)) if ids is None else ids
    query = select(*accounts.c[Account.__struct_fields__]).where(accounts.c.id.in_(chosen))
    return {
        row.id: Account(
            id=row.id,
            name=row.name,
            owner=row.owner,
            labels=msgspec.json.decode(row.labels),
            hosts=msgspec.json.decode(row.hosts, type=dict[int, dict[str, int]]),
        )
        for row in connection.execute(query)
    }


def devices(connection: Connection, job_id: int) -> tuple[dict[int, dict[str, int]], float]:
    """Return the `hosts` of a job's account, and when it was drawn up. Both may be empty."""
    query = select(accounts.c.hosts, accounts.c.drawn_up_at).where(accounts.c.id == job_id)
    hosts, at = connection.execute(query).first() or ("{}", 0)
    return msgspec.json.decode(hosts, type=dict[int, dict[str, int]]), at


def save_costs(connection: Connection, job_id: int, hours: dict[int, float]) -> None:
    """Store the GPU-hours that each of a job's incidents has cost, by its id."""
    stored = select(*incidents.c["id", "gpu_hours_lost"]).where(incidents.c.job_id == job_id)
    for number, known in connection.execute(stored).all():
        if hours.get(number) != known:
            row = update(incidents).where(incidents.c.id == number)
            connection.execute(row.values(gpu_hours_lost=hours.get(number)))


def is_lost(activity: Activity, incident_id: int | None) -> bool:
    """Whether time is wasted, which includes starting again after a failure."""
    return activity in _WASTED or incident_id is not None


def _between(since: float, until: float) -> tuple[Any, Any]:
    return periods.c.ended_at > since, periods.c.began_at < until
