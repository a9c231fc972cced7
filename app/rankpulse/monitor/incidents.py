"""Opens, revises and resolves incidents, so that one fault is one incident.

A world is diagnosed again at each check, and its verdicts change as a fault unfolds. Each verdict
has a topic: one for all failures, and one for each kind of advisory. A verdict opens an incident if
its topic has none open, and otherwise revises that one. A failure is resolved when the world
recovers, and an advisory when it has not been seen for `ADVISORY_HOLD` seconds. Both are closed
when the job restarts.
"""

from __future__ import annotations

from msgspec.structs import replace
from sqlalchemy import Connection

from rankpulse.diagnosis.deaths.order import exit_of
from rankpulse.diagnosis.kinds import KINDS
from rankpulse.diagnosis.node_faults import suspects
from rankpulse.diagnosis.result import Diagnosis
from rankpulse.diagnosis.verdict import GATHERING_SECONDS, SEVERITIES, Verdict
from rankpulse.report.vocabulary import DRIVERS
from rankpulse.store import blame, incidents
from rankpulse.store.incidents import Incident, OpenIncident
from rankpulse.store.world import sibling_worlds
from rankpulse.store.world.worlds import WorldRow
from rankpulse.views.view import Picture, picture_of

# An advisory near its threshold comes and goes. It stays one incident across gaps this short,
# or of three reports.
ADVISORY_HOLD = 30.0
# Seconds after which an unchanged verdict is stored again, so that an advisory does not lapse.
_CONFIRM_EVERY = ADVISORY_HOLD / 6


def draw_evidence(
    open_incidents: dict[str, OpenIncident], found: Diagnosis, now: float
) -> dict[str, Picture]:
    """Return the pictures for `reconcile` to store, by topic.

    Drawing a large world takes too long to do inside the transaction that writes.
    """
    return {
        topic: picture_of(found, verdict)
        for topic, verdict in _by_topic(found).items()
        if _needs_picture(open_incidents.get(topic), verdict, found, now)
    }


def reconcile(
    connection: Connection,
    world: WorldRow,
    found: Diagnosis,
    pictures: dict[str, Picture],
    now: float,
    settled: bool,
) -> list[Incident]:
    """Bring a world's incidents in line with its diagnosis.

    Return those that were or are open, as they are afterwards, newest first. `settled` says that
    the world has ended and that its last reports have had time to arrive.
    """
    # Read again under the write lock: a mute, an abort or a sibling's check may have come since.
    by_topic = incidents.open_in_world(connection, world.id)
    touched: list[Incident] = []
    verdicts, hold = _by_topic(found), max(ADVISORY_HOLD, 3 * world.report_interval)
    if world.superseded and found.state == "lost":
        # The job has restarted, which explains the silence. It may be why it restarted, though.
        verdicts = {topic: each for topic, each in verdicts.items() if each.kind == "oom"}
    for topic, incident in list(by_topic.items()):
        lapsed = topic not in verdicts and now - incident.updated_at > hold
        if incident.aborted_at:
            verdicts.pop(topic, None)  # The deaths that follow are our own doing.
        elif found.recovered if topic == "failure" else lapsed:
            incident = _put_in_the_past(connection, by_topic.pop(topic), now)
            _resolve(connection, incident.id, now, "Resolved.", recovered=True)
            if incident.is_a_wait and incident.lasted(now) < found.world.settings.working_critical:
                blame.record(connection, incident.id, incident.kind, [])
            touched.append(replace(incident, resolved_at=now, recovered=True))
    opened: list[OpenIncident] = []
    for topic, verdict in verdicts.items():
        picture = pictures.get(topic)
        if topic in by_topic:
            by_topic[topic] = _revise(connection, by_topic[topic], verdict, found, picture, now)
        elif picture:  # There is none if a sibling's check has only just closed the incident.
            opened.append(_open(connection, world, verdict, found, picture, now))
    for each in [*by_topic.values(), *opened]:
        if found.state != "running":
            each = _put_in_the_past(connection, each, now)
        elif each.is_a_wait and not (found.failure or each.working or found.world.ended):
            # No rule finds it any more, so it is no reason for `--abort-on` to end the job.
            each = incidents.revise(connection, each, replace(each.verdict, working=True), now)
        noted = each.ended_at is not None, each.silent
        if noted != (found.state != "running", found.state == "lost"):
            each = _follow_world(connection, each, found, now)
        if world.superseded and settled:
            _resolve(connection, each.id, now, "Closed: the job has restarted.", recovered=False)
            each = replace(each, resolved_at=now, recovered=False)
        touched.append(each)
    return sorted(touched, key=lambda each: -each.id)


def follow_siblings(
    connection: Connection, world: WorldRow, found: Diagnosis, now: float
) -> list[Incident]:
    """Apply this world's diagnosis to the other worlds of its attempt.

    A failure in one world can change what the end of another means, so those are checked again. If
    this is a driver that has carried on, the incidents of worlds that ended earlier are closed.
    Return those.
    """
    if world.role not in DRIVERS:
        if found.failure and found.world.open_failure is None:
            sibling_worlds.wake_others(connection, world)  # The driver may have died of this.
        return []
    closed = []
    for rank in found.world.ranks.values():
        if rank.state.exit and not rank.state.exit.clean:
            if (world.state == "running" or found.recovered) and rank.state.exit.from_actor:
                # That actor's kill looked like a normal shutdown until the driver died of it.
                sibling_worlds.wake_others(connection, world)
            continue
        for number in sibling_worlds.left_behind(connection, world, rank.seen_at - rank.still):
            _resolve(connection, number, now, "Closed: the driver has carried on.", recovered=False)
            closed.append(number)
    return incidents.with_ids(connection, closed)


