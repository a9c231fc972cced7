"""Counts how often each host has been a culprit, and decides which ones Slurm should exclude."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from functools import lru_cache
from itertools import starmap
from typing import Any

import msgspec
from sqlalchemy import Connection, case, func, or_, select

from rankpulse.diagnosis import node_faults
from rankpulse.diagnosis.known_errors import catalogue
from rankpulse.diagnosis.verdict import Evidence
from rankpulse.store import blame
from rankpulse.store.blame import canonical as canonical
from rankpulse.store.sql.schema import blames, incidents, jobs, worlds

MAX_BLAMES = 200_000  # How many of the newest rows are counted, which bounds the memory.
_ROWS_AT_ONCE = 200  # Rows that are freed this soon cost the garbage collector nothing.
_LATEST = 5  # How many of its incidents a host lists.
_FOLLOWS_JOB = 3  # On this many hosts, a fault that may be a bug is taken for its job's.
_NOT_RECORDED = "reason not recorded"
# The list is pasted into a shell, so only plain names go in.
_PLAIN = re.compile(r"\w[\w.-]*", re.ASCII)
# For agents that do not say whose name they give: Docker's, SageMaker's and pods' usual names.
_CONTAINER = re.compile(
    r"[0-9a-f]{12}|algo-\d+(-\w+)?|.+-(master|worker|launcher|head)(-\d+)*"
    r"|.+-(?!\d+$)[bcdfghjklmnpqrstvwxz2456789]{5}"
)
_BEST_KNOWN_FIRST = ("slurm", "kubernetes", "container", "machine", None)
_DETAILS = (*blames.c["device", "kind", "cluster"], *incidents.c["job_id", "opened_at"])


class Host(msgspec.Struct):
    """A host, with counts of the jobs and incidents in which it was a culprit.

    `reasons` counts the incidents that a node can have caused, and `suspect_jobs` their jobs.
    `node` is its name in Slurm, or null if it is not known to be a Slurm node.
    """

    name: str
    simulated: bool
    jobs: int
    incidents: int
    kinds: dict[str, int]
    devices: dict[str, int]
    last_at: float
    latest: list[int]  # Incident ids.
    host_kind: str | None  # As in a report's identity.
    cluster: str
    reasons: dict[str, int]
    suspect_jobs: int
    node: str | None


class Culprits(msgspec.Struct):
    """The hosts that a period's incidents blame, those of the most jobs first."""

    hosts: list[Host]
    counted_since: float | None  # How far back `MAX_BLAMES` reaches, if it left any out.


class _Blame(msgspec.Struct, gc=False):
    """A stored row, with its host's canonical name, and what an old row left out."""

    host: str
    host_kind: str | None
    reason: str
    job_name: str
    simulated: bool
    incident_id: int
    scheduler_id: str | None  # Its job's, if it was stored with no `host_kind`.
    verdict: str | None  # Its incident's, for a crash that was stored with no reason.
    # These are read only with `_DETAILS`.
    device: str = ""
    kind: str = ""
    cluster: str = ""
    job_id: int = 0
    opened_at: float = 0
    names_a_machine: bool = False


class _Verdict(msgspec.Struct):
    evidence: list[Evidence] = []


def culprits(connection: Connection, since: float) -> Culprits:
    """Return the hosts that incidents have blamed since a time."""
    found, has_more = _load(connection, since, *_DETAILS)
    by_name: dict[str, list[_Blame]] = defaultdict(list)
    for each in found:
        by_name[each.host].append(each)
    cleared = {
        (each.name, each.cluster): each.cleared_at for each in blame.cleared(connection, since)
    }
    groups = [group for named in by_name.values() for group in _by_host(named, cleared)]
    best_known = [_best_known(own) for _, own in groups]
    in_slurm = [(each.incident_id, each.host) for each in best_known if each.host_kind == "slurm"]
    reported = blame.as_reported(connection, in_slurm)
    counted = [
        _host(cluster, own, best.host_kind, _slurm_name(best, reported))
        for (cluster, own), best in zip(groups, best_known, strict=True)
    ]
    counted.sort(key=lambda host: (-host.jobs, -host.incidents, host.name, host.cluster))
    return Culprits(counted, found[-1].opened_at if has_more else None)


