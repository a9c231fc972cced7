"""Stores and reads incidents: a verdict, when it held, and its evidence.

An incident's row holds a copy of what it needs from its job and world, so it can be read without
their rows.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import msgspec
from sqlalchemy import Connection, bindparam, exists, func, insert, select, text, update

from rankpulse.common.digest import digest
from rankpulse.diagnosis.kinds import KINDS, SPOILING
from rankpulse.diagnosis.verdict import (
    SEVERITIES,
    Evidence,
    Fallout,
    HeadedVerdict,
    Verdict,
)
from rankpulse.store import blame, search
from rankpulse.store.checkpoints import LastCheckpoint
from rankpulse.store.recovery import ENDINGS, Recovery, Requeue, Scope
from rankpulse.store.sql.database import document
from rankpulse.store.sql.schema import MILD, blames, incidents, jobs, worlds
from rankpulse.views.view import Picture

_MAX_EVENTS = 100
_WAITS = ("stall", "comm_hang", "init_hang")
_DOCUMENTS = {
    *("verdict", "timeline", "picture", "outputs"),
    *("abort", "checkpoint", "labels", "culprit_hosts"),
}
# How an incident stands: its world runs, has gone silent or has ended, or it is resolved, by itself
# or by a restart.
State = Literal["ongoing", "silent", "ended", "recovered", "closed"]


class Incident(Verdict, kw_only=True):
    """One fault of one world: its latest verdict, and when it opened and ended."""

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
    muted_until: float | None = None
    recovered: bool = False  # It ended by itself, and not with a restart or a deletion.
    aborted_at: float | None = None  # When `rankpulse run --abort-on` was told to end the job.
    role: str = ""  # Its world's, in a job of several.
    abort: Recovery = msgspec.field(default_factory=Recovery)  # What `rankpulse run` did about it.
    checkpoint: LastCheckpoint | None = None  # What its job can resume from, for a failure.
    gpu_hours_lost: float | None = None  # With its redone steps and its downtime.
    owner: str = ""
    scheduler_id: str = ""
    labels: dict[str, str] = msgspec.field(default_factory=dict)
    culprit_hosts: list[str] = msgspec.field(default_factory=list)
    silent: bool = False  # At `ended_at` its world fell silent, and was not seen to end.
    job_deleted_at: float | None = None
    # The last items of `evidence` quote these hosts' output.
    output_hosts: list[str] = msgspec.field(default_factory=list)

    @property
    def state(self) -> State:
        if self.resolved_at:
            return "recovered" if self.recovered else "closed"
        return ("silent" if self.silent else "ended") if self.ended_at else "ongoing"

    @property
    def cause(self) -> str:
        """A value that changes when the verdict names another kind or other culprits."""
        return digest(repr((self.kind, self.culprits)))

    @property
    def findings(self) -> list[Evidence]:
        """The evidence without the job's output."""
        return self.evidence[: len(self.evidence) - len(self.output_hosts)]

    @property
    def outputs(self) -> dict[str, str]:
        """The end of the job's output, by host."""
        quotes = [each.quote for each in self.evidence[len(self.findings) :]]
        return dict(zip(self.output_hosts, quotes, strict=True))

    @property
    def is_failure(self) -> bool:
        """An advisory for which the job was ended has become its world's failure."""
        return KINDS[self.kind].is_failure or self.aborted_at is not None

    @property
    def is_a_wait(self) -> bool:
        """Whether it is of a kind that a healthy job can have for a while, and come out of."""
        return self.kind in _WAITS

    @property
    def is_short_wait(self) -> bool:
        """Whether it is a wait that ended by itself before it turned critical: mere history."""
        return self.is_a_wait and self.recovered and self.severity != "critical"

    def lasted(self, now: float) -> float:
        """Return the seconds from the fault's start to its resolution, its world's end or `now`."""
        until = min(filter(None, (self.resolved_at, self.ended_at, now)))
        return max(0, until - (self.since or self.opened_at))


class OpenIncident(Incident, kw_only=True):
    """An unresolved incident as the monitor needs it. The API never serves one."""

    driver_phase: str | None = None  # As in `HeadedVerdict`, or None if the summary has no heading.

    @property
    def verdict(self) -> Verdict:
        """The verdict as diagnosis gave it, to be handed back as the world's open failure."""
        kind = Verdict if self.driver_phase is None else HeadedVerdict
        return kind(**{name: getattr(self, name) for name in kind.__struct_fields__})


class Event(msgspec.Struct):
    """One entry in an incident's timeline."""

    at: float
    text: str


class IncidentRecord(Incident, kw_only=True):
    """An incident with its timeline, and the picture of its world that was kept as evidence."""

    timeline: list[Event]
    picture: Picture


