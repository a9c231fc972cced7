"""Estimates the share of its time that a rank waits for others. A straggler waits least."""

from __future__ import annotations

from collections import deque
from typing import Any

_WINDOW_SECONDS = 10.0
_WINDOWS = 4
_FEWEST_A_SECOND, _MOST_A_SECOND = 2.0, 8.0


class WaitingShare:
    def __init__(self) -> None:
        self._shares: deque[float] = deque(maxlen=_WINDOWS)
        self._opened_at: float | None = None
        self._samples = self._waits = self._steps = 0
        self._timed = False
        self._variances = deque([0.25], maxlen=2)
        self.spacing = 1 / _FEWEST_A_SECOND  # The mean time between samples.

    def sample(self, now: float, steps: int, waiting: bool, timed: bool) -> None:
        # Windows hold whole steps, so that they compare whatever a step's length.
        if steps != self._steps:
            self._steps = steps
            if self._opened_at is not None and now - self._opened_at >= _WINDOW_SECONDS:
                self._shares.append(round(self._waits / self._samples, 3))
                # With two more of each kind, so that a run of luck does not thin the samples.
                share = (self._waits + 2) / (self._samples + 4)
                self._variances.append(share * (1 - share))
                self._opened_at = None
            if self._opened_at is None:
                self._opened_at, self._samples, self._waits = now, 0, 0
                # A share near 0 or 1 needs fewer samples for the same standard error.
                self.spacing = 1 / max(_FEWEST_A_SECOND, _MOST_A_SECOND * 4 * max(self._variances))
        self._samples += 1
        self._waits += waiting
        self._timed = timed

    def reading(self) -> dict[str, Any] | None:
        if len(self._shares) < _WINDOWS:
            return None
        return {"shares": list(self._shares), "timed": self._timed}
