"""Decides which incidents are worth an alert, and queues those.

An incident is announced to a destination once at each severity, and `follow_ups` keeps that
destination up to date from then on. Alerts are queued during a mute too, and delivery holds them.

A job in a crash loop would flood a destination, so its alerts form a series: the first few go at
once, and later ones are held back for a gap that doubles. An alert that is still held when the next
arrives is folded into that one, which counts it as a repeat.
"""

from __future__ import annotations

from collections.abc import Sequence

from sqlalchemy import Connection

from rankpulse.alerts import destination as routing
from rankpulse.alerts.destination import Destination
from rankpulse.common.digest import digest
from rankpulse.diagnosis.kinds import KINDS
from rankpulse.monitor import follow_ups
from rankpulse.monitor.follow_ups import SAME_NEWS_SECONDS
from rankpulse.store import alerts, incidents, jobs
from rankpulse.store.alerts import Alert
from rankpulse.store.incidents import Incident
from rankpulse.store.jobs import Job
from rankpulse.store.sql import locks

_SENT_AT_ONCE = 3  # How many alerts of a crash loop are not held back.
_FIRST_GAP, _LONGEST_GAP = 120.0, 1800.0  # Seconds between the later ones. The gap doubles.
_LOOP_SECONDS = 3 * 3600.0  # How far back alerts count towards a crash loop.


def queue(
    connection: Connection, destinations: Sequence[Destination], touched: list[Incident], now: float
) -> None:
    """Queue the alerts that are due for `touched`, the incidents of one job.

    Call it in the transaction that changed the incidents, so that a crash loses no alert.
    """
    destinations = list(destinations)  # Another thread changes them when their file does.
    job = jobs.get(connection, touched[0].job_id) if touched else None
    if job is None:
        return
    locks.take_for_alerts(connection)
    for incident in touched:
        is_muted = max(job.muted_until or 0, incident.muted_until or 0) > now
        # One that a restart closes in the very check that opens it has not been announced yet.
        is_news = not incident.resolved_at or incident.opened_at == now
        wanting = routing.wanting(destinations, job, incident) if is_news else []
        history = alerts.of_incident(connection, incident.id)
        openings = [each for each in history if each.event == incident.severity]
        # One that was folded as a repeat while its job was silent is due again if that still hangs.
        counted = (a for a in openings if a.attempts or a.status != "folded" or _is_over(incident))
        told = {each.destination for each in counted}
        if untold := [each for each in wanting if each.name not in told]:
            for destination in untold:
                _announce(connection, destination.name, job, incident, is_muted, now)
            history = alerts.of_incident(connection, incident.id)
        by_name = {each.name: each for each in destinations}
        for name in sorted({each.destination for each in history}):
            # One that is missing from the file for a while finds its follow-ups when it is back.
            destination = by_name.get(name) or Destination(name=name, type="webhook")
            own = [alert for alert in reversed(history) if alert.destination == name]
            follow_ups.queue(connection, destination, incident, own, is_muted, now)


def _announce(
    connection: Connection,
    destination: str,
    job: Job,
    incident: Incident,
    is_muted: bool,
    now: float,
) -> None:
    """Queue the alert that announces an incident at its severity, held back in a crash loop.

    Nothing is queued for a failure if that of another of the job's worlds has just been announced.
    """
    since = incident.opened_at - SAME_NEWS_SECONDS
    if incident.is_failure and alerts.other_world_announced(
        connection, destination, incident, since, now
    ):
        return  # Asked again at each check, so it is announced if it outlasts the other.
    series, held_until, folded = "", now, 0
    if not is_muted:  # Otherwise another job's alert could be folded into one that waits for days.
        series = digest(repr((job.name, job.owner, incident.kind, incident.severity)))
        held_until, folded = _take_turn(connection, destination, series, incident, now)
    delay = 0 if incident.ended_at else KINDS[incident.kind].alerts.delay
    alerts.queue(
        connection,
        now,
        destination=destination,
        incident_id=incident.id,
        job_id=job.id,
        event="critical" if incident.severity == "critical" else "warning",
        series=series,
        folded=folded,
        held_until=held_until,
        due_at=held_until + delay,
    )


def _take_turn(
    connection: Connection, destination: str, series: str, incident: Incident, now: float
) -> tuple[float, int]:
    """Return until when a series' next alert is held, and how many it has folded into itself."""
    before = alerts.in_series(connection, destination, series, now - _LOOP_SECONDS)
    # Jobs of one name that are in trouble side by side are no loop.
    if len(before) < _SENT_AT_ONCE or not _is_over(
        *incidents.with_ids(connection, [before[0].incident_id])
    ):
        return now, 0
    last = before[0]
    gap = min(_FIRST_GAP * 2 ** min(len(before) - _SENT_AT_ONCE, 10), _LONGEST_GAP)
    held_until, folded = max(now, last.held_until + gap), 0
    if _is_held(last, now):
        held_until, folded = last.held_until, last.folded + 1
        history = alerts.of_incident(connection, last.incident_id)
        # Its follow-ups go with it, unless a warning has gone ahead that needs them.
        has_warned = any(each.attempts for each in history if each.destination == destination)
        for alert in history:
            is_its = alert.destination == destination and alert.id >= last.id
            if alert.id == last.id or (is_its and not has_warned):
                reason = "not sent: a later alert counts it as a repeat"
                alerts.settle(connection, alert.id, "folded", reason, now)
    if not _is_over(incident):  # A job that still hangs burns its GPUs meanwhile.
        held_until = min(held_until, now + _FIRST_GAP)
    return held_until, folded


def _is_over(incident: Incident) -> bool:
    """Whether the incident is resolved, its world has ended, or its kind is final."""
    return incident.state != "ongoing" or KINDS[incident.kind].alerts.is_final


def _is_held(alert: Alert, now: float) -> bool:
    return alert.status == "pending" and alert.held_until > now
