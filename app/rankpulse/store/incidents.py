"""Incidents: a verdict, when it held, and its evidence. They need nothing from their job's rows."""

from __future__ import annotations

from typing import Any

import msgspec
from sqlalchemy import Connection, insert, select, update

from rankpulse.diagnosis.verdict import SEVERITIES, Verdict
from rankpulse.store.database import document
from rankpulse.store.schema import incidents, jobs, worlds
from rankpulse.views.view import Picture

_MAX_EVENTS = 100


class Incident(Verdict, kw_only=True):
    id: int
    job_id: int
    job_name: str
    simulated: bool
    world_id: int
    world_size: int
    step: int | None
    opened_at: float
    updated_at: float
    resolved_at: float | None
    ended_at: float | None  # When its world stopped running.

    @property
    def verdict(self) -> Verdict:
        return Verdict(**{name: getattr(self, name) for name in Verdict.__struct_fields__})

    def lasted(self, now: float) -> float:
        until = min(filter(None, (self.resolved_at, self.ended_at, now)))
        return max(0, until - (self.since or self.opened_at))


class Event(msgspec.Struct):
    at: float
    text: str


class IncidentRecord(Incident, kw_only=True):
    timeline: list[Event]
    picture: Picture


_BRIEF = [column for column in incidents.c if column.name not in ("timeline", "picture")]


def topic_of(verdict: Verdict) -> str:
    """A world has at most one open incident on each topic."""
    return "failure" if verdict.is_failure else verdict.kind


def _fields(row: Any) -> dict[str, Any]:
    fields = {str(name): value for name, value in row.items()}  # msgspec takes no subclass of str.
    for name in fields.keys() & {"verdict", "timeline", "picture"}:
        fields[name] = msgspec.json.decode(fields[name])
    return {**fields, **fields["verdict"]}


def _load(connection: Connection, *conditions: Any, limit: int | None = None) -> list[Incident]:
    query = select(*_BRIEF).where(*conditions).order_by(incidents.c.id.desc()).limit(limit)
    return [msgspec.convert(_fields(row), Incident) for row in connection.execute(query).mappings()]


def get(connection: Connection, incident_id: int) -> IncidentRecord | None:
    row = connection.execute(select(incidents).where(incidents.c.id == incident_id)).first()
    return msgspec.convert(_fields(row._mapping), IncidentRecord) if row else None


def open_in_world(connection: Connection, world_id: int) -> dict[str, Incident]:
    found = _load(connection, incidents.c.world_id == world_id, incidents.c.resolved_at.is_(None))
    return {topic_of(incident): incident for incident in found}


def open_in_jobs(connection: Connection, job_ids: list[int]) -> list[Incident]:
    """The gravest first."""
    found = _load(connection, incidents.c.job_id.in_(job_ids), incidents.c.resolved_at.is_(None))
    return sorted(found, key=lambda each: (not each.is_failure, -SEVERITIES.index(each.severity)))


def of_job(connection: Connection, job_id: int, before: int | None, limit: int) -> list[Incident]:
    older = [] if before is None else [incidents.c.id < before]
    return _load(connection, incidents.c.job_id == job_id, *older, limit=limit)


def steps_in_world(connection: Connection, world_id: int, limit: int) -> list[tuple[int, str]]:
    """The step and kind of its latest incidents."""
    query = select(incidents.c.step, incidents.c.kind).order_by(incidents.c.id.desc()).limit(limit)
    found = query.where(incidents.c.world_id == world_id, incidents.c.step.is_not(None))
    return [(step, kind) for step, kind in connection.execute(found)]


def open_new(
    connection: Connection, world_id: int, verdict: Verdict, picture: Picture, now: float
) -> int:
    origin = connection.execute(
        select(jobs.c.id, jobs.c.name, jobs.c.simulated, worlds.c.size, worlds.c.step)
        .join(worlds)
        .where(worlds.c.id == world_id)
    ).one()
    created = insert(incidents).values(
        job_id=origin.id,
        job_name=origin.name,
        simulated=origin.simulated,
        world_id=world_id,
        world_size=origin.size,
        step=origin.step,
        topic=topic_of(verdict),
        timeline="[]",
        picture=document(picture),
        opened_at=now,
        **_verdict_columns(verdict, now),
    )
    return int(connection.execute(created.returning(incidents.c.id)).scalar_one())


def revise(connection: Connection, incident_id: int, verdict: Verdict, now: float) -> None:
    _update(connection, incident_id, **_verdict_columns(verdict, now))


def replace_picture(connection: Connection, incident_id: int, picture: Picture) -> None:
    _update(connection, incident_id, picture=document(picture))


def resolve(connection: Connection, incident_id: int, now: float) -> None:
    _update(connection, incident_id, resolved_at=now)


def note_end(connection: Connection, incident_id: int, at: float | None) -> None:
    _update(connection, incident_id, ended_at=at)


def add_event(connection: Connection, incident_id: int, at: float, text: str) -> None:
    stored = connection.scalar(select(incidents.c.timeline).where(incidents.c.id == incident_id))
    events = [*msgspec.json.decode(stored or "[]", type=list[Event]), Event(at, text)]
    if len(events) > _MAX_EVENTS:
        del events[_MAX_EVENTS // 2]  # How it began and how it ended matter most.
    _update(connection, incident_id, timeline=document(sorted(events, key=lambda each: each.at)))


def _verdict_columns(verdict: Verdict, now: float) -> dict[str, Any]:
    columns = {"kind": verdict.kind, "severity": verdict.severity}
    return {**columns, "verdict": document(verdict), "updated_at": now}


def _update(connection: Connection, incident_id: int, **values: Any) -> None:
    connection.execute(update(incidents).where(incidents.c.id == incident_id).values(**values))
