"""Alerts' deliveries, and mutes."""

from __future__ import annotations

import time
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response

from rankpulse.api.common import (
    MAX_ID,
    NO_NUL,
    Cursor,
    Db,
    FoundJob,
    Limit,
    json_reply,
    page_of,
    replies,
)
from rankpulse.api.incidents import FoundIncident
from rankpulse.store import alerts, incidents, jobs

router = APIRouter(prefix="/api/v1", tags=["alerts"])
Duration = Annotated[float, Query(gt=0, le=30 * 86400, description="For how long.")]
OptionalId = Annotated[int | None, Query(ge=0, le=MAX_ID)]


class AlertPage(msgspec.Struct):
    items: list[alerts.Alert]
    next: str | None


class Mute(msgspec.Struct):
    muted_until: float | None


@router.get("/alerts", responses=replies(AlertPage))
def list_alerts(
    db: Db,
    job: OptionalId = None,
    incident: OptionalId = None,
    destination: Annotated[str | None, Query(pattern=NO_NUL)] = None,
    status: alerts.Status | None = None,
    cursor: Cursor = None,
    limit: Limit = 100,
) -> Response:
    """Each message to each destination, newest first, with its latest error."""
    equal = {"job_id": job, "incident_id": incident, "destination": destination, "status": status}
    found = alerts.newest(db, cursor, limit + 1, **equal)
    return json_reply(AlertPage(*page_of(found, limit, lambda each: each.id)))


@router.put("/jobs/{job_id}/mute", responses=replies(Mute))
def mute_job(request: Request, job: FoundJob, seconds: Duration = 3600) -> Response:
    """Send no alerts about a job. What is still wrong afterwards is announced then."""
    until = time.time() + seconds
    with request.app.state.database.writing() as connection:
        jobs.mute(connection, job.id, until)
        alerts.withdraw(connection, job_id=job.id)
    return json_reply(Mute(until))


@router.delete("/jobs/{job_id}/mute", responses=replies(Mute))
def unmute_job(request: Request, job: FoundJob) -> Response:
    """End a job's mute."""
    with request.app.state.database.writing() as connection:
        jobs.mute(connection, job.id, None)
    return json_reply(Mute(None))


@router.put("/incidents/{incident_id}/mute", responses=replies(Mute))
def mute_incident(request: Request, incident: FoundIncident, seconds: Duration = 3600) -> Response:
    """Send no alerts about one incident."""
    until = time.time() + seconds
    with request.app.state.database.writing() as connection:
        incidents.mute(connection, incident.id, until)
        alerts.withdraw(connection, incident_id=incident.id)
    return json_reply(Mute(until))


@router.delete("/incidents/{incident_id}/mute", responses=replies(Mute))
def unmute_incident(request: Request, incident: FoundIncident) -> Response:
    """End an incident's mute."""
    with request.app.state.database.writing() as connection:
        incidents.mute(connection, incident.id, None)
    return json_reply(Mute(None))
