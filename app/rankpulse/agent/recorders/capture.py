"""Keeps reads that call into CUDA away from graph capture, which they would invalidate."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.Lock()
_capturing: set[int] = set()


def begin(*args: object, **kwargs: object) -> None:
    with _lock:
        _capturing.add(threading.get_ident())


def end() -> None:
    _capturing.discard(threading.get_ident())


@contextmanager
def held_off() -> Iterator[bool]:
    """Yield whether no capture is under way. None can begin inside the block."""
    with _lock:
        yield not _capturing


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
