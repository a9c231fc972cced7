"""Tells each sender of briefs how soon to report in a stop, and how long its details may wait.

A wait is named only once fresh reports from both sides show it. The ranks of a slowed world would
take up to two intervals over that, and cannot all be asked to report every second. But few hosts
have a suspect: a rank that stands still without waiting for others. Its neighbours usually wait for
it. Only those hosts are asked to report every second, once a brief or an announcement shows them.
"""

from __future__ import annotations

import time

from rankpulse.report.limits import STILL_AFTER
from rankpulse.report.schema import State

# A world that has been slowed sends its details in one report of so many, but within these seconds.
_DETAILS_EVERY, _OLDEST_DETAILS = 3, 90.0
# At the start of an unusual stop any host reports twice as often, up to this interval. Beyond it
# that would leave no time to diagnose the world.
_LONGEST_HALVED = 15.0
# How many hosts are hurried in a second, of one world and of all. In a checkpoint all stand still.
_OF_A_WORLD, _OF_ALL = 16, 64


def details_interval(interval: float) -> float:
    """Return for how long a rank that reports every `interval` seconds may hold details back."""
    return min(_DETAILS_EVERY * interval, _OLDEST_DETAILS) if interval > 1 else 0.0


def stop_interval(interval: float, is_hurried: bool) -> float:
    """Return the seconds between one host's reports in a stop."""
    if is_hurried:
        return 1.0
    return max(1.0, interval / 2) if interval <= _LONGEST_HALVED else interval


class StopPacer:
    """Chooses which hosts are hurried. A race between threads only miscounts a host."""

    def __init__(self) -> None:
        self._second = 0
        self._hurried: list[int] = []  # The world of each host that was hurried in that second.

    def may_hurry(self, world_id: int) -> bool:
        """Return whether one more of a world's hosts may report each second, and if so count it."""
        if (second := int(time.monotonic())) != self._second:
            self._second, self._hurried = second, []
        if len(self._hurried) >= _OF_ALL or self._hurried.count(world_id) >= _OF_A_WORLD:
            return False
        self._hurried.append(world_id)
        return True


def is_suspect(state: State) -> bool:
    """Whether a rank is frozen, or stands still without waiting for others."""
    if state.frozen:
        return True
    if state.still < STILL_AFTER:
        return False
    return not (state.in_collective or state.thread_in in ("device", "torch", "spinning"))