class Filter(NamedTuple):
    """Which incidents to list. A field that is None matches all.

    `open` means unresolved and in a running world. `since` and `until` bound the time of opening.
    `host` is one that a culprit ran on.
    """

    job: int | None = None
    kind: str | None = None
    severity: str | None = None
    open: bool | None = None
    since: float | None = None
    short_waits: bool | None = None  # As in `Incident.is_short_wait`.
    until: float | None = None
    name: str | None = None
    owner: str | None = None
    scheduler_id: str | None = None
    label: str | None = None
    host: str | None = None


_OPEN = incidents.c.resolved_at.is_(None) & incidents.c.ended_at.is_(None)
_SHORT_WAIT = (
    incidents.c.kind.in_(_WAITS) & incidents.c.recovered & (incidents.c.severity != "critical")
)
_BRIEF = [column for column in incidents.c if column.name not in ("timeline", "picture")]
_UNRESOLVED_IN_WORLD = select(*(column for column in _BRIEF if column.name != "outputs")).where(
    incidents.c.world_id == bindparam("world"), incidents.c.resolved_at.is_(None)
)


def topic_of(verdict: Verdict) -> str:
    """Return "failure", or an advisory's kind. A world has at most one open incident on each."""
    return "failure" if verdict.is_failure else verdict.kind


def _fields(row: Any) -> dict[str, Any]:
    """Return a row as an incident's fields, with any output of the job added to its evidence."""
    fields = {str(name): value for name, value in row.items()}  # msgspec takes no subclass of str.
    for name in fields.keys() & _DOCUMENTS:
        fields[name] = fields[name] and msgspec.json.decode(fields[name])
    if fields["aborted_at"]:  # Earlier releases recorded only the time.
        fields["abort"] = {"ended": "job"} | fields["abort"]
    fields |= fields["verdict"]
    for host, output in fields.get("outputs", {}).items():
        fields["evidence"].append({"text": f"The end of the output on {host}:", "quote": output})
    fields["output_hosts"] = list(fields.get("outputs", ()))
    return fields


def _load(connection: Connection, *conditions: Any, limit: int | None = None) -> list[Incident]:
    query = select(*_BRIEF).where(*conditions).order_by(incidents.c.id.desc()).limit(limit)
    return [msgspec.convert(_fields(row), Incident) for row in connection.execute(query).mappings()]


def get(connection: Connection, incident_id: int) -> IncidentRecord | None:
    """Return an incident with its timeline and picture, or None if there is no such incident."""
    row = connection.execute(select(incidents).where(incidents.c.id == incident_id)).first()
    return msgspec.convert(_fields(row._mapping), IncidentRecord) if row else None


def open_in_world(connection: Connection, world_id: int) -> dict[str, OpenIncident]:
    """Return a world's unresolved incidents, by topic.

    Their verdicts are as the rules gave them, so the evidence lacks the job's output.
    """
    rows = connection.execute(_UNRESOLVED_IN_WORLD, {"world": world_id}).mappings()
    return {topic_of(incident): incident for incident in map(_open_incident, rows)}


def _open_incident(row: Any) -> OpenIncident:
    """Decode a row, and restore the types of its evidence that `_stored_form` has noted."""
    fields = _fields(row)
    incident = msgspec.convert(fields, OpenIncident)
    for index in fields.get("fallout", ()):
        incident.evidence[index] = Fallout(*msgspec.structs.astuple(incident.evidence[index]))
    return incident


def open_in_jobs(connection: Connection, job_ids: list[int]) -> list[Incident]:
    """Return the jobs' unresolved incidents: failures first, then by severity.

    Among equals, those that spoil the job's result come first, and then those with a culprit.
    """
    found = _load(connection, incidents.c.job_id.in_(job_ids), incidents.c.resolved_at.is_(None))
    return sorted(
        found,
        key=lambda i: (
            not i.is_failure,
            -SEVERITIES.index(i.severity),
            i.kind not in SPOILING,
            not i.culprits,
        ),
    )


def of_job(connection: Connection, job_id: int, before: int | None, limit: int) -> list[Incident]:
    """Return a page of a job's incidents, as `newest` does."""
    return newest(connection, Filter(job=job_id), before, limit)


def with_ids(connection: Connection, incident_ids: list[int]) -> list[Incident]:
    """Return the incidents that have these ids, newest first."""
    return _load(connection, incidents.c.id.in_(incident_ids)) if incident_ids else []


