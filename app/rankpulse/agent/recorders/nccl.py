"""The recorder of the legacy NCCL backend, torch 2.6 to 2.15."""

from __future__ import annotations

import os
from typing import Any

from rankpulse.agent.recorders import capture
from rankpulse.agent.recorders.base import Entry, Reader


class LegacyNcclReader(Reader):
    counter_is_exact = True
    waits_to_be_asked = True  # Reading entries queries CUDA events.

    def blind_because(self) -> str | None:
        if not hasattr(self._native, "_dump_nccl_trace_json"):
            return "this torch has no NCCL recorder that rankpulse can read"
        for name in ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"):
            if os.environ.get(name, "").lower() in ("1", "y", "yes", "t", "true"):
                return f"{name} is set, so torch never marks an operation finished"
        return None

    def entries(self) -> list[Entry] | None:
        if os.environ.get("RANKPULSE_NCCL_ENTRIES") == "0":
            return None
        with capture.held_off() as safe:
            return super().entries() if safe and not self.blind_because() else None

    def status_id(self, backend: Any) -> int | None:
        return getattr(backend, "uid", None)

    def _dump(self, with_entries: bool) -> bytes:
        return bytes(self._native._dump_nccl_trace_json(with_entries, False))
