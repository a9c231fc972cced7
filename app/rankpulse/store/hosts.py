"""Counts how often each host has been a culprit, and decides which ones Slurm should exclude."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain
from operator import attrgetter

import msgspec
from sqlalchemy import Connection, func, or_, select

from rankpulse.store import blame
from rankpulse.store.blame import canonical as canonical
from rankpulse.store.recent_blames import PLAIN_NAME, Blame, Index, RecentBlames
from rankpulse.store.sql.schema import blames, incidents, worlds

_LATEST = 5  # How many of its incidents a host lists.
_BEST_KNOWN_FIRST = ("slurm", "kubernetes", "container", "machine", None)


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


class HostCounts:
    """Counts the hosts of a period, and at later calls only those whose blames have changed."""

    def __init__(self) -> None:
        self._blames, self._by_host = RecentBlames(with_details=True), Index("host")
        self._cleared: dict[tuple[str, str], float] = {}  # By name and cluster.
        self._by_name: dict[str, list[Host]] = {}  # Clusters can have hosts of one name.

    def __len__(self) -> int:
        return len(self._blames)

    def culprits(self, connection: Connection, since: float, changed_since: float) -> Culprits:
        """Return the hosts that incidents have blamed since a time.

        `changed_since` is as from `Kept.borrow`.
        """
        changes = self._blames.update(connection, since, changed_since)
        self._by_host.replace(changes.gone, changes.added)
        names = {each.host for each in chain(*changes)}
        cleared = {(h.name, h.cluster): h.cleared_at for h in blame.cleared(connection, since)}
        names.update(name for (name, _), _ in cleared.items() ^ self._cleared.items())
        self._cleared = cleared
        for name in names:
            self._by_name.pop(name, None)
        blamed = filter(None, map(self._by_host.groups.get, names))
        for host in _count(connection, blamed, cleared):
            self._by_name.setdefault(host.name, []).append(host)
        counted = sorted(
            chain(*self._by_name.values()),
            key=lambda host: (-host.jobs, -host.incidents, host.name, host.cluster, host.simulated),
        )
        return Culprits(counted, self._blames.counted_since)


def culprits(connection: Connection, since: float) -> Culprits:
    """Return the hosts that incidents have blamed since a time, counted afresh."""
    return HostCounts().culprits(connection, since, time.time())


def _count(
    connection: Connection, by_name: Iterable[list[Blame]], cleared: dict[tuple[str, str], float]
) -> list[Host]:
    """Return the hosts that lists of blames are about. Each list is of one name."""
    groups = [group for named in by_name for group in _by_host(named, cleared)]
    best_known = [_best_known(own) for _, own in groups]
    in_slurm = [(each.incident_id, each.host) for each in best_known if each.host_kind == "slurm"]
    reported = blame.as_reported(connection, in_slurm)
    return [
        _host(cluster, own, best.host_kind, _slurm_name(best, reported))
        for (cluster, own), best in zip(groups, best_known, strict=True)
    ]


def _by_host(
    named: list[Blame], cleared: dict[tuple[str, str], float]
) -> list[tuple[str, list[Blame]]]:
    """Return the cluster of each host of one name, with its blames since it was cleared."""
    name, known = named[0].host, {each.cluster for each in named} - {""}
    # An agent that names no cluster is on the node of its name, if only one cluster has one.
    default = next(iter(known)) if len(known) == 1 else ""
    everywhere = cleared.get((name, ""), 0)
    repaired_at = {each: max(cleared.get((name, each), 0), everywhere) for each in (*known, "")}
    groups: dict[tuple[str, bool], list[Blame]] = defaultdict(list)
    for each in sorted(named, key=attrgetter("opened_at", "incident_id"), reverse=True):
        cluster = each.cluster or default
        if each.opened_at > repaired_at[cluster]:
            groups[cluster, each.simulated].append(each)
    return [(cluster, own) for (cluster, _), own in groups.items()]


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


def _best_known(own: list[Blame]) -> Blame:
    """Return the newest of the blames that say best what kind of host it is."""
    return next(each for kind in _BEST_KNOWN_FIRST for each in own if each.host_kind == kind)


def _host(cluster: str, own: list[Blame], host_kind: str | None, node: str | None) -> Host:
    kinds = {each.incident_id: each.kind for each in own}
    suspect = [each for each in own if each.counts]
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


def _slurm_name(own: Blame, reported: dict[tuple[int, str], str]) -> str | None:
    """Return the name by which Slurm knows a host, or None if Slurm might refuse it."""
    name = reported[own.incident_id, own.host] if own.host_kind == "slurm" else own.host
    is_node = own.host_kind in ("slurm", None) and own.names_a_machine
    return name if is_node and PLAIN_NAME.fullmatch(name) else None
