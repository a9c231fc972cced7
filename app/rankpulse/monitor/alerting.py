"""Decides which changes of an incident are worth a message, and queues those."""

from __future__ import annotations

from collections.abc import Sequence

from sqlalchemy import Connection

from rankpulse.agent.identity import digest
from rankpulse.alerts.destination import Destination
from rankpulse.store import alerts, jobs
from rankpulse.store.alerts import OPENINGS, Alert, Event
from rankpulse.store.incidents import Incident
from rankpulse.store.jobs import Job

# An end that comes this soon, or a failure of the job's other worlds, is the same news.
SAME_NEWS_SECONDS = 60.0
# In a crash loop the first few go at once, and the gaps between the rest double.
_PROMPT, _FIRST_GAP, _LONGEST_GAP, _LOOP_SECONDS = 3, 120.0, 1800.0, 3 * 3600.0


def queue(
    connection: Connection, destinations: Sequence[Destination], touched: list[Incident], now: float
) -> None:
    """Call it in the transaction that changed the incidents, so that a crash loses no alert."""
    job = jobs.get(connection, touched[0].job_id) if destinations and touched else None
    if job is None:
        return
    for incident in touched:
        muted_until = max(job.muted_until or 0, incident.muted_until or 0)
        if muted_until > (incident.ended_at or now) or muted_until > now:
            continue
        earlier = alerts.of_incident(connection, incident.id)
        for destination in destinations:
            own = {alert.event: alert for alert in earlier if alert.destination == destination.name}
            if not incident.resolved_at and incident.severity not in own:
                if destination.wants(job, incident):
                    _announce(connection, destination, job, incident, now)
            elif incident.resolved_at or incident.ended_at:
                _follow_up(connection, destination, incident, own, now)


def _announce(
    connection: Connection, destination: Destination, job: Job, incident: Incident, now: float
) -> None:
    series = digest(repr((job.name, job.owner, incident.kind, incident.severity)))
    event: Event = "critical" if incident.severity == "critical" else "warning"
    if incident.is_failure and alerts.other_world_announced(
        connection, destination.name, job.id, incident.world_id, now - SAME_NEWS_SECONDS
    ):
        number = _queue(connection, destination, incident, event, now, now)
        why = "the failure of another world of this job was announced"
        return alerts.settle(connection, number, "folded", why, now)
    before = alerts.in_series(connection, destination.name, series, now - _LOOP_SECONDS)
    held_until, folded = now, 0
    if before and _is_held(before[0], now):
        held_until, folded = before[0].held_until, before[0].folded + 1
        alerts.settle(connection, before[0].id, "folded", "a later message counts it", now)
    elif len(before) >= _PROMPT:
        gap = min(_FIRST_GAP * 2 ** min(len(before) - _PROMPT, 10), _LONGEST_GAP)
        held_until = max(now, before[0].held_until + gap)
    _queue(connection, destination, incident, event, now, held_until, series, folded)
    return None


def _follow_up(
    connection: Connection,
    destination: Destination,
    incident: Incident,
    own: dict[Event, Alert],
    now: float,
) -> None:
    openings = [a for a in own.values() if a.event in OPENINGS and a.status in ("pending", "sent")]
    recovered = incident.recovered
    for alert in [each for each in openings if recovered and _is_held(each, now)]:
        alerts.settle(connection, alert.id, "folded", "it recovered while it was held", now)
        openings.remove(alert)
    if not (openings and destination.follow_up):
        return
    announced_at = max(alert.held_until for alert in openings)
    ended_later = (
        incident.ended_at or incident.resolved_at or 0
    ) > announced_at + SAME_NEWS_SECONDS
    if recovered and "recovered" not in own:
        _queue(connection, destination, incident, "recovered", now, now)
    elif not recovered and incident.is_failure and ended_later and "ended" not in own:
        _queue(connection, destination, incident, "ended", now, now)


def _is_held(alert: Alert, now: float) -> bool:
    return alert.status == "pending" and alert.held_until > now


def _queue(
    connection: Connection,
    destination: Destination,
    incident: Incident,
    event: Event,
    now: float,
    held_until: float,
    series: str = "",
    folded: int = 0,
) -> int:
    return alerts.queue(
        connection,
        now,
        held_until,
        incident_id=incident.id,
        job_id=incident.job_id,
        destination=destination.name,
        event=event,
        series=series,
        folded=folded,
    )
