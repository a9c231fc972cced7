"""Keeps a tally of many rows between requests, so that each reads only the rows that changed.

Every write stamps its row's `changed_at`, so a tally also follows what other replicas write.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from functools import lru_cache
from typing import Generic, TypeVar

Tally = TypeVar("Tally", bound=Sized)  # Its length is the number of rows that it holds.

# A row is stamped up to this many seconds before it is committed, by any replica's clock.
_LONGEST_COMMIT = 60.0
_CLOCK_STEP = 5.0  # Seconds. Once the clock has moved by more, stamps say nothing of order.
_PERIODS = 4  # As many as the page of GPU-hours offers.
_MOST_ROWS = 250_000  # A larger tally is not kept.
_LIFETIME = 86400.0  # Seconds, which bounds how long a change can be missed after all.


class Kept(Generic[Tally]):
    """One tally, which one request at a time brings up to date and reads."""

    def __init__(self, make: Callable[[], Tally]) -> None:
        self._make, self._lock = make, threading.Lock()
        self._tally: Tally | None = None
        self._made_at = self._used_at = 0.0
        self._clock_offset = 0.0  # Of the wall clock from the monotonic one.

    @contextmanager
    def borrow(self) -> Iterator[tuple[Tally, float]]:
        """Yield the tally, and the `changed_at` from which it may lack changes.

        An error leaves it half updated, so the next request gets a new one.
        """
        with self._lock:
            now = time.time()
            offset = now - time.monotonic()
            tally, self._tally = self._tally, None
            has_stepped = abs(offset - self._clock_offset) > _CLOCK_STEP
            if tally is None or has_stepped or now - self._made_at > _LIFETIME:
                tally, self._made_at, self._used_at = self._make(), now, now
            yield tally, self._used_at - _LONGEST_COMMIT
            if len(tally) <= _MOST_ROWS:
                self._tally, self._used_at, self._clock_offset = tally, now, offset


def by_period(make: Callable[[], Tally]) -> Callable[[int], Kept[Tally]]:
    """Return a function from a number of days to their tally. It keeps those last asked for."""
    return lru_cache(maxsize=_PERIODS)(lambda days: Kept(make))
