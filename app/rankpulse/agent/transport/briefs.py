"""Shortens a host's reports to briefs, which leave out what the server has already.

A rank's groups and steps become arrays. Its slow readings, the details, go only now and then, or at
once if they show trouble. Stacks and operations go once for all ranks that have the same, and
operations are afterwards only named. The server checks that it has whatever a brief leaves out, and
otherwise wants it whole. Nothing is shortened until the server has said that it takes briefs.
"""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from rankpulse.agent.transport.outcomes import Answer
from rankpulse.common.digest import digest
from rankpulse.report.limits import STILL_AFTER

if TYPE_CHECKING:
    from rankpulse.report.payload import Details, GroupState, Operation, Report, Step

MEMORY_HIGH = 0.8  # Above this share of its limit, each reading of a cgroup's memory is sent.
_DETAILS = ("waiting", "gpu", "memory", "host_usage", "device_usage", "replicas")
_GPU_TROUBLE = ("throttled", "ecc_errors", "xids", "lost", "unanswered_for")
# A rank keeps only its latest five checks, and the server needs the same ones from all ranks.
_UNSENT_CHECKS = 1
_NOTHING = None, None  # A group's `pending` and `recent`, if it has neither.

_named: deque[tuple[object, str]] = deque(maxlen=16)  # The latest parts, with their names.


class _Operations(NamedTuple):
    """A rank's operations as it gave them, and as a brief carries them."""

    given: list[tuple[Operation | None, list[Operation] | None]]
    name: str
    entries: list[object]
    # Sends and receives, with their groups' places. They name peers, so ranks cannot share them.
    transfers: list[tuple[int, Operation]]


class _Sent(NamedTuple):
    """What a process's brief has given the server."""

    edition: int  # The clock, in milliseconds, of the report that its details are from.
    details: Details
    operations: _Operations | None


class Abridger:
    """Turns each batch of reports into briefs, and learns from the answer what the server holds."""

    def __init__(self) -> None:
        self._details_interval: float | None = None
        self._held: dict[str, _Sent] = {}
        self._posted: dict[str, _Sent] = {}

    @property
    def is_on(self) -> bool:
        """Whether the server takes briefs."""
        return self._details_interval is not None

    def batch(self, reports: Iterable[Report]) -> dict[str, Any]:
        """Return the batch for some processes' reports, less its `clock`."""
        if not self.is_on:
            return {"reports": list(reports)}
        self._posted = {}
        batch: dict[str, Any] = {"reports": [], "briefs": [], "stacks": {}, "operations": {}}
        batch["briefs"] = [self._brief(report, batch) for report in reports]
        return batch

    def take(self, answer: Answer) -> set[str]:
        """Note the answer to the last batch. Return the processes whose reports must go again."""
        posted, self._posted, self._details_interval = self._posted, {}, answer.details_interval
        if not self.is_on:  # An older server, which has passed over any briefs.
            self._held = {}
            return set(posted)
        again = set()
        for receipt in answer.receipts:
            held, wants = self._held.pop(receipt.process, None), receipt.wants
            if held and "whole" in wants:
                again.add(receipt.process)
            elif receipt.process in posted and not (receipt.error or "identity" in wants):
                self._held[receipt.process] = posted[receipt.process]
        return again

    def _brief(self, report: Report, batch: dict[str, Any]) -> dict[str, Any]:
        """Return a report as a brief, and add to `batch` what that names."""
        held, state = self._held.get(report["process"]), dict(report["state"])
        groups = cast("list[GroupState]", state.pop("groups", ()))
        details = cast("Details", {name: state.pop(name) for name in _DETAILS if name in state})
        details["keys"] = [group["key"] for group in groups]
        brief: dict[str, Any] = {**report, "state": state}
        if steps := brief.pop("steps", None):
            brief["records"] = _records(steps)
        if held and not self._details_are_due(details, held, report):
            edition, details = held.edition, held.details
        else:
            edition, brief["details"] = round(report["clock"] * 1000), details
        brief["edition"], before = edition, held.operations if held else None
        if operations := _operations(groups, before):
            brief["operations"] = operations.name
            if not before or before.name != operations.name:
                batch["operations"][operations.name] = operations.entries
        brief["positions"] = _positions(groups, operations)
        if "stacks" in report:
            brief["stacks"] = _name_of(report["stacks"])
            batch["stacks"][brief["stacks"]] = report["stacks"]
        self._posted[report["process"]] = _Sent(edition, details, operations)
        return brief

    def _details_are_due(self, details: Details, held: _Sent, report: Report) -> bool:
        if details == held.details:
            return False
        age, state = report["clock"] - held.edition / 1000, report["state"]
        # Reports are not exactly an interval apart. In a stop, the server has more urgent work.
        patience = 0.9 if state.get("still", 0) < STILL_AFTER else 2
        is_old = age >= patience * (self._details_interval or 0)
        is_absent = state.get("exit") or state.get("frozen")
        return bool(is_old or is_absent or _cannot_wait(details, held.details))


