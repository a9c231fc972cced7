"""Separates the runs of a job that restarted, so that one's ranks are not judged by another's."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from rankpulse.postmortem.facts import Counters, Death, Dismissal, Fact, Facts, Restart, Timeout

MAX_ATTEMPTS = 10
_ATTEMPT_FOLDER = re.compile(r"(?:^|/)attempt_(\d{1,6})/")
# Longer than the usual timeouts, after which the last victim of a fault has given up.
_LONGEST_FALLOUT = 4 * 3600
_FAILURES = (Death, Timeout, Counters, Dismissal)


def separate(logs: list[Facts]) -> list[Facts]:
    """Oldest first. Every log's last run is taken to be the same run."""
    logs = [facts for facts in logs if facts]
    folders = [_ATTEMPT_FOLDER.search(facts[0].line.file) for facts in logs]
    latest = max((int(folder[1]) for folder in folders if folder), default=0)
    by_age: dict[int, Facts] = defaultdict(Facts)
    for facts, folder in zip(logs, folders, strict=True):
        for age, run in enumerate(reversed(_runs(facts)), latest - int(folder[1]) if folder else 0):
            by_age[age] += run
    return [by_age[age] for age in sorted(by_age, reverse=True)] or [Facts()]


def _runs(facts: Facts) -> list[Facts]:
    summarised = {death.line.pid for death in facts.of(Death) if _is_summary(death)}
    runs: list[Facts] = []
    marks: dict[object, object] = {}
    for part in _parts(facts):
        own = _marks(part, summarised)
        contradicts = any(marks.get(key, value) != value for key, value in own.items())
        if not runs or contradicts or _is_later_run(runs[-1], part):
            runs.append(Facts())
            marks = {}
        runs[-1] += part
        marks |= own
    return runs


def _parts(facts: Facts) -> Iterator[Facts]:
    """Cut wherever a run may have ended. The logs of two hosts, joined, look the same there."""
    part, reported, at = Facts(), False, None
    for fact in facts:
        by_launcher = isinstance(fact, Death) and bool(fact.launcher)
        opens = not by_launcher or fact.line.local_rank is not None
        gap = at and fact.line.at and fact.line.at - at > _LONGEST_FALLOUT
        if part and (gap or isinstance(part[-1], Restart) or (reported and opens)):
            yield part
            part, reported = Facts(), False
        part.append(fact)
        reported, at = reported or by_launcher, fact.line.at or at
    yield part


def _marks(part: Facts, summarised: set[int]) -> dict[object, object]:
    """What can have only one value in one run."""
    marks: dict[object, object] = {}
    for fact in part:
        line = fact.line
        if isinstance(fact, Counters) and line.rank is not None and line.in_default_group:
            marks.setdefault(("completed", line.role, line.rank), fact.completed)
        elif isinstance(fact, Death) and _is_summary(fact):
            marks["pid", line.rank] = line.pid
        elif isinstance(fact, Death) and fact.launcher == "torchrun" and line.pid:
            # torchrun reports each failure of its workers, but sums up only the last.
            if line.pid not in summarised:
                marks["torchrun", line.stream, line.logger_pid] = line.pid
            else:
                marks.setdefault(("torchrun", line.stream, line.logger_pid), "last")
    return marks


def _is_summary(death: Death) -> bool:
    return death.launcher == "torchrun" and bool(death.line.pid) and death.line.local_rank is None


def _is_later_run(run: Facts, part: Facts) -> bool:
    ended, began = _first_failure_time(reversed(run)), _first_failure_time(iter(part))
    return isinstance(run[-1], Restart) or bool(ended and began - ended > _LONGEST_FALLOUT)


def _first_failure_time(facts: Iterator[Fact]) -> float:
    failures = (fact for fact in islice(facts, 100) if isinstance(fact, _FAILURES))
    return next((fact.line.at for fact in failures if fact.line.at), 0)
