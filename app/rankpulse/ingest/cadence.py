"""Tells each sender of briefs how soon to report in a stop, and how long its details may wait.

A wait is named only once fresh reports from both sides show it. The ranks of a slowed world would
take up to two intervals over that, and cannot all be asked to report every second. But few hosts
have a rank that stands still without waiting for others, and such a suspect's neighbours usually
wait for it. So those hosts are asked to, and the others are left in peace once they show the wait.
"""

from __future__ import annotations

import time
from collections import Counter

from rankpulse.report.limits import STILL_AFTER
from rankpulse.report.schema import State

# A world that has been slowed sends its details in one report of so many, but within these seconds.
_DETAILS_EVERY, _OLDEST_DETAILS = 3, 90.0
_STOP_SPEED_UP = 2  # How many times as often any host reports at the start of an unusual stop.
# How many hosts are hurried in a second, of one world and of all. In a checkpoint all stand still.
_OF_A_WORLD, _OF_ALL = 16, 64
_SHOWS_A_WAIT = 6.0  # Seconds for which a rank has been still.


def details_interval(interval: float) -> float:
    """Return for how long a rank that reports every `interval` seconds may hold details back."""
    return min(_DETAILS_EVERY * interval, _OLDEST_DETAILS) if interval > 1 else 0.0


class StopPacer:
    """Chooses each reply's `stop_interval`. Only the writer's thread uses it."""

    def __init__(self) -> None:
        self._second = 0
        self._hurried: Counter[int] = Counter()  # By world, in that second.
        self._suspected: set[int] = set()  # The worlds that had a suspect in the second before.

    def stop_interval(self, world_id: int, interval: float, states: list[State]) -> float:
        """Return the seconds between reports in a stop, for a host that has sent these states."""
        if (usual := interval / _STOP_SPEED_UP) <= 1:
            return 1.0
        if (second := int(time.monotonic())) != self._second:
            self._second, self._hurried, self._suspected = second, Counter(), set(self._hurried)
        if not any(map(_is_suspect, states)):
            is_shown = all(state.still >= _SHOWS_A_WAIT for state in states)
            return interval if is_shown and world_id in self._suspected else usual
        if self._hurried[world_id] >= _OF_A_WORLD or self._hurried.total() >= _OF_ALL:
            return usual
        self._hurried[world_id] += 1
        return 1.0


def _is_suspect(state: State) -> bool:
    if state.frozen:
        return True
    is_waiting = state.in_collective or state.thread_in in ("device", "torch", "spinning")
    return state.still >= STILL_AFTER and not is_waiting