def _cannot_wait(details: Details, held: Details) -> bool:
    """Whether new details may change a verdict, or the server cannot do with those that it has."""
    if details["keys"] != held["keys"] or details.keys() != held.keys():
        return True
    if (memory := details.get("memory")) and memory["used"] >= MEMORY_HIGH * memory["limit"]:
        return True
    gpu, was = details.get("gpu", {}), held.get("gpu", {})
    if list(map(gpu.get, _GPU_TROUBLE)) != list(map(was.get, _GPU_TROUBLE)):
        return True
    if _grows(details) or _grows(held):
        return True
    replicas, known = details.get("replicas", []), held.get("replicas", [])
    return replicas != known and (
        len(replicas) != len(known)
        or any(
            sum(check not in old["checks"] for check in new["checks"]) > _UNSENT_CHECKS
            for new, old in zip(replicas, known, strict=True)
        )
    )


def _grows(details: Details) -> bool:
    return "growth" in details.get("host_usage", ()) or "growth" in details.get("device_usage", ())


def _records(steps: list[Step]) -> list[object]:
    """Return step records in the columns of `schema.Records`."""
    runs: list[tuple[tuple[str, ...], int, list[int], list[Iterable[object]]]] = []
    for each in steps:
        names = tuple(each["metrics"])
        if not runs or runs[-1][0] != names or runs[-1][1] + len(runs[-1][2]) != each["index"]:
            runs.append((names, each["index"], [], []))
        runs[-1][2].append(each["step"])
        runs[-1][3].append(each["metrics"].values())
    return [(*run, list(zip(*rows, strict=True))) for *run, rows in runs]


def _positions(groups: list[GroupState], operations: _Operations | None) -> list[object]:
    """Return the groups' states in the columns of `schema.Positions`."""
    return [
        [group["seq"] for group in groups],
        [group.get("still", 0) for group in groups],
        [group.get("rhythm") for group in groups],
        [
            (place, group.get("exact", True), group.get("blind", False), group.get("replayed", 0))
            for place, group in enumerate(groups)
            if "exact" in group or "blind" in group or "replayed" in group
        ],
        operations.transfers if operations else [],
    ]


def _operations(groups: list[GroupState], before: _Operations | None) -> _Operations | None:
    """Return the groups' operations in the form that ranks can share, or None if they have none.

    Times of issue differ from rank to rank, and only their order matters, so they are numbered.
    """
    given = [(group.get("pending"), group.get("recent")) for group in groups]
    if given.count(_NOTHING) == len(given):
        return None
    if before and before.given == given:
        return before
    every = [each for pending, recent in given for each in (pending, *(recent or ())) if each]
    times = sorted({each["issued"] for each in every if "issued" in each})
    order = {time: number for number, time in enumerate(times, 1)}

    def numbered(each: Operation) -> Operation:
        return {**each, "issued": order[each["issued"]]} if "issued" in each else each

    entries: list[object] = []
    transfers = []
    for place, (pending, recent) in enumerate(given):
        if pending and pending.get("p2p"):
            transfers.append((place, numbered(pending)))
            pending = None
        entries.append([pending and numbered(pending), list(map(numbered, recent or ()))])
    return _Operations(given, _name_of(entries), entries, transfers)


def _name_of(part: object) -> str:
    """Return a hash of some stacks or operations. Comparing is cheaper, so that is tried first."""
    for known, name in tuple(_named):
        if known == part:
            return name
    _named.appendleft((part, name := digest(json.dumps(part))))
    return name
