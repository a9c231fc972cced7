"""Reads a metric's value without ever waiting for a device."""

from __future__ import annotations

import sys
from typing import Any


class Arriving:
    """A value on its way from a GPU. Ask only on the training thread: `ready` calls into CUDA."""

    def __init__(self, tensor: Any, runtime: Any) -> None:
        self._copy = tensor.detach().to("cpu", non_blocking=True)
        self._event = runtime.Event()
        self._event.record(runtime.current_stream(tensor.device))

    def ready(self) -> bool:
        return bool(self._event.query())

    def __float__(self) -> float:
        return float(self._copy)


def capturing() -> bool:
    cuda = sys.modules.get("torch.cuda")
    return bool(cuda and cuda.is_initialized() and cuda.is_current_stream_capturing())


def is_sharded(value: Any) -> bool:
    return not all(placement.is_replicate() for placement in getattr(value, "placements", ()))


def can_be_added(value: Any) -> bool:
    """Whether arithmetic on it is harmless: no collective, no lazy graph, no graph capture."""
    plain = type(value).__name__ == "Tensor" and value.device.type in ("cpu", "cuda", "xpu")
    return plain and value.numel() == 1 and not capturing()


def read(value: Any) -> float | Arriving:
    """Raise ValueError, with the reason, for what cannot be read."""
    kind = getattr(getattr(value, "device", None), "type", None)
    if kind is None:
        try:
            if not isinstance(value, str | bytes):
                return float(value)
        except (TypeError, ValueError, OverflowError):
            pass
        raise ValueError("it is not a number")
    if is_sharded(value):
        raise ValueError("it is a DTensor that is not replicated, so reading it is a collective")
    value = getattr(value, "_local_tensor", value)
    if value.numel() != 1 or value.is_complex():
        raise ValueError("it is a tensor that is not one real number")
    if kind == "cpu":
        return float(value.item())
    if kind not in ("cuda", "xpu") or capturing():
        raise ValueError(f"reading it would sync or disturb its {kind} device")
    return Arriving(value, sys.modules[f"torch.{kind}"])
