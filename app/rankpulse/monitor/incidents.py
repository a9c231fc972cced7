"""Opens, revises and resolves incidents, so that one fault is one incident."""

from __future__ import annotations

import msgspec
from sqlalchemy import Connection

from rankpulse.diagnosis.engine import Diagnosis
from rankpulse.diagnosis.verdict import SEVERITIES, Verdict
from rankpulse.store import incidents
from rankpulse.store.incidents import Incident
from rankpulse.store.worlds import WorldRow

# An advisory near its threshold comes and goes. It stays one incident across gaps this short.
ADVISORY_HOLD = 30.0


def reconcile(connection: Connection, world: WorldRow, found: Diagnosis, now: float) -> None:
    standing = incidents.open_in_world(connection, world.id)
    verdicts = {incidents.topic_of(verdict): verdict for verdict in found.verdicts}
    if world.superseded:
        return _close_attempt(connection, world, standing, found.failure, now)
    for topic, incident in list(standing.items()):
        lapsed = topic not in verdicts and now - incident.updated_at > ADVISORY_HOLD
        if found.recovered if topic == "failure" else lapsed:
            incidents.resolve(connection, standing.pop(topic), now)
    for topic, verdict in verdicts.items():
        if topic not in standing:
            incidents.open_new(connection, world.job_id, world.id, verdict, now)
        else:
            _revise(connection, standing[topic], verdict, now)
    return None


def _revise(connection: Connection, incident: Incident, verdict: Verdict, now: float) -> None:
    # Someone may have been woken already, so an incident never becomes less severe.
    severity = max(verdict.severity, incident.severity, key=SEVERITIES.index)
    verdict = msgspec.structs.replace(verdict, severity=severity)
    if verdict != incident.verdict or now - incident.updated_at > ADVISORY_HOLD / 6:
        incidents.revise(connection, incident, verdict, now)


def _close_attempt(
    connection: Connection,
    world: WorldRow,
    standing: dict[str, Incident],
    failure: Verdict | None,
    now: float,
) -> None:
    """The job has restarted. A launcher can be quicker than the verdict on why it had to."""
    if failure and failure.severity == "critical":
        known = incidents.last_failure(connection, world.id)
        if known and (known.resolved_at or now) >= (failure.since or 0):
            _revise(connection, known, failure, now)
        else:
            incidents.open_new(connection, world.job_id, world.id, failure, now)
            standing = incidents.open_in_world(connection, world.id)
    for incident in standing.values():
        incidents.resolve(connection, incident, now)