def newest(
    connection: Connection, chosen: Filter, before: int | None, limit: int
) -> list[Incident]:
    """Return up to `limit` matching incidents, newest first, with ids below `before` if given."""
    equal = {"job_id": chosen.job, "job_name": chosen.name}
    equal |= {name: getattr(chosen, name) for name in ("kind", "severity", "owner", "scheduler_id")}
    conditions: list[Any] = [
        incidents.c[name] == value for name, value in equal.items() if value is not None
    ]
    has_better_index = chosen.job or chosen.kind or chosen.owner or chosen.open
    if chosen.severity not in (None, "critical") and not has_better_index:
        conditions.append(text(MILD))  # SQLite uses a partial index only if it sees its condition.
    if chosen.open is not None:
        conditions.append(_OPEN if chosen.open else ~_OPEN)
    if chosen.short_waits is not None:
        conditions.append(_SHORT_WAIT if chosen.short_waits else ~_SHORT_WAIT)
    if chosen.since is not None:
        conditions.append(incidents.c.opened_at >= chosen.since)
    if chosen.until is not None:
        conditions.append(incidents.c.opened_at < chosen.until)
    if chosen.label is not None:
        conditions.append(search.has_label(incidents.c.labels, chosen.label))
    if chosen.host is not None:
        conditions.append(_on_host(chosen.host))
    if before is not None:
        conditions.append(incidents.c.id < before)
    return _load(connection, *conditions, limit=limit)


def _on_host(name: str) -> Any:
    """Return the SQL condition that a culprit ran on a host, with or without its domain."""
    host, listed = blame.canonical(name), incidents.c.culprit_hosts
    # The list has only the first few hosts, and a short wait blames none.
    blamed = exists().where(blames.c.incident_id == incidents.c.id, blames.c.host == host)
    with_domain = document(f"{host}.")[:-1]
    return blamed | search.holds(listed, document(host)) | search.holds(listed, with_domain)


def owners(connection: Connection, limit: int) -> list[str]:
    """Return the owners who have had an incident, in order."""
    query = select(incidents.c.owner).where(incidents.c.owner != "").distinct()
    return list(connection.scalars(query.order_by(incidents.c.owner).limit(limit)))


def open_counts(connection: Connection) -> list[tuple[int, str, str, str, int]]:
    """Count the open incidents of running worlds, as (job id, job name, kind, severity, count)."""
    by = [incidents.c[name] for name in ("job_id", "job_name", "kind", "severity")]
    is_open = incidents.c.id.in_(select(incidents.c.id).where(_OPEN))  # So it uses their index.
    found = connection.execute(select(*by, func.count()).where(is_open).group_by(*by))
    return [tuple(row) for row in found]


def steps_in_world(connection: Connection, world_id: int, limit: int) -> list[tuple[int, str]]:
    """Return the step and kind of a world's latest incidents that have a step, newest first."""
    query = select(incidents.c.step, incidents.c.kind).order_by(incidents.c.id.desc()).limit(limit)
    found = query.where(incidents.c.world_id == world_id, incidents.c.step.is_not(None))
    return [(step, kind) for step, kind in connection.execute(found)]


def open_new(
    connection: Connection, world_id: int, verdict: Verdict, picture: Picture, now: float
) -> int:
    """Store a new incident with an empty timeline, and return its id."""
    origin = connection.execute(
        select(*jobs.c["id", "name", "simulated", "owner", "scheduler_id", "labels"])
        .add_columns(*worlds.c["size", "step", "role"])
        .join(worlds)
        .where(worlds.c.id == world_id)
    ).one()
    created = insert(incidents).values(
        job_id=origin.id,
        job_name=origin.name,
        simulated=origin.simulated,
        owner=origin.owner,
        scheduler_id=origin.scheduler_id,
        labels=origin.labels,
        world_id=world_id,
        world_size=origin.size,
        role=origin.role,
        topic=topic_of(verdict),
        timeline="[]",
        opened_at=now,
        **_picture_columns(picture),
        **{"step": origin.step} | _verdict_columns(verdict, now),
    )
    return int(connection.execute(created.returning(incidents.c.id)).scalar_one())


def holds(incident: OpenIncident, verdict: Verdict) -> bool:
    """Whether the incident's stored verdict is already this one."""
    return _stored_form(incident.verdict) == _stored_form(verdict)


def revise(
    connection: Connection, incident: OpenIncident, verdict: Verdict, now: float
) -> OpenIncident:
    """Store a new verdict for the incident, and return the incident with it."""
    _update(connection, incident.id, **_verdict_columns(verdict, now))
    fields = {"driver_phase": None, **msgspec.structs.asdict(verdict)}
    return msgspec.structs.replace(incident, **fields, updated_at=now)


def replace_picture(connection: Connection, incident_id: int, picture: Picture) -> None:
    _update(connection, incident_id, **_picture_columns(picture))


