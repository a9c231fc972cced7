"""The faults that the jobs inject. None of the jobs imports rankpulse."""

import ctypes
import os
import resource
import time
from pathlib import Path

FOLDER = Path(os.environ.get("FAULT_FOLDER", ".")).absolute()


def strike():
    (FOLDER / "struck").touch()


def wait_for_file(name):
    path = str(FOLDER / name)
    # On one line, with no Python call, so that the stack stands motionless.
    while not os.access(path, os.F_OK): time.sleep(0.1)  # noqa: E701  # fmt: skip


def hang():
    strike()
    wait_for_file("release")


def segfault():
    strike()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)
