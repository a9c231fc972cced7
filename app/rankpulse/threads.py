"""Threads that work behind the pages."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import suppress


def in_background(name: str, work: Callable[[], None]) -> threading.Thread:
    """It gets its share of the CPU, but does not take the core whenever a page drops the GIL."""

    def run() -> None:
        with suppress(AttributeError, OSError):  # Linux only.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        work()

    return threading.Thread(target=run, name=name, daemon=True)
