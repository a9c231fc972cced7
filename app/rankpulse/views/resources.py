"""Takes a reading of a world's memory and GPUs across its ranks, for the charts over time."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import msgspec

from rankpulse.diagnosis.snapshot import World
from rankpulse.report.schema import State

EACH_RANK_UP_TO = 64  # A larger world keeps only the figures across its ranks.


class Gauge(NamedTuple):
    """One thing that is charted. `read` gives a rank's value and its limit, or None."""

    title: str
    unit: str
    read: Callable[[State], tuple[int | None, int | None] | None]


def _own_memory(state: State) -> tuple[int, int | None] | None:
    if usage := state.host_usage:
        return usage.rank + usage.workers, usage.room.limit if usage.room else None
    return None


def _room(state: State) -> tuple[int, int] | None:
    room = state.host_usage.room if state.host_usage else state.memory
    return (room.used, room.limit) if room else None


def _tensors(state: State) -> tuple[int, int] | None:
    return (usage.allocated, usage.total) if (usage := state.device_usage) else None


def _nvml(field: str, limit: str = "") -> Callable[[State], tuple[int | None, int | None]]:
    return lambda state: (getattr(state.gpu, field, None), getattr(state.gpu, limit, None))


GAUGES = {
    "host_memory": Gauge("RAM of a rank and its workers", "bytes", _own_memory),
    "cgroup_or_host_memory": Gauge("RAM of its cgroup or host", "bytes", _room),
    "device_memory": Gauge("Tensors on the GPU", "bytes", _tensors),
    "gpu_memory": Gauge("GPU memory in use", "bytes", _nvml("memory_used", "memory_total")),
    "gpu_utilisation": Gauge("GPU utilisation", "%", _nvml("utilisation")),
    "gpu_temperature": Gauge("GPU temperature", "°C", _nvml("temperature")),
    "gpu_clock": Gauge("GPU clock", "MHz", _nvml("clock")),
}


class Reading(msgspec.Struct, array_like=True):
    """One gauge at one moment, across the ranks that have it."""

    low: int
    mean: int
    high: int
    high_rank: int
    limit: int | None  # That of `high_rank`.
    by_rank: dict[int, int] = {}


def read(world: World) -> dict[str, Reading]:
    """Return the reading of each gauge that some living rank has, by the gauge's name."""
    found, states = {}, {rank.number: rank.state for rank in world.alive}
    for name, gauge in GAUGES.items():
        pairs = zip(states, map(gauge.read, states.values()), strict=True)
        if values := {number: pair[0] for number, pair in pairs if pair and pair[0] is not None}:
            highest, mean = max(values, key=values.__getitem__), sum(values.values()) // len(values)
            each = values if world.size <= EACH_RANK_UP_TO else {}
            high, limit = gauge.read(states[highest]) or (0, None)
            found[name] = Reading(min(values.values()), mean, high or 0, highest, limit, each)
    return found
