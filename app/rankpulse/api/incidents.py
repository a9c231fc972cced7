"""One incident with its evidence, and the hosts that incidents name."""

from __future__ import annotations

import re
import time
from typing import Annotated

import msgspec
from fastapi import APIRouter, Depends, HTTPException, Path, Query, Response
from fastapi.responses import PlainTextResponse

from rankpulse.api import incident_report
from rankpulse.api.common import MAX_ID, Db, json_reply, replies
from rankpulse.store import hosts, incidents

router = APIRouter(prefix="/api/v1")
_HOSTS_SHOWN = 200


class Hosts(msgspec.Struct):
    items: list[hosts.Host]
    exclude: str  # For Slurm's `--exclude`. Never simulated hosts.
    days: int
    min_jobs: int


def _find_incident(
    db: Db, incident_id: Annotated[int, Path(ge=0, le=MAX_ID)]
) -> incidents.IncidentRecord:
    if found := incidents.get(db, incident_id):
        return found
    raise HTTPException(404, f"there is no incident {incident_id}")


def _find_hosts(
    db: Db,
    days: Annotated[int, Query(ge=1, le=3650)] = 30,
    min_jobs: Annotated[int, Query(ge=1, le=1000)] = 2,
) -> Hosts:
    found = hosts.culprits(db, time.time() - days * 86400)
    repeaters = [host.name for host in found if host.jobs >= min_jobs and not host.simulated]
    # This is pasted into a shell, so only plain names go in. Slurm knows nodes by the short one.
    plain = [name for name in repeaters if re.fullmatch(r"\w[\w.-]*", name, re.ASCII)]
    short = {name if name.replace(".", "").isdigit() else name.partition(".")[0] for name in plain}
    return Hosts(found[:_HOSTS_SHOWN], ",".join(sorted(short)), days, min_jobs)


FoundIncident = Annotated[incidents.IncidentRecord, Depends(_find_incident)]
FoundHosts = Annotated[Hosts, Depends(_find_hosts)]


@router.get("/incidents/{incident_id}", responses=replies(incidents.IncidentRecord))
def get_incident(incident: FoundIncident) -> Response:
    """An incident with its timeline, and its evidence as it stood."""
    return json_reply(incident)


@router.get("/incidents/{incident_id}/markdown", response_class=PlainTextResponse)
def get_incident_report(incident: FoundIncident) -> Response:
    """The same as a report for a bug tracker."""
    report = incident_report.as_markdown(incident, time.time())
    return PlainTextResponse(report, headers={"X-Content-Type-Options": "nosniff"})


@router.get("/hosts", responses=replies(Hosts))
def list_hosts(found: FoundHosts) -> Response:
    """Hosts that were culprits in the last `days`, and those of `min_jobs` jobs as a list."""
    return json_reply(found)
