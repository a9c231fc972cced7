"""Holds the blames of a period in memory, and judges which of them count against their nodes."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from functools import lru_cache
from itertools import chain, groupby, starmap
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Connection, case, select, union_all

from rankpulse.diagnosis import node_faults
from rankpulse.diagnosis.known_errors import catalogue
from rankpulse.diagnosis.verdict import Evidence
from rankpulse.store.blame import canonical
from rankpulse.store.sql.schema import blames, incidents, jobs

MAX_BLAMES = 200_000  # How many of the newest rows are counted, which bounds the memory.
_DETAILS = (*blames.c["device", "kind", "cluster"], incidents.c.opened_at)
# An exclusion list is pasted into a shell, so only plain names go in.
PLAIN_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_ROWS_AT_ONCE = 200  # Rows that are freed this soon cost the garbage collector nothing.
_FOLLOWS_JOB = 3  # On this many hosts, a fault that may be a bug is taken for its job's.
_NOT_RECORDED = "reason not recorded"
# For agents that do not say whose name they give: Docker's, SageMaker's and pods' usual names.
_CONTAINER = re.compile(
    r"[0-9a-f]{12}|algo-\d+(-\w+)?|.+-(master|worker|launcher|head)(-\d+)*"
    r"|.+-(?!\d+$)[bcdfghjklmnpqrstvwxz2456789]{5}"
)


class Blame(msgspec.Struct, gc=False, eq=False):
    """A stored row, with its host's canonical name, and what an old row left out."""

    host: str
    host_kind: str | None
    reason: str
    job_id: int
    job_name: str
    simulated: bool
    incident_id: int
    scheduler_id: str | None  # Its job's, if it was stored with no `host_kind`.
    verdict: str | None  # Its incident's, for a crash that was stored with no reason.
    # These four are read only `with_details`.
    device: str = ""
    kind: str = ""
    cluster: str = ""
    opened_at: float = 0
    names_a_machine: bool = False
    counts: bool = False  # Against its node.


class Changes(NamedTuple):
    """What an update did. A row that was changed is both `gone` and `added`."""

    gone: set[Blame]
    added: list[Blame]
    recounted: list[Blame]  # These have begun or ceased to count.


class _Verdict(msgspec.Struct):
    evidence: list[Evidence] = []


class Index:
    """Blames, grouped by some of their fields."""

    def __init__(self, *fields: str) -> None:
        self._key: Callable[[Blame], Hashable] = attrgetter(*fields)
        self.groups: dict[Any, list[Blame]] = {}

    def replace(self, gone: set[Blame], added: list[Blame]) -> list[list[Blame]]:
        """Drop some blames and add others. Return the groups that have changed, and remain."""
        key, groups = self._key, self.groups
        changed = defaultdict(list)
        for each in added:
            changed[key(each)].append(each)
        for name in changed.keys() | map(key, gone):
            changed[name] += [each for each in groups.pop(name, ()) if each not in gone]
        left = {name: group for name, group in changed.items() if group}
        groups |= left
        return list(left.values())


