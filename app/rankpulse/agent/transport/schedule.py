"""Decides when a rank's next report is due.

Reports fall on a grid of the host's monotonic clock, one interval apart. All ranks of a host share
the grid, so their witness can relay them in one POST. A hash of the host's name shifts the grid,
which spreads different hosts over the interval.

Every diagnosis starts from a stop, so a rank reports as soon as it is still. In a world that the
server has slowed, all ranks would do that together, and perhaps in every step. There a rank moves
to a finer grid instead, for a short while, and only if the stop is longer than its recent ones.
If that grid is coarse too, a rank that may be the cause announces the stop, to get a finer one.
"""

from __future__ import annotations

import math
import zlib

from rankpulse.report.limits import ANNOUNCE_WITHIN, STILL_AFTER

# If its reports are further apart, a rank shows its witness every so many seconds that it lives.
LIFE_SPACING = 1.0
_UNUSUAL = 1.5  # A stop is unusual once it is this many times as long as any recent one.
# A stop counts as recent for this many seconds and five intervals, if it is among the latest.
_RECENT_SECONDS, _RECENT_STOPS = 60.0, 32
_HURRY_SECONDS = 6.0  # The finer grid holds for this long and one interval, which shows a wait.


class Schedule:
    """One rank's report interval, and the monotonic time at which its next report is `due`."""

    def __init__(self, host: str) -> None:
        self.interval, self.due = 1.0, 0.0
        self._stop_interval = self._turn_at = self._still = 0.0
        self._offset = zlib.crc32(host.encode(errors="replace")) / 2**32
        self._stops: list[tuple[float, float]] = []  # When each ended, and its length.
        self._unusual_at: float | None = None  # When the present stop turned unusual, if it has.
        self._may_announce = False

    def take_turn(self, now: float, still: float = 0) -> bool:
        """Return whether a report is due at monotonic time `now`. If so, schedule the next.

        `still` is the seconds for which the rank has made no progress.
        """
        just_stopped = still >= STILL_AFTER > self._still
        self._note_stop(now, still)
        if is_due := now >= self.due:
            self._turn_at = now
            self.follow(self.interval, self._stop_interval)
        return is_due or (just_stopped and self.interval <= 1)

    def take_announcement(self) -> bool:
        """Return whether a stop is worth announcing, which is so only once for each."""
        is_due, self._may_announce = self._may_announce, False
        return is_due and self._stop_interval > ANNOUNCE_WITHIN

    def hurry(self, stop_interval: float, now: float) -> None:
        """Adopt the answer to an announcement."""
        self.follow(self.interval, stop_interval)
        # The grid's earlier points have passed, and the host's ranks must meet at one.
        self.due = max(self.due, self._point_after(now, stop_interval))

    def follow(self, interval: float, stop_interval: float = 0) -> None:
        """Adopt the intervals of a receipt, and set `due` to the next point on their grids."""
        self.interval, self._stop_interval = interval, stop_interval
        # Leave at least half an interval after the last report. Otherwise a longer interval would
        # begin with a burst of reports.
        self.due = self._point_after(self._turn_at + interval / 2, interval)
        if self._unusual_at is not None and 0 < stop_interval < interval:
            earliest = max(self._unusual_at, self._turn_at + stop_interval / 2)
            sooner = self._point_after(earliest, stop_interval)
            if sooner < self._unusual_at + _HURRY_SECONDS + interval:
                self.due = min(self.due, sooner)

    def _point_after(self, moment: float, spacing: float) -> float:
        return (math.floor(moment / spacing + self._offset + 1) - self._offset) * spacing

    def _note_stop(self, now: float, still: float) -> None:
        """Remember a stop that has ended, and change grids when one ends or turns unusual."""
        before, self._still = self._still, still
        if still < before >= STILL_AFTER:
            self._stops = [*self._stops[1 - _RECENT_STOPS :], (now, before)]
            self._unusual_at = None
            self.follow(self.interval, self._stop_interval)
        if still >= STILL_AFTER and self._unusual_at is None:
            since = now - _RECENT_SECONDS - 5 * self.interval
            if all(still >= _UNUSUAL * length for at, length in self._stops if at > since):
                self._unusual_at, self._may_announce = now, True
                self.follow(self.interval, self._stop_interval)
