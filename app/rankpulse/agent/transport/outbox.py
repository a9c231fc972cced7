"""Completes a rank's reports, and repeats each part until the server has confirmed it.

Every report holds the rank's whole state, so a newer one can replace one that was not delivered.
The identity, the stacks and the profile are large and seldom change, so they are left out while the
server is known to hold them. Steps and spans are sent until a receipt confirms them.
"""

from __future__ import annotations

import json
import os
import time
from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

from rankpulse.agent.crash_files.shared_position import stepping
from rankpulse.agent.progress.spans import Spans, Timed
from rankpulse.agent.transport.outcomes import Receipt
from rankpulse.common import secrets

if TYPE_CHECKING:
    from rankpulse.agent.crash_files.shared_position import FirstStep
    from rankpulse.agent.progress.finiteness import FinitenessTracker
    from rankpulse.report.payload import Identity, Profile, Report, Span, State, Step, Thread

# The most metric values in one report. It is far below the server's limit, because a report that
# is rejected for its size loses the rank's state too.
MAX_STEP_VALUES = 4000
_MAX_PATH = 300


class Steps(Protocol):
    """What an outbox needs of `progress.steps.Steps`. The simulator has its own."""

    first: FirstStep | None
    latest: tuple[int, float] | None
    dropped: int
    finiteness: FinitenessTracker

    def unsent(self) -> list[Step]: ...

    def confirm(self, index: int, stored: bool) -> None: ...


class _Sent(NamedTuple):
    """What a report held, kept until its receipt or that of a later report arrives."""

    clock: float
    parts: dict[str, Any]
    last_step: int | None
    spans: list[Timed]


def encode(report: Mapping[str, object]) -> bytes:
    """Return a report, or another message, as compact JSON in UTF-8, with its secrets hidden."""
    report = secrets.hide_in_report(report)
    # Paths and messages can hold lone surrogates, which are not valid in JSON.
    return json.dumps(report, separators=(",", ":"), ensure_ascii=False).encode(errors="replace")


def with_safe_path(span: Span) -> Span:
    """Return the span with its path's secrets hidden. A long path keeps its end."""
    return {**span, "path": secrets.hide(span["path"])[-_MAX_PATH:]} if span["path"] else span


class Outbox:
    """Tracks what the server holds of one rank. `process` is the random id in its reports."""

    def __init__(self, steps: Steps, started_at: float, spans: Spans | None = None) -> None:
        self.process = os.urandom(12).hex()
        self._steps, self._spans, self._started_at = steps, spans, started_at
        self._confirmed: dict[str, Any] = {}
        self._sent: deque[_Sent] = deque(maxlen=32)
        self._clock = 0.0

    def report(
        self,
        state: State,
        identity: Identity,
        stacks: list[Thread] | None = None,
        profile: Profile | None = None,
    ) -> Report:
        """Return the next report, and remember what it held.

        The identity, the stacks and the profile are left out if the server has confirmed the same
        value, and no unanswered report may have replaced it. Each report's `clock` is higher than
        the last, because a receipt names its report by that.
        """
        self._clock = max(round(time.monotonic(), 3), round(self._clock + 0.001, 3))
        in_doubt = {name for sent in self._sent for name in sent.parts}
        parts: dict[str, Any] = {
            name: part
            for name, part in (("identity", identity), ("stacks", stacks), ("profile", profile))
            if part is not None and (name in in_doubt or part != self._confirmed.get(name))
        }
        steps, values = [], 0
        for step in self._steps.unsent():
            if (values := values + len(step["metrics"])) > MAX_STEP_VALUES:
                break
            steps.append(step)
        spans = self._spans.unsent() if self._spans else []
        last_step = max((step["index"] for step in steps), default=None)
        self._sent.append(_Sent(self._clock, parts, last_step, spans))
        finite = dict(self._steps.finiteness.payload)
        report: Report = {
            "process": self.process,
            "clock": self._clock,
            "started": round(self._started_at, 3),
            "state": {**state, "finite": finite, "dropped_steps": self._steps.dropped},
            "steps": steps,
        }
        if (latest := self._steps.latest) and (first := self._steps.first):
            since = stepping(first, latest[1], self._clock)
            report["state"] |= {"step": latest[0], "stepping": since}
        if spans:
            report["spans"] = [with_safe_path(span.payload()) for span in spans]
        return cast("Report", report | parts)

    @property
    def has_unsent(self) -> bool:
        """Whether any step or span has yet to be confirmed."""
        return bool(self._steps.unsent() or (self._spans and self._spans.unsent()))

    @property
    def is_answered(self) -> bool:
        """Whether the server has answered the latest report."""
        return not self._sent

    def take_receipt(self, receipt: Receipt) -> None:
        """Note what the server has confirmed, and what it wants to be sent again.

        A receipt that matches none of our reports is taken to answer one that the witness made for
        this rank. That may have replaced the stacks on the server, so they are sent again.
        """
        if "identity" in receipt.wants:  # The server does not know us, and stored nothing.
            self._confirmed.clear()
            return
        is_for_witness = all(sent.clock != receipt.clock for sent in self._sent)
        while self._sent and self._sent[0].clock <= receipt.clock:
            sent = self._sent.popleft()
            if sent.clock == receipt.clock:
                if not receipt.error:
                    self._confirmed |= sent.parts
                if sent.last_step is not None:
                    self._steps.confirm(sent.last_step, stored=not receipt.error)
                if self._spans and sent.spans:
                    self._spans.confirm(sent.spans)
        if is_for_witness or "stacks" in receipt.wants:
            self._confirmed.pop("stacks", None)
