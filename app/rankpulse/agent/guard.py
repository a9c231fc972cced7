"""Keeps the agent's own faults away from the training code."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from threading import Thread

_warned = False
_is_compiling: Callable[[], bool] = bool  # False, until torch has been imported.


def swallow(error: Exception) -> None:
    """Drop an internal error. `RANKPULSE_DEBUG=1` prints it."""
    if os.environ.get("RANKPULSE_DEBUG"):
        import traceback

        _write("rankpulse: internal error\n" + "".join(traceback.format_exception(error)))


@contextmanager
def harmless() -> Iterator[None]:
    """Swallow errors, but let KeyboardInterrupt and SystemExit through."""
    try:
        yield
    except Exception as error:
        swallow(error)


def start_thread(name: str, target: Callable[[], object]) -> Thread:
    """Start a daemon thread that receives none of the signals meant for the job."""
    import signal
    import threading

    thread = threading.Thread(target=target, name=name, daemon=True)
    if not hasattr(signal, "pthread_sigmask"):
        thread.start()
        return thread
    faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)
    try:
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return thread


def warn_once(message: str) -> None:
    global _warned
    if not _warned:
        _warned = True
        _write(f"rankpulse: {' '.join(message.split())}\n")


def compiling() -> bool:
    """True while torch.compile traces the caller, whose side effects would break the graph."""
    return _is_compiling()


def follow_compiler(is_compiling: Callable[[], bool]) -> None:
    global _is_compiling
    _is_compiling = is_compiling


def _write(text: str) -> None:
    # Not through sys.stderr: a daemon thread that holds its lock at shutdown aborts Python.
    with suppress(Exception):
        if sys.__stderr__ is not None:
            os.write(sys.__stderr__.fileno(), text.encode(errors="replace"))
