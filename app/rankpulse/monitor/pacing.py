"""Decides how often each world reports, is checked and is drawn.

Each rank reports once a second, until all ranks together would exceed the server's report rate.
That rate is then shared out max-min fairly: small worlds keep their interval, and the largest get
equal shares of the rest. The monitor stores each world's interval, and every reply passes it on to
the agents. The rate is only an estimate of what the server can take, so a world that gets a 429 is
slowed further. A world that reports less often is allowed longer silences.

The pauses between a world's checks and drawings grow with their `cost`, which is the CPU time in
seconds that the last one took. That limits the share of a core that one world can use.
"""

from __future__ import annotations

import math
import time
from dataclasses import replace
from typing import NamedTuple

from rankpulse.diagnosis.settings import Settings
from rankpulse.report.limits import LONGEST_INTERVAL, stale_after

DEFAULT_REPORT_RATE = 2400  # Reports a second, from all ranks together.
_INTERVAL_STEP = 0.5  # Intervals are multiples of this many seconds.
_LONGEST_PLANNED = 30.0  # Seconds. Only 429s make an interval longer than this.
_CALM_SECONDS = 20.0  # With no 429 and no change for this long, an interval may shrink.
# The most seconds between two checks of a world: while a verdict is to come, and otherwise,
# unless its reports are further apart.
_LONGEST_URGENT_PAUSE, _LONGEST_PAUSE = 2.0, 4.0
_LARGEST_SHARE = 1 / 2  # Of a core, that one world's checks may take, apart from drawing.
# A request costs as much as this many reports. A smaller world is tiny, and counts as this large.
_FEWEST_RANKS = 4
# The seconds after which a view is drawn again, unless that is costly: a healthy world's drawings
# take the first share of a core, and any world's at most the second.
_OLDEST_VIEW, _CALM_DRAWING_SHARE, _DRAWING_SHARE = 8.0, 1 / 20, 1 / 4
_RANKS_READ_A_SECOND = 8000
_STALE_MARGIN = 3.0  # Seconds for a check and its drawing.
_COSTLY_DRAWING = 0.05  # CPU seconds. A cheaper one delays no verdict.


class Shares(NamedTuple):
    """The reports a second that one world may send, if it is tiny and if it is not."""

    tiny: float
    other: float

    def of(self, size: int) -> float:
        return self.tiny if size < _FEWEST_RANKS else self.other


def shares(sizes: list[int], report_rate: float) -> Shares:
    """Share out the rate. However many the tiny worlds are, the others can have half of it."""
    others = [size for size in sizes if size >= _FEWEST_RANKS]
    tiny = [_FEWEST_RANKS] * (len(sizes) - len(others))
    for_tiny = min(sum(tiny), max(report_rate / 2, report_rate - sum(others)))
    return Shares(fair_share(tiny, for_tiny), fair_share(others, report_rate - for_tiny))


def fair_share(sizes: list[int], report_rate: float) -> float:
    """Return the reports a second that any one world may send, so that all fit in `report_rate`."""
    left = report_rate
    for place, size in enumerate(sorted(sizes)):
        if size > (share := left / (len(sizes) - place)):
            return share
        left -= size
    return math.inf


def shortest_interval(size: int, share: float) -> float:
    """Return the seconds between a world's reports that keep it within its share."""
    return min(max(1.0, _rounded_up(max(size, _FEWEST_RANKS) / share)), _LONGEST_PLANNED)


def next_interval(
    current: float, size: int, share: float, changed_at: float, rate_limited_at: float, now: float
) -> float:
    """Return the seconds between a world's reports from now on.

    The interval grows by half after a 429, but only once the ranks have had time to follow the last
    change. It shrinks in steps after a calm spell, so that no rank is still on a much longer
    interval than the one by which its silence is judged.
    """
    due = shortest_interval(size, share)
    if rate_limited_at > changed_at + current:
        due = max(due, _rounded_up(1.5 * current))
    elif due < current:
        is_calm = now - max(changed_at, rate_limited_at) > max(_CALM_SECONDS, 2 * current)
        due = max(due, _rounded_up(current * 0.6)) if is_calm else current
    return min(due, LONGEST_INTERVAL)


def check_pause(cost: float, interval: float, is_unexplained: bool) -> float:
    """Return the pause between a world's checks. It is shorter while a verdict is expected."""
    if is_unexplained:
        return min(4 * cost, _LONGEST_URGENT_PAUSE)
    return min(
        max(16 * cost, interval - 1), max(_LONGEST_PAUSE, 2 * interval - 2), _LONGEST_PLANNED
    )


def reading_pause(size: int) -> float:
    """Return the seconds between readings of a large world, each of which goes through its rows."""
    return max(2.0, size / _RANKS_READ_A_SECOND)


def budget_pause(cost: float, cost_before: float) -> float:
    """Return the least pause between a world's checks, however urgent they are.

    One costly check does not count, since the first loads every rank.
    """
    return min(cost, cost_before) / _LARGEST_SHARE


class Drawings:
    """When one world's view is drawn again, though its verdict has not changed."""

    def __init__(self) -> None:
        self._drawn_at, self._cost = -math.inf, 0.0

    @property
    def are_costly(self) -> bool:
        return self._cost > _COSTLY_DRAWING

    def note(self, began: float, cost: float) -> None:
        """Record a drawing that `began` at this monotonic time."""
        self._drawn_at, self._cost = began, cost

    def is_due(
        self, next_check_in: float, interval: float, awaits_a_verdict: bool, is_in_trouble: bool
    ) -> bool:
        """Whether to draw now. A costly drawing would delay a verdict that is to come."""
        age = time.monotonic() - self._drawn_at
        if age < self._cost / _DRAWING_SHARE:
            return False
        if age + next_check_in + _STALE_MARGIN > stale_after(interval):
            return True  # By the next check, pages would call the view stale.
        if awaits_a_verdict and self.are_costly:
            return False
        calm = max(min(0.9 * interval, _OLDEST_VIEW), self._cost / _CALM_DRAWING_SHARE)
        return age >= (min(calm, _OLDEST_VIEW) if is_in_trouble else calm)


def allowing_for(settings: Settings, interval: float) -> Settings:
    """Return `settings` with longer limits on silence, for ranks that report every `interval`."""
    longer = 2.5 * (interval - 1)
    return replace(
        settings, silence=settings.silence + longer, job_silence=settings.job_silence + longer
    )


def _rounded_up(seconds: float) -> float:
    return math.ceil(seconds / _INTERVAL_STEP) * _INTERVAL_STEP
