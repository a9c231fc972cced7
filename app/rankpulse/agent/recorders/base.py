"""What all recorders share."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

Entry = dict[str, Any]


class Counters(NamedTuple):
    """A group's raw status. It counts sends and receives, so it never compares across ranks."""

    enqueued: int
    started: int
    completed: int

    @property
    def busy(self) -> bool:
        return self.enqueued != self.completed


class Reader:
    """Used as it is for a backend with no recorder that we know."""

    # Whether the backend's own counter is the collective sequence number.
    counter_is_exact = False
    # Whether reading entries is risky enough to wait until the server asks.
    waits_to_be_asked = False
    # Whether batched sends and receives are marked finished as soon as they are issued.
    hides_batched_transfers = False

    def __init__(self, native: Any) -> None:
        self._native = native

    def blind_because(self) -> str | None:
        """Why unfinished operations cannot be seen, if they cannot."""
        return "rankpulse has no reader for this backend"

    def status(self) -> dict[int, Counters]:
        """Counters by the recorder's own id of each group. Takes microseconds."""
        return {
            int(group): Counters(
                int(row["last_enqueued_collective"]),
                int(row["last_started_collective"]),
                int(row["last_completed_collective"]),
            )
            for group, row in (json.loads(self._dump(False)).get("pg_status") or {}).items()
        }

    def entries(self) -> list[Entry] | None:
        """The recorded operations, oldest first, or None when they must not be read now."""
        entries: list[Entry] = json.loads(self._dump(True)).get("entries", [])
        return entries

    def status_id(self, backend: Any) -> int | None:
        """The backend's key in `status()`, where that is known without reading entries."""
        return None

    def _dump(self, with_entries: bool) -> bytes:
        raise NotImplementedError
