"""Adds up the GPU-hours that all jobs used and lost over a period."""

from __future__ import annotations

import heapq
import math
import time
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import Any, Literal, get_args

import msgspec
from sqlalchemy import Connection

from rankpulse.store import accounts, incidents
from rankpulse.store.accounts import ACTIVITIES, Account, Activity
from rankpulse.store.recent_blames import RecentBlames

Grouping = Literal["cause", "owner", "label", "host", "job"]
GROUPINGS: tuple[Grouping, ...] = get_args(Grouping)
# The cause of a restart that followed no incident, such as a preemption or a time limit.
INTERRUPTED = "interrupted"
_COSTLIEST = 10
# Earlier incidents can cost time within the period, and show that a fault follows its job.
_BLAMES_BEFORE = 30 * 86400
_HOUR = 3_600_000_000  # In microseconds.
_MOST_OUTDATED = 1000  # Accounts, whose ids go into a query. With more, all are read.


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
    """Whole GPU-microseconds, so that taking a share out leaves exactly what was there."""

    used: int = 0
    lost: int = 0
    shares: int = 0


# A grouping, or "activity" or "all". Then a name, and a job's id.
_Key = tuple[str, str, int | None]
_ALL: _Key = "all", "", None


class _Entry(msgspec.Struct, gc=False):
    """What one account adds to the totals."""

    began_at: float  # The earliest of its periods that count.
    shares: list[tuple[_Key, int, int]]  # Used and lost.
    costs: dict[int, dict[Activity, float]]  # By incident.


class Ledger:
    """Adds up a period's accounts, and as the period moves on only those that have changed."""

    def __init__(self, simulated: bool) -> None:
        """It has the hours of the real jobs, or of the `simulated` ones."""
        self._simulated, self._since, self._until = simulated, math.inf, math.inf
        self._blames = RecentBlames()
        self._entries: dict[int, _Entry] = {}
        self._sums: dict[_Key, _Sum] = defaultdict(_Sum)

    def __len__(self) -> int:
        return len(self._blames) + sum(len(each.shares) for each in self._entries.values())

    def between(
        self, connection: Connection, since: float, until: float, changed_since: float
    ) -> Fleet:
        """Return the hours between two times. `changed_since` is as from `Kept.borrow`."""
        ids = self._outdated(connection, since, until, changed_since)
        if ids is None:
            self._entries.clear()
            self._sums.clear()
        for number in self._entries.keys() & (ids or ()):
            self._post(self._entries.pop(number), -1)
        rows = defaultdict(list)
        for row in accounts.totals(connection, since, until, self._simulated, ids):
            rows[row[0]].append(row)
        for number, account in accounts.active(connection, since, until, ids).items():
            if number in rows:
                self._entries[number] = _entry(account, rows[number], self._blames)
                self._post(self._entries[number], 1)
        self._since, self._until = since, until
        return self._fleet(connection)

    def _outdated(
        self, connection: Connection, since: float, until: float, changed_since: float
    ) -> set[int] | None:
        """Bring the blames up to date, and return the accounts to add up again, or None for all."""
        changes = self._blames.update(connection, since - _BLAMES_BEFORE, changed_since)
        if since < self._since or until < self._until:
            return None
        ids = accounts.changed(connection, changed_since, self._until, until)
        ids.update(number for number, entry in self._entries.items() if entry.began_at < since)
        ids.update(each.job_id for each in chain(*changes) if each.job_id in self._entries)
        return ids if len(ids) <= _MOST_OUTDATED else None

    def _post(self, entry: _Entry, sign: int) -> None:
        """Add an entry to the sums, or with a `sign` of -1 take it out."""
        for key, used, lost in entry.shares:
            total = self._sums[key]
            total.used += sign * used
            total.lost += sign * lost
            total.shares += sign
            if not total.shares:
                del self._sums[key]

    def _fleet(self, connection: Connection) -> Fleet:
        found: dict[str, list[Hours]] = defaultdict(list)
        for (by, name, job_id), total in self._sums.items():
            found[by].append(Hours(name, total.used / _HOUR, total.lost / _HOUR, job_id))
        whole = self._sums.get(_ALL, _Sum())
        spent = {each.name: each.used for each in found["activity"]}
        costs = (cost for entry in self._entries.values() for cost in entry.costs.items())
        return Fleet(
            since=self._since,
            until=self._until,
            simulated=self._simulated,
            used=whole.used / _HOUR,
            lost=whole.lost / _HOUR,
            activities={activity: spent.get(activity, 0.0) for activity in ACTIVITIES},
            by={by: sorted(found[by], key=_most_lost_first) for by in GROUPINGS},
            costliest=_costliest(connection, costs),
        )


def between(connection: Connection, since: float, until: float, simulated: bool) -> Fleet:
    """Return the hours of the real jobs, or of the `simulated` ones, added up afresh."""
    return Ledger(simulated).between(connection, since, until, time.time())


def _entry(account: Account, rows: list[Any], blames: RecentBlames) -> _Entry:
    """Share out an account's rows from `accounts.totals`."""
    entry = _Entry(math.inf, [], {})
    attempts: dict[int, _Sum] = defaultdict(_Sum)
    for _, attempt, activity, incident_id, kind, began_at, device_seconds in rows:
        entry.began_at = min(entry.began_at, began_at)
        amount = round(device_seconds * 1e6)
        used = 0 if activity == "down" else amount
        lost = amount if accounts.is_lost(activity, incident_id) else 0
        attempts[attempt].used += used
        attempts[attempt].lost += lost
        entry.shares.append((("activity", activity, None), amount, 0))
        if lost:
            entry.shares.append((("cause", kind or INTERRUPTED, None), used, lost))
        if incident_id:
            cost = entry.costs.setdefault(incident_id, {})
            cost[activity] = cost.get(activity, 0) + amount / _HOUR
            for host in (at_fault := blames.at_fault(incident_id)):
                entry.shares.append((("host", host, None), 0, lost // len(at_fault)))
    whole: list[_Key] = [_ALL, ("owner", account.owner, None), ("job", account.name, account.id)]
    whole += [("label", f"{key}={value}", None) for key, value in account.labels.items()]
    for attempt, total in attempts.items():
        entry.shares += [(key, total.used, total.lost) for key in whole]
        devices = account.hosts.get(attempt, {})
        all_devices = sum(devices.values())
        for host, count in devices.items():
            entry.shares.append((("host", host, None), total.used * count // all_devices, 0))
    return entry


def _most_lost_first(hours: Hours) -> tuple[float, float, str, int]:
    return -hours.lost, -hours.used, hours.name, hours.job_id or 0


def _costliest(
    connection: Connection, costs: Iterable[tuple[int, dict[Activity, float]]]
) -> list[Cost]:
    chosen = dict(heapq.nlargest(_COSTLIEST, costs, lambda each: (sum(each[1].values()), each[0])))
    found = [
        Cost(
            incident=each.id,
            job_id=each.job_id,
            job_name=each.job_name,
            kind=each.kind,
            summary=each.as_past().summary,
            opened_at=each.opened_at,
            lost=sum(chosen[each.id].values()),
            activities=chosen[each.id],
        )
        for each in incidents.with_ids(connection, list(chosen))
    ]
    return sorted(found, key=lambda cost: -cost.lost)
