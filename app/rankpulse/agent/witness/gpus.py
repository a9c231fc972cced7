"""Samples the ranks' GPUs on a thread of its own, because a failing GPU can hang NVML."""

from __future__ import annotations

import threading
import time
from typing import Any

from rankpulse.agent.witness.nvml import Nvml

_SAMPLE_SECONDS = 2.0


class GpuSampler:
    def __init__(self) -> None:
        self._readings: dict[str, dict[str, Any] | None] = {}

    def reading(self, uuid: str | None) -> dict[str, Any] | None:
        if uuid is None:
            return None
        if not self._readings:
            self._readings[uuid] = None
            threading.Thread(target=self._run, daemon=True).start()
        return self._readings.setdefault(uuid, None)

    def _run(self) -> None:
        try:
            nvml = Nvml()
        except OSError:
            return
        while True:
            for uuid in list(self._readings):
                self._readings[uuid] = nvml.sample(uuid)
            time.sleep(_SAMPLE_SECONDS)
