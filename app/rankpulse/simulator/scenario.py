"""Describes a job to simulate."""

from __future__ import annotations

from dataclasses import dataclass

from rankpulse.simulator.layout import Layout


@dataclass(frozen=True)
class Scenario:
    """A job to simulate, and the fault that it meets."""

    layout: Layout
    name: str = "simulated"
    fault: str | None = None  # A key of `faults.FAULTS`.
    culprit: int = 0
    after: float = 10.0  # Seconds from the start to the fault.
    blocking_wait: bool = False  # As under TORCH_NCCL_BLOCKING_WAIT=1.
    run_ahead: int = 12  # How many calls the CPU enqueues beyond the oldest unfinished one.
    position: int = 0  # Before which of its step's calls the culprit stops.
    step_seconds: float = 1.0  # The length of a healthy step.
    head_start: float = 0  # Seconds for which it has already run when it is first played.
    everywhere: bool = False  # Every rank does as the culprit does, as in a sharded checkpoint.
