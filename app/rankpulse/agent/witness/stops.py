"""Tells the server in a few bytes that a rank has stopped, and passes its answer on to all ranks.

A huge world's reports are far apart. Only the server knows whether this host is one of a few that
have such a rank, which may then report sooner, or one of thousands, as in a checkpoint.
"""

from __future__ import annotations

import json
import random
import threading
from collections.abc import Callable

from rankpulse.agent import guard
from rankpulse.agent.transport.outcomes import Hurry
from rankpulse.agent.transport.uplink import Uplink, within_limits
from rankpulse.report.limits import ANNOUNCE_WITHIN


class StopAnnouncer:
    """Makes one announcement at a time. One that fails is not repeated, since reports follow."""

    def __init__(self, uplink: Uplink, on_hurry: Callable[[Hurry], None]) -> None:
        self._uplink, self._on_hurry = uplink, on_hurry
        self._timer: threading.Timer | None = None

    def announce(self, process: str) -> None:
        """Announce a process's stop soon, at a moment that differs from host to host."""
        if not (self._timer and self._timer.is_alive()):
            delay = random.SystemRandom().uniform(0, ANNOUNCE_WITHIN)
            self._timer = threading.Timer(delay, self._post, [process])
            self._timer.daemon = True
            self._timer.start()

    def _post(self, process: str) -> None:
        with guard.harmless():
            reply = self._uplink.post("/api/v1/stops", json.dumps({"process": process}).encode())
            if seconds := reply.get("stop_interval"):
                self._uplink.end_backoff()  # The server now lets this host's reports through.
                self._on_hurry(Hurry(within_limits(seconds)))
