"""Adds up the GPU-hours that all jobs used and lost over a period."""

from __future__ import annotations

from collections import defaultdict
from typing import Literal, get_args

import msgspec
from sqlalchemy import Connection

from rankpulse.store import accounts, hosts, incidents
from rankpulse.store.accounts import ACTIVITIES, Account, Activity

Grouping = Literal["cause", "owner", "label", "host", "job"]
GROUPINGS: tuple[Grouping, ...] = get_args(Grouping)
# The cause of a restart that followed no incident, such as a preemption or a time limit.
INTERRUPTED = "interrupted"
_COSTLIEST = 10
# Earlier incidents can cost time within the period, and show that a fault follows its job.
_BLAMES_BEFORE = 30 * 86400


class Hours(msgspec.Struct):
    """The GPU-hours of one cause, owner, label, host or job.

    Downtime is lost but not used, so more can be lost than was used. A host has lost what the
    incidents that count against it have cost.
    """

    name: str
    used: float = 0
    lost: float = 0
    job_id: int | None = None


class Cost(msgspec.Struct):
    """What an incident cost within the period, in GPU-hours."""

    incident: int
    job_id: int
    job_name: str
    kind: str
    summary: str
    opened_at: float
    lost: float
    activities: dict[Activity, float]


class Fleet(msgspec.Struct):
    """The GPU-hours of all jobs from `since` to `until`. Each list has the most lost first."""

    since: float
    until: float
    simulated: bool
    used: float
    lost: float
    activities: dict[Activity, float]
    by: dict[Grouping, list[Hours]]
    costliest: list[Cost]


class _Sum(msgspec.Struct, gc=False):
    used: float = 0
    lost: float = 0

    def add(self, used: float, lost: float) -> None:
        self.used += used
        self.lost += lost


_Groups = dict[Grouping, dict[tuple[str, int | None], _Sum]]  # By name, and a job's by its id too.


def between(connection: Connection, since: float, until: float, simulated: bool) -> Fleet:
    """Return the hours of the real jobs, or of the `simulated` ones, between two times."""
    rows = accounts.totals(connection, since, until, simulated)
    jobs = accounts.active(connection, since, until)
    blamed = hosts.at_fault_by_incident(connection, since - _BLAMES_BEFORE)
    activities = dict.fromkeys(ACTIVITIES, 0.0)
    groups: _Groups = {by: defaultdict(_Sum) for by in GROUPINGS}
    attempts: dict[tuple[int, int], _Sum] = defaultdict(_Sum)
    costs: dict[int, dict[Activity, float]] = defaultdict(dict)
    for account_id, attempt, activity, incident_id, kind, device_seconds in rows:
        if account_id not in jobs:
            continue  # It was merged into another between the two queries.
        hours = device_seconds / 3600
        used = 0 if activity == "down" else hours
        lost = hours if accounts.is_lost(activity, incident_id) else 0
        activities[activity] += hours
        attempts[account_id, attempt].add(used, lost)
        if lost:
            groups["cause"][kind or INTERRUPTED, None].add(used, lost)
        if incident_id:
            cost = costs[incident_id]
            cost[activity] = cost.get(activity, 0) + hours
            for host in (at_fault := blamed.get(incident_id, ())):
                groups["host"][host, None].add(0, lost / len(at_fault))
    whole = _Sum()
    for (account_id, attempt), total in attempts.items():
        whole.add(total.used, total.lost)
        _share_out(groups, jobs[account_id], attempt, total)
    ranked = {by: _ranked(found) for by, found in groups.items()}
    costliest = _costliest(connection, costs)
    return Fleet(since, until, simulated, whole.used, whole.lost, activities, ranked, costliest)


def _share_out(groups: _Groups, account: Account, attempt: int, total: _Sum) -> None:
    """Add an attempt's hours to its owner, job, labels and hosts."""
    groups["owner"][account.owner, None].add(total.used, total.lost)
    groups["job"][account.name, account.id].add(total.used, total.lost)
    for key, value in account.labels.items():
        groups["label"][f"{key}={value}", None].add(total.used, total.lost)
    devices = account.hosts.get(attempt, {})
    all_devices = sum(devices.values())
    for host, count in devices.items():
        groups["host"][host, None].add(total.used * count / all_devices, 0)


def _ranked(group: dict[tuple[str, int | None], _Sum]) -> list[Hours]:
    found = [Hours(name, each.used, each.lost, job_id) for (name, job_id), each in group.items()]
    return sorted(found, key=lambda each: (-each.lost, -each.used, each.name))


def _costliest(connection: Connection, costs: dict[int, dict[Activity, float]]) -> list[Cost]:
    chosen = sorted(costs, key=lambda number: -sum(costs[number].values()))[:_COSTLIEST]
    found = [
        Cost(
            incident=each.id,
            job_id=each.job_id,
            job_name=each.job_name,
            kind=each.kind,
            summary=each.as_past().summary,
            opened_at=each.opened_at,
            lost=sum(costs[each.id].values()),
            activities=costs[each.id],
        )
        for each in incidents.with_ids(connection, chosen)
    ]
    return sorted(found, key=lambda cost: -cost.lost)
