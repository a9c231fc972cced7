"""Remembers who sends each process's reports, so that a request finds its lane undecoded."""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import dataclass

from rankpulse.report.limits import LONGEST_INTERVAL

NEWCOMERS = 0  # Stands for the world of a process while that is not known.
_MAX_PROCESSES = 1 << 18  # Beyond this many, all are forgotten.
_LEARNING_SECONDS = 1.5 * LONGEST_INTERVAL  # Within this, every running process has reported.


@dataclass(slots=True)
class Sender:
    """A witness, or a rank that has none. The processes of its last stored request share this."""

    worlds: tuple[int, ...] = (NEWCOMERS,)
    is_hurried: bool = False  # It has a suspect, and may report every second.
    has_announced: bool = False  # It was hurried for announcing a stop, and has not reported since.
    retry_at: float = 0  # When it may send again after a 429, on the monotonic clock.


class Senders:
    """The sender of each process. A race between threads only costs a request its usual lane."""

    def __init__(self) -> None:
        self._forget()

    def _forget(self) -> None:
        self._by_process: dict[str, Sender] = {}
        self._learning_until = time.monotonic() + _LEARNING_SECONDS

    @property
    def are_known(self) -> bool:
        """Whether a process that has no sender is new, and not just one that is yet to report."""
        return time.monotonic() >= self._learning_until

    def of(self, process: str) -> Sender:
        return self._by_process.get(process) or Sender()

    def learn(self, processes: Iterable[str], sender: Sender) -> None:
        if len(self._by_process) > _MAX_PROCESSES:
            self._forget()
        self._by_process.update(dict.fromkeys(processes, sender))