def _by_topic(found: Diagnosis) -> dict[str, Verdict]:
    return {incidents.topic_of(verdict): verdict for verdict in found.verdicts}


def _has_other_cause(incident: Incident, verdict: Verdict) -> bool:
    return (verdict.kind, verdict.culprits) != (incident.kind, incident.culprits)


def _is_thinner(incident: Incident, verdict: Verdict) -> bool:
    """Whether the verdict merely lacks the incident's culprits, so that the stored one is kept.

    That happens as a wait ends, and while reports lag.
    """
    both_keep = KINDS[incident.kind].keeps_culprits and KINDS[verdict.kind].keeps_culprits
    job_is_lost = verdict.kind == "lost" and verdict.severity == "critical" and not verdict.waiting
    return both_keep and bool(incident.culprits) and not (verdict.culprits or job_is_lost)


def _is_news(incident: Incident, verdict: Verdict, now: float) -> bool:
    """Whether the incident's picture and its suspect hosts may be out of date."""
    return (
        now < incident.opened_at + GATHERING_SECONDS
        or SEVERITIES.index(verdict.severity) > SEVERITIES.index(incident.severity)
        or _has_other_cause(incident, verdict)
    )


def _needs_picture(
    incident: Incident | None, verdict: Verdict, found: Diagnosis, now: float
) -> bool:
    """Whether the verdict opens an incident, or has a better picture than the one that is kept."""
    if incident and incident.aborted_at:
        return False
    if incident is None or (verdict.is_failure and found.recovered):
        return True
    if _is_thinner(incident, verdict) or not _is_news(incident, verdict, now):
        return False
    # Once the waiting ranks have died of a fault, the picture of their waits is the one to keep.
    has_deaths = any(not exit_of(rank).clean for rank in found.world.ended)
    shows_waits = verdict.is_failure and bool(found.waits.blocked_ops) and not has_deaths
    return _has_other_cause(incident, verdict) or shows_waits or not verdict.waiting


def _open(
    connection: Connection,
    world: WorldRow,
    verdict: Verdict,
    found: Diagnosis,
    picture: Picture,
    now: float,
) -> OpenIncident:
    """Store a new incident with the start of its timeline, and return it."""
    number = incidents.open_new(connection, world.id, verdict, picture, now)
    if verdict.since is not None:
        incidents.add_event(connection, number, verdict.since, "The fault began.")
    incidents.add_event(connection, number, now, f"Opened as {verdict.severity}: {verdict.summary}")
    blame.record(connection, number, verdict.kind, suspects(verdict, found.world))
    return incidents.open_in_world(connection, world.id)[incidents.topic_of(verdict)]


def _revise(
    connection: Connection,
    incident: OpenIncident,
    verdict: Verdict,
    found: Diagnosis,
    picture: Picture | None,
    now: float,
) -> OpenIncident:
    """Store what the latest verdict changes about an open incident, and return the incident."""
    is_news = _is_news(incident, verdict, now)
    # Someone may have been woken already, so an incident never becomes less severe.
    severity = max(verdict.severity, incident.severity, key=SEVERITIES.index)
    verdict = replace(
        incident.verdict if _is_thinner(incident, verdict) else verdict,
        severity=severity,
        working=verdict.working,
    )
    if _has_other_cause(incident, verdict):
        incidents.add_event(connection, incident.id, now, f"Revised: {verdict.summary}")
    if severity != incident.severity:
        incidents.add_event(connection, incident.id, now, f"Turned {severity}.")
    if picture:
        incidents.replace_picture(connection, incident.id, picture)
    if is_news:
        blame.record(connection, incident.id, verdict.kind, suspects(verdict, found.world))
    if now - incident.updated_at > _CONFIRM_EVERY or not incidents.holds(incident, verdict):
        return incidents.revise(connection, incident, verdict, now)
    return incident


def _put_in_the_past(connection: Connection, incident: OpenIncident, now: float) -> OpenIncident:
    """Take the countdown and any advice for a live job out of an incident, and return it."""
    if incident.past_summary or incident.past_advice:
        return incidents.revise(connection, incident, incident.verdict.as_past(), now)
    return incident


def _follow_world(
    connection: Connection, incident: OpenIncident, found: Diagnosis, now: float
) -> OpenIncident:
    """Note on the incident that its world has stopped running or runs again, and return it."""
    ended_at = None if found.state == "running" else max(found.world.heard_at, incident.opened_at)
    silent = found.state == "lost"
    incidents.note_end(connection, incident.id, ended_at, silent)
    text = f"The job's state became {found.state}."
    incidents.add_event(connection, incident.id, now if ended_at is None else ended_at, text)
    return replace(incident, ended_at=ended_at, silent=silent)


def _resolve(connection: Connection, number: int, now: float, text: str, recovered: bool) -> None:
    incidents.resolve(connection, number, now, recovered)
    incidents.add_event(connection, number, now, text)
