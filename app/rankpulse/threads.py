"""The server's background threads, and how they share the CPU with requests and with diagnosis."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

log = logging.getLogger("rankpulse")

# Seconds that a `Loop` pauses after an outage, and after any other error.
_PAUSE_AFTER_OUTAGE, _PAUSE_AFTER_BUG = 1, 5


def in_background(name: str, work: Callable[[], None]) -> threading.Thread:
    """Return a daemon thread, not yet started, that runs `work` under SCHED_BATCH.

    It gets its share of the CPU, but does not preempt a request each time that one drops the GIL.
    """

    def run() -> None:
        with suppress(AttributeError, OSError):  # Linux only.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        work()

    return threading.Thread(target=run, name=name, daemon=True)


class Loop:
    """A background thread that calls one function again and again, whatever it raises."""

    def __init__(
        self,
        name: str,
        turn: Callable[[], float],
        outages: tuple[type[Exception], ...],
        on_outage: Callable[[Exception], None],
    ) -> None:
        """`turn` returns the seconds to pause before its next call.

        An error of the types `outages` goes to `on_outage`. Any other is a bug, and is logged.
        """
        self._turn, self._outages, self._on_outage = turn, outages, on_outage
        self._stopping = threading.Event()
        self._thread = in_background(name, self._run)

    def start(self) -> None:
        self._thread.start()

    @property
    def has_died(self) -> bool:
        """Whether its thread has ended without being asked to."""
        return bool(self._thread.ident) and not (self._thread.is_alive() or self._stopping.is_set())

    def ask_to_stop(self) -> None:
        """Let no further turn begin."""
        self._stopping.set()

    def stop(self, timeout: float | None = None) -> None:
        """End the loop, and wait up to `timeout` seconds for a turn that has begun."""
        self.ask_to_stop()
        self._thread.join(timeout)

    def _run(self) -> None:
        pause = 0.0
        while not self._stopping.wait(pause):
            try:
                pause = self._turn()
            except self._outages as error:
                self._on_outage(error)
                pause = _PAUSE_AFTER_OUTAGE
            except Exception:
                log.exception("internal error in the %s", self._thread.name)
                pause = _PAUSE_AFTER_BUG


@dataclass
class DiagnosisLag:
    """Whether the diagnosis of small worlds, which are the many, has fallen behind."""

    has_backlog: bool = False  # Routine checks are well overdue, so housekeeping waits for them.
