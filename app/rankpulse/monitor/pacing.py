"""How often each world reports. A server that is asked for too much slows its largest callers."""

from __future__ import annotations

import math
from dataclasses import replace

from rankpulse.diagnosis.settings import Settings

DEFAULT_REPORT_RATE = 4200.0
LONGEST_INTERVAL = 30.0  # Agents accept none longer.
_STEP = 0.5
_CALM_SECONDS = 20.0
_LONGEST_HURRY, _LONGEST_PAUSE = 2.0, 4.0
_OLDEST_VIEW = 8.0  # With a check's pause, within the 15 s after which pages call it stale.


def fair_share(sizes: list[int], report_rate: float) -> float:
    """The reports a second that any one world may send, so that all send `report_rate`."""
    left = report_rate
    for place, size in enumerate(sorted(sizes)):
        if size > (share := left / (len(sizes) - place)):
            return share
        left -= size
    return math.inf


def next_interval(
    current: float, size: int, share: float, changed_at: float, refused_at: float, now: float
) -> float:
    """It grows by half after a 429, and falls slowly, so that no rank keeps a much longer one."""
    due = max(1.0, _in_steps(size / share))
    if refused_at > changed_at + current:
        due = max(due, _in_steps(1.5 * current))
    elif due < current:
        is_calm = now - max(changed_at, refused_at) > max(_CALM_SECONDS, 2 * current)
        due = max(due, _in_steps(current * 0.6)) if is_calm else current
    return min(due, LONGEST_INTERVAL)


def pause(cost: float, interval: float, is_unexplained: bool) -> float:
    """Between a world's checks. A busy server hurries only where a verdict is still to come."""
    if is_unexplained:
        return min(4 * cost, _LONGEST_HURRY)
    return min(max(8 * cost, interval - 1), _LONGEST_PAUSE)


def drawing_pause(cost: float, interval: float, is_late: bool) -> float:
    """Between drawings of a world whose verdict has not changed."""
    wanted = math.inf if is_late else max(0.9 * interval, 20 * cost)
    return max(min(wanted, _OLDEST_VIEW), 4 * cost)


def allowing_for(settings: Settings, interval: float) -> Settings:
    """A rank that was told to report less often is not silent for doing so."""
    longer = 2.5 * (interval - 1)
    return replace(
        settings, silence=settings.silence + longer, job_silence=settings.job_silence + longer
    )


def _in_steps(seconds: float) -> float:
    return math.ceil(seconds / _STEP) * _STEP
