"""Carries a rank's reports through the host's witness, or straight to the server without one."""

from __future__ import annotations

import os
import queue
from collections.abc import Sequence
from contextlib import suppress

from rankpulse.agent.crash_files import fault_output
from rankpulse.agent.transport.outcomes import Outcome, WitnessLost
from rankpulse.agent.transport.uplink import Uplink
from rankpulse.agent.transport.witness_link import WitnessLink


class Channel:
    """One rank's way to the server. Once it has lost the witness, it sends directly for good."""

    def __init__(self, server: str, process: str, launch: str) -> None:
        self._server, self._process = server, process
        self._link: WitnessLink | None = None
        self._direct: Uplink | None = None
        self._outcomes: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
        if os.environ.get("RANKPULSE_WITNESS") != "0":
            with suppress(OSError, AttributeError):  # It needs Linux.
                self._link = WitnessLink(server, launch, process)
        if self._link is None:
            fault_output.release()

    @property
    def witnessed(self) -> bool:
        """Whether reports go through a witness."""
        return self._link is not None

    def send(self, report: bytes, *, last: bool = False) -> None:
        """Send an encoded report without waiting for the server. `last` marks the final one."""
        fault_output.give_up_if_closed()
        if self._link:
            try:
                return self._link.send(report, last)
            except OSError:
                self._lose_witness()
        self._direct = self._direct or Uplink(self._server, self._outcomes.put)
        return self._direct.offer(self._process, report, last=last)

    def outcomes(self, now: float) -> Sequence[Outcome]:
        """Return the outcomes that have arrived since the last call. Never waits."""
        if self._link:
            try:
                return self._link.outcomes(now)
            except (OSError, ValueError):
                self._lose_witness()
                return [WitnessLost()]
        return [self._outcomes.get() for _ in range(self._outcomes.qsize())]

    def show_life(self, state: bytes) -> None:
        """Tell the witness, if there is one, that this rank is not frozen."""
        if self._link:
            with suppress(OSError):
                self._link.show_life(state)

    def announce_stop(self) -> None:
        """Have the witness, if there is one, tell the server that this rank has stopped."""
        if self._link:
            with suppress(OSError):
                self._link.announce_stop()

    def withdraw(self) -> None:
        """Leave this process's files and its death to the rank that has taken over."""
        if self._link:
            with suppress(OSError):
                self._link.withdraw()

    def close(self, process_ends: bool) -> None:
        """Stop the direct uplink, if there is one. The link to the witness stays open."""
        if self._link and process_ends:
            with suppress(OSError):
                self._link.announce_exit()
        if self._direct:
            self._direct.close()

    def close_link(self) -> None:
        """Close the socket to the witness, as a forked child must: it is not the rank."""
        if self._link:
            self._link.close()

    def _lose_witness(self) -> None:
        self.close_link()
        self._link = None
        fault_output.release()
