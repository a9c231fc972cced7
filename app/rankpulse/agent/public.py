"""The calls that training code may make."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from rankpulse.agent import boot, guard


def start(server: str | None = None, job: str | None = None) -> None:
    """Attach to this process and to the ranks that it starts.

    The arguments override `RANKPULSE_SERVER` and `RANKPULSE_JOB`. Call it before
    `init_process_group`: older versions of torch cannot turn their recorder on later.
    """
    with guard.harmless():
        if server:
            os.environ["RANKPULSE_SERVER"] = server
        if job:
            os.environ["RANKPULSE_JOB"] = job
        boot.attach()


def step(n: int, /, **metrics: object) -> None:
    """Record step `n` with its metrics: numbers or one-element tensors. No device is synced."""
    if not boot.attached or guard.compiling():
        return
    try:
        rank = boot.rank or boot.lone_rank()
        if rank is not None:
            rank.steps.record(n, metrics)
    except Exception as error:
        guard.swallow(error)


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Name what this rank does inside the block, such as "rollout"."""
    entry = [str(name)]
    boot.named_phases.append(entry)
    try:
        yield
    except BaseException as error:
        if boot.interrupted_phase[0] != id(error):  # The innermost phase sees it first.
            boot.interrupted_phase = id(error), entry[0][:100]
        raise
    finally:
        # By identity: threads and coroutines need not leave in the order they came.
        boot.named_phases[:] = [other for other in boot.named_phases if other is not entry]
