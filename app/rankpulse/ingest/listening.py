"""Tells a rank's silence from the server's own outage."""

from __future__ import annotations

import time
from dataclasses import dataclass

from rankpulse.store.sql.database import log_outage

_RETRY_SECONDS = 15  # Within this, an agent that could not reach the server tries again.


@dataclass
class Listening:
    """Since when this server has been able to store reports without a break.

    While the server is down, suspended or cut off from its database, healthy ranks look silent.
    Whichever thread notices such a break notes it here. Diagnosis and placement then count a
    rank's silence only from `since`. That number is only ever replaced, so it needs no lock.
    """

    since: float

    def has_just_begun(self, heard_at: float, report_interval: float) -> bool:
        """Whether a silence since `heard_at` may be no more than the server's own outage."""
        return heard_at < self.since > time.time() - _RETRY_SECONDS - report_interval

    def note_outage(self) -> None:
        """Record that reports may have been lost up to this moment."""
        self.since = time.time()

    def note_database_error(self, error: Exception) -> None:
        """Log that the database is unavailable, and record that as an outage."""
        log_outage(error)
        self.note_outage()
