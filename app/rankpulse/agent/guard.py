"""Keeps the agent's own faults away from the training code."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_warned = False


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


def warn_once(message: str) -> None:
    global _warned
    if not _warned:
        _warned = True
        _write(f"rankpulse: {' '.join(message.split())}\n")


def compiling() -> bool:
    """True while torch.compile traces the caller, whose side effects would break the graph."""
    return _is_compiling()


def _is_compiling() -> bool:
    return False


def follow_compiler(is_compiling: object) -> None:
    globals()["_is_compiling"] = is_compiling


def _write(text: str) -> None:
    # Not through sys.stderr: a daemon thread that holds its lock at shutdown aborts Python.
    with suppress(Exception):
        if sys.__stderr__ is not None:
            os.write(sys.__stderr__.fileno(), text.encode(errors="replace"))
