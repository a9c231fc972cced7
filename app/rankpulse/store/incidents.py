"""Incidents: a verdict, and when it held."""

from __future__ import annotations

from typing import Any

import msgspec
from sqlalchemy import Connection, insert, select, update

from rankpulse.diagnosis.verdict import SEVERITIES, Verdict
from rankpulse.store.database import document
from rankpulse.store.schema import incidents


class Incident(Verdict, kw_only=True):
    id: int
    job_id: int
    world_id: int
    opened_at: float
    updated_at: float
    resolved_at: float | None

    @property
    def verdict(self) -> Verdict:
        return Verdict(**{name: getattr(self, name) for name in Verdict.__struct_fields__})


def topic_of(verdict: Verdict) -> str:
    """A world has at most one open incident on each topic."""
    return "failure" if verdict.is_failure else verdict.kind


def _columns(row: Any) -> dict[str, Any]:
    return {str(name): value for name, value in row.items()}  # msgspec takes no subclass of str.


def _load(connection: Connection, *conditions: Any, limit: int | None = None) -> list[Incident]:
    query = select(incidents).where(*conditions).order_by(incidents.c.id.desc()).limit(limit)
    return [
        msgspec.convert(_columns(row) | msgspec.json.decode(row["verdict"]), Incident)
        for row in connection.execute(query).mappings()
    ]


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


def open_new(
    connection: Connection, job_id: int, world_id: int, verdict: Verdict, now: float
) -> None:
    connection.execute(
        insert(incidents).values(
            job_id=job_id,
            world_id=world_id,
            topic=topic_of(verdict),
            verdict=document(verdict),
            opened_at=now,
            updated_at=now,
        )
    )


def revise(connection: Connection, incident: Incident, verdict: Verdict, now: float) -> None:
    revised = update(incidents).values(verdict=document(verdict), updated_at=now)
    connection.execute(revised.where(incidents.c.id == incident.id))


def resolve(connection: Connection, incident: Incident, now: float) -> None:
    connection.execute(
        update(incidents).where(incidents.c.id == incident.id).values(resolved_at=now)
    )