def resolve(connection: Connection, incident_id: int, now: float, recovered: bool = False) -> None:
    """Close an incident. `recovered` says that the fault ended by itself."""
    _update(connection, incident_id, resolved_at=now, recovered=recovered)


def mute(connection: Connection, incident_id: int, until: float | None) -> None:
    """Mute an incident's alerts until a time, or unmute them with None."""
    _update(connection, incident_id, muted_until=until)


def note_abort(connection: Connection, incident_id: int, at: float, scope: Scope = "job") -> None:
    """Record, also in the timeline, what `rankpulse run --abort-on` was told to end.

    The incident becomes a critical failure, if it was an advisory. Hosts may repeat each other.
    """
    rows = connection.execute(select(*_BRIEF).where(incidents.c.id == incident_id)).mappings().all()
    for row in rows:
        incident = msgspec.convert(_fields(row), Incident)
        if incident.abort.ended in (scope, "job"):
            return
        _update(
            connection,
            incident_id,
            aborted_at=incident.aborted_at or at,
            abort=document(msgspec.structs.replace(incident.abort, ended=scope)),
            topic="failure",
            severity="critical",
            verdict=document(msgspec.json.decode(row["verdict"]) | {"severity": "critical"}),
        )
        add_event(connection, incident_id, at, ENDINGS[scope])


def note_requeue(connection: Connection, incident_id: int, at: float, requeue: Requeue) -> None:
    """Record, also in the timeline, what `rankpulse run --requeue` did after this failure."""
    for incident in with_ids(connection, [incident_id]):
        if incident.abort.requeue != requeue:
            done = msgspec.structs.replace(incident.abort, requeue=requeue)
            _update(connection, incident_id, abort=document(done))
            add_event(connection, incident_id, at, requeue.sentence)


def outputs(connection: Connection, incident_id: int) -> dict[str, str]:
    """Return the end of the job's output that is kept with an incident, by host."""
    stored = connection.scalar(select(incidents.c.outputs).where(incidents.c.id == incident_id))
    return msgspec.json.decode(stored or "{}", type=dict[str, str])


def add_output(connection: Connection, incident_id: int, host: str, output: str) -> None:
    """Keep the end of one host's output with an incident, replacing any earlier one."""
    kept = outputs(connection, incident_id) | {host: output}
    _update(connection, incident_id, outputs=document(kept))


def note_end(
    connection: Connection, incident_id: int, at: float | None, silent: bool = False
) -> None:
    """Record when the incident's world ended or fell `silent`, or with None that it runs again."""
    _update(connection, incident_id, ended_at=at, silent=silent)


def note_deletion(connection: Connection, job_id: int, now: float) -> None:
    """Record that a job is deleted. Its incidents that were going on have ended with it."""
    its = update(incidents).where(incidents.c.job_id == job_id)
    connection.execute(its.where(_OPEN).values(ended_at=now))
    connection.execute(its.values(job_deleted_at=now))


def add_event(connection: Connection, incident_id: int, at: float, text: str) -> None:
    """Add an event to the timeline, in order of time. A full timeline loses its middle event."""
    stored = connection.scalar(select(incidents.c.timeline).where(incidents.c.id == incident_id))
    events = [*msgspec.json.decode(stored or "[]", type=list[Event]), Event(at, text)]
    if len(events) > _MAX_EVENTS:
        del events[_MAX_EVENTS // 2]  # How it began and how it ended matter most.
    _update(connection, incident_id, timeline=document(sorted(events, key=lambda each: each.at)))


def _stored_form(verdict: Verdict) -> dict[str, Any]:
    """Return the verdict's fields, and under "fallout" the indexes of its `Fallout` evidence."""
    fields = msgspec.structs.asdict(verdict)
    fields["evidence"] = msgspec.to_builtins(verdict.evidence)
    if fallout := [n for n, each in enumerate(verdict.evidence) if isinstance(each, Fallout)]:
        fields["fallout"] = fallout
    return fields


def _verdict_columns(verdict: Verdict, now: float) -> dict[str, Any]:
    columns: dict[str, Any] = {"kind": verdict.kind, "severity": verdict.severity}
    if verdict.since_step is not None:  # A late rank can show that it began earlier.
        columns["step"] = verdict.since_step
    return {**columns, "verdict": document(_stored_form(verdict)), "updated_at": now}


def _picture_columns(picture: Picture) -> dict[str, Any]:
    hosts = dict.fromkeys(culprit.host for culprit in picture.culprits if culprit.host)
    return {"picture": document(picture), "culprit_hosts": document(list(hosts))}


def _update(connection: Connection, incident_id: int, **values: Any) -> None:
    connection.execute(update(incidents).where(incidents.c.id == incident_id).values(**values))