def _by_host(
    named: list[_Blame], cleared: dict[tuple[str, str], float]
) -> list[tuple[str, list[_Blame]]]:
    """Return the cluster of each host of one name, with its blames since it was last cleared."""
    name, known = named[0].host, {each.cluster for each in named} - {""}
    # An agent that names no cluster is on the node of its name, if only one cluster has one.
    default = next(iter(known)) if len(known) == 1 else ""
    everywhere = cleared.get((name, ""), 0)
    repaired_at = {each: max(cleared.get((name, each), 0), everywhere) for each in (*known, "")}
    groups: dict[tuple[str, bool], list[_Blame]] = defaultdict(list)
    for each in named:
        cluster = each.cluster or default
        if each.opened_at > repaired_at[cluster]:
            groups[cluster, each.simulated].append(each)
    return [(cluster, own) for (cluster, _), own in groups.items()]


def at_fault_by_incident(connection: Connection, since: float) -> dict[int, set[str]]:
    """Return the hosts that may have caused each incident since a time, even if since repaired."""
    blamed = defaultdict(set)
    for each in _load(connection, since)[0]:
        if each.reason:
            blamed[each.incident_id].add(each.host)
    return blamed


def exclusions(found: list[Host], min_jobs: int) -> dict[str, str]:
    """Return a value for `--exclude` for each cluster that has a culprit. It may be empty.

    Nodes whose cluster is not known are under "", unless only one cluster is known.
    """
    named = {host.cluster for host in found if host.node} - {""}
    default = next(iter(named)) if len(named) == 1 else ""
    nodes: dict[str, set[str]] = {cluster: set() for cluster in named}
    for host in found:
        if host.node and host.suspect_jobs >= min_jobs:
            nodes.setdefault(host.cluster or default, set()).add(host.node)
    return {cluster: ",".join(sorted(nodes[cluster])) for cluster in sorted(nodes)}


def nodes_at_fault(connection: Connection, job_id: int) -> list[str]:
    """Return the Slurm nodes that the job's latest failed attempt blames, as Slurm names them."""
    failure = (
        (incidents.c.job_id == job_id)
        & (incidents.c.topic == "failure")
        & (incidents.c.severity == "critical")
        & ~incidents.c.recovered
    )
    has_failed = or_(
        worlds.c.state.in_(("failed", "lost")),
        worlds.c.id.in_(select(incidents.c.world_id).where(failure)),
    )
    attempt = connection.scalar(
        select(func.max(worlds.c.attempt)).where(worlds.c.job_id == job_id, has_failed)
    )
    found = connection.execute(
        select(blames.c.incident_id, blames.c.host)
        .join(incidents)
        .join(worlds, worlds.c.id == incidents.c.world_id)
        .where(failure, worlds.c.attempt == attempt)
        .where(blames.c.host_kind == "slurm", blames.c.reason != "")
        .distinct()
    ).all()
    blamed = [(row.incident_id, row.host) for row in found]
    return sorted(set(blame.as_reported(connection, blamed).values()))


def _newest(since: float, *details: Any) -> Any:
    """Select blames, newest first, without those of a crash that proved to be a cancellation."""
    cancelled = (blames.c.kind == "crash") & incidents.c.recovered
    lacks_reason = (blames.c.kind == "crash") & blames.c.reason.is_(None)
    # Only an old blame needs these rows. Any other is read with just `ix_incidents_by_time`.
    whole = incidents.alias()
    verdict = select(whole.c.verdict).where(whole.c.id == blames.c.incident_id)
    scheduler_id = select(jobs.c.scheduler_id).where(jobs.c.id == incidents.c.job_id)
    return (
        select(
            *blames.c["host", "host_kind", "reason"],
            *incidents.c["job_name", "simulated", "id"],
            case((blames.c.host_kind.is_(None), scheduler_id.scalar_subquery())),
            case((lacks_reason, verdict.scalar_subquery())),
            *details,
        )
        .select_from(blames.join(incidents))
        .where(incidents.c.opened_at >= since, ~cancelled)
        .order_by(incidents.c.opened_at.desc(), incidents.c.id.desc())
    )


