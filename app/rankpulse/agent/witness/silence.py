"""Watches a rank from outside while it is not heard: why that is, and whether it works."""

from __future__ import annotations

from rankpulse.agent.progress.work import ProcessTrees

# A profiler such as py-spy pauses a process for a moment. A debugger keeps it longer than this.
_TRACED_SECONDS = 10.0
_SPACING = 1.0  # Seconds between readings of the counters.


class Silence:
    """One spell with no report and no sign of life. All times are seconds since it began."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self.seconds = 0.0
        self.why: str | None = None  # As in `Freeze`, or None while that is undecided.
        self.is_reported = False
        self._traced_since: float | None = None
        self._worked_at: float | None = None
        self._read_at: float | None = None
        self._tree = ProcessTrees()

    @property
    def worked_ago(self) -> float | None:
        return None if self._worked_at is None else round(self.seconds - self._worked_at, 2)

    @property
    def motionless(self) -> float:
        return round(self.seconds - (self._worked_at or 0), 2)

    def look(self, state: str) -> None:
        """Update `why` and the counters. `state` is the process's letter in /proc."""
        if state != "t":
            self._traced_since = None
            self.why = {"T": "stopped", "D": "disk"}.get(state, "gil")
        elif self._traced_since is None:
            self._traced_since = self.seconds
        elif self.seconds - self._traced_since >= _TRACED_SECONDS:
            self.why = "stopped"
        if self._read_at is None or self.seconds - self._read_at >= _SPACING:
            is_busy = self._tree.are_busy([self._pid], self.seconds - (self._read_at or 0))
            if is_busy and self._read_at is not None:
                self._worked_at = self.seconds
            self._read_at = self.seconds
