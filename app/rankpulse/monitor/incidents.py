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


def reconcile(
    connection: Connection, world: WorldRow, found: Diagnosis, now: float, settled: bool
) -> None:
    standing = incidents.open_in_world(connection, world.id)
    verdicts = {incidents.topic_of(verdict): verdict for verdict in found.verdicts}
    if world.superseded and found.state == "lost":
        verdicts = {}  # The job has restarted, which explains the silence.
    for topic, incident in list(standing.items()):
        lapsed = topic not in verdicts and now - incident.updated_at > ADVISORY_HOLD
        if found.recovered if topic == "failure" else lapsed:
            incidents.resolve(connection, standing.pop(topic), now)
    for topic, verdict in verdicts.items():
        if topic in standing:
            _revise(connection, standing[topic], verdict, now)
        else:
            incidents.open_new(connection, world.job_id, world.id, verdict, now)
    if world.superseded and settled:
        for incident in incidents.open_in_world(connection, world.id).values():
            incidents.resolve(connection, incident, now)


def _revise(connection: Connection, incident: Incident, verdict: Verdict, now: float) -> None:
    # Someone may have been woken already, so an incident never becomes less severe.
    severity = max(verdict.severity, incident.severity, key=SEVERITIES.index)
    # As a wait ends, or while reports lag, the evidence thins. What was known still holds.
    waits = ("stall", "init_hang", "lost")
    if incident.culprits and not verdict.culprits and {incident.kind, verdict.kind} <= set(waits):
        verdict = incident.verdict
    verdict = msgspec.structs.replace(verdict, severity=severity)
    if verdict != incident.verdict or now - incident.updated_at > ADVISORY_HOLD / 6:
        incidents.revise(connection, incident, verdict, now)