def _load(connection: Connection, since: float, *details: Any) -> tuple[list[_Blame], bool]:
    """Return the newest `MAX_BLAMES` blames since a time, and whether there are more.

    One that does not count against its node has no reason.
    """
    rows = connection.execute(_newest(since, *details).limit(MAX_BLAMES + 1))
    found: list[_Blame] = []
    for some in rows.partitions(_ROWS_AT_ONCE):
        found += starmap(_Blame, some)
    has_more = len(found) > MAX_BLAMES
    del found[MAX_BLAMES:]
    alike: dict[tuple[str, str], list[_Blame]] = defaultdict(list)
    for each in found:
        each.host, each.host_kind, is_machine = _describe(
            each.host, each.host_kind, each.scheduler_id or ""
        )
        each.names_a_machine = is_machine and not each.simulated
        if each.reason is None:
            each.reason, each.verdict = _old_reason(each.verdict), None
        alike[each.job_name, each.reason].append(each)
    for (_, reason), group in alike.items():
        for each in _excused(reason, group):
            each.reason = ""
    return found, has_more


@lru_cache(maxsize=4096)
def _describe(host: str, kind: str | None, scheduler_id: str) -> tuple[str, str | None, bool]:
    """Return a host's canonical name, whose name that is, and whether it is a machine's.

    Where the agent did not say whose name it is, only a container is told.
    """
    name = canonical(host)
    is_slurm_job = re.fullmatch(r"\d+(_\d+)?", scheduler_id)
    if not (kind or is_slurm_job) and ("/" in scheduler_id or _CONTAINER.fullmatch(name)):
        kind = "container"
    return name, kind, kind != "container" and bool(_PLAIN.fullmatch(name))


def _old_reason(verdict: str | None) -> str:
    """Return the reason of a row that was stored with none. A crash is judged by its error."""
    evidence = msgspec.json.decode(verdict or "{}", type=_Verdict).evidence
    found = catalogue.recognise(evidence[0].quote) if evidence else None
    return (node_faults.error_reason(found.known) or "") if found else _NOT_RECORDED


def _excused(reason: str, alike: list[_Blame]) -> list[_Blame]:
    """Of the blames of one job name and reason, return those that do not count against a node."""
    strength = node_faults.strength(reason)
    if strength == "weak":
        return alike
    if strength == "firm" or reason == _NOT_RECORDED or len(alike) < _FOLLOWS_JOB:
        return []
    struck = Counter([each.host for each in alike if each.names_a_machine])
    if len(struck) < _FOLLOWS_JOB:
        return []
    ((likeliest, times),) = struck.most_common(1)
    if 2 * times <= struck.total():
        return alike
    return [each for each in alike if each.host != likeliest]


def _best_known(own: list[_Blame]) -> _Blame:
    """Return the newest of the blames that say best what kind of host it is."""
    return next(each for kind in _BEST_KNOWN_FIRST for each in own if each.host_kind == kind)


def _host(cluster: str, own: list[_Blame], host_kind: str | None, node: str | None) -> Host:
    kinds = {each.incident_id: each.kind for each in own}
    suspect = [each for each in own if each.reason]
    reasons = dict.fromkeys([(each.incident_id, each.reason) for each in suspect])
    return Host(
        name=own[0].host,
        simulated=own[0].simulated,
        jobs=len({each.job_id for each in own}),
        incidents=len(kinds),
        kinds=dict(Counter(kinds.values()).most_common()),
        devices=dict(Counter([each.device for each in own]).most_common(8)),
        last_at=own[0].opened_at,
        latest=list(kinds)[:_LATEST],
        host_kind=host_kind,
        cluster=cluster,
        reasons=dict(Counter([reason for _, reason in reasons]).most_common()),
        suspect_jobs=len({each.job_id for each in suspect}),
        node=node,
    )


def _slurm_name(own: _Blame, reported: dict[tuple[int, str], str]) -> str | None:
    """Return the name by which Slurm knows a host, or None if Slurm might refuse it."""
    name = reported[own.incident_id, own.host] if own.host_kind == "slurm" else own.host
    is_node = own.host_kind in ("slurm", None) and own.names_a_machine
    return name if is_node and _PLAIN.fullmatch(name) else None