class RecentBlames:
    """The newest `MAX_BLAMES` blames since a time."""

    def __init__(self, with_details: bool = False) -> None:
        self.counted_since: float | None = None  # How far back they reach, if any are left out.
        self._details = _DETAILS if with_details else ()
        self._since, self._count = math.inf, 0
        self._by_incident: dict[int, tuple[Blame, ...]] = {}
        self._alike = Index("job_name", "reason")

    def __len__(self) -> int:
        return self._count

    def at_fault(self, incident_id: int) -> set[str]:
        """Return the hosts that may have caused an incident, even if they have been repaired."""
        return {each.host for each in self._by_incident.get(incident_id, ()) if each.counts}

    def update(self, connection: Connection, since: float, changed_since: float) -> Changes:
        """Move on to the period `since` a time. `changed_since` is as from `Kept.borrow`."""
        few = self._changes(connection, since, changed_since)
        gone, added = few or self._all(connection, since)
        self._since, self._count = since, self._count + len(added) - len(gone)
        for each in gone:
            self._by_incident.pop(each.incident_id, None)
        for number, own in groupby(added, attrgetter("incident_id")):
            self._by_incident[number] = tuple(own)
        judged = map(_judge, self._alike.replace(gone, added))
        return Changes(gone, added, list(chain.from_iterable(judged)))

    def _changes(
        self, connection: Connection, since: float, changed_since: float
    ) -> tuple[set[Blame], list[Blame]] | None:
        """Return the blames to drop and to add, or None if all must be read."""
        if since < self._since or self.counted_since is not None:
            return None
        changed = select(incidents.c.id).where(incidents.c.changed_at >= changed_since)
        at = incidents.c.opened_at
        too_old = select(incidents.c.id).where(at >= self._since, at < since)
        outdated = set(connection.scalars(union_all(changed, too_old)))
        added = _load(connection, _newest(since, *self._details).where(incidents.c.id.in_(changed)))
        outdated.update(each.incident_id for each in added)  # Some change between the queries.
        gone = {each for number in outdated for each in self._by_incident.get(number, ())}
        return (gone, added) if self._count + len(added) - len(gone) <= MAX_BLAMES else None

    def _all(self, connection: Connection, since: float) -> tuple[set[Blame], list[Blame]]:
        """Return the blames that are held, and those that are to take their place."""
        found = _load(connection, _newest(since, *self._details))
        self.counted_since = found[MAX_BLAMES - 1].opened_at if len(found) > MAX_BLAMES else None
        return set(chain.from_iterable(self._by_incident.values())), found[:MAX_BLAMES]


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
            *incidents.c["job_id", "job_name", "simulated", "id"],
            case((blames.c.host_kind.is_(None), scheduler_id.scalar_subquery())),
            case((lacks_reason, verdict.scalar_subquery())),
            *details,
        )
        .select_from(blames.join(incidents))
        .where(incidents.c.opened_at >= since, ~cancelled)
        .order_by(incidents.c.opened_at.desc(), incidents.c.id.desc())
    )


def _load(connection: Connection, query: Any) -> list[Blame]:
    """Return the blames of a query from `_newest`, up to one more than `MAX_BLAMES`."""
    found: list[Blame] = []
    for some in connection.execute(query.limit(MAX_BLAMES + 1)).partitions(_ROWS_AT_ONCE):
        found += starmap(Blame, some)
    for each in found:
        each.host, each.host_kind, is_machine = _describe(
            each.host, each.host_kind, each.scheduler_id or ""
        )
        each.names_a_machine = is_machine and not each.simulated
        if each.reason is None:
            each.reason, each.verdict = _old_reason(each.verdict), None
    return found


@lru_cache(maxsize=4096)
def _describe(host: str, kind: str | None, scheduler_id: str) -> tuple[str, str | None, bool]:
    """Return a host's canonical name, whose name that is, and whether it is a machine's.

    Where the agent did not say whose name it is, only a container is told.
    """
    name = canonical(host)
    is_slurm_job = re.fullmatch(r"\d+(_\d+)?", scheduler_id)
    if not (kind or is_slurm_job) and ("/" in scheduler_id or _CONTAINER.fullmatch(name)):
        kind = "container"
    return name, kind, kind != "container" and bool(PLAIN_NAME.fullmatch(name))


def _old_reason(verdict: str | None) -> str:
    """Return the reason of a row that was stored with none. A crash is judged by its error."""
    evidence = msgspec.json.decode(verdict or "{}", type=_Verdict).evidence
    found = catalogue.recognise(evidence[0].quote) if evidence else None
    return (node_faults.error_reason(found.known) or "") if found else _NOT_RECORDED


def _judge(alike: list[Blame]) -> list[Blame]:
    """Set which blames of one job name and reason count. Return those for which that is new."""
    counting = set(_counting(alike[0].reason, alike))
    changed = [each for each in alike if each.counts != (each in counting)]
    for each in changed:
        each.counts = not each.counts
    return changed


def _counting(reason: str, alike: list[Blame]) -> list[Blame]:
    """Of the blames of one job name and reason, return those that count against their nodes."""
    strength = node_faults.strength(reason)
    if not reason or strength == "weak":
        return []
    if strength == "firm" or reason == _NOT_RECORDED or len(alike) < _FOLLOWS_JOB:
        return alike
    struck = Counter([each.host for each in alike if each.names_a_machine])
    if len(struck) < _FOLLOWS_JOB:
        return alike
    ((likeliest, times),) = struck.most_common(1)
    if 2 * times <= struck.total():
        return []
    return [each for each in alike if each.host == likeliest]
