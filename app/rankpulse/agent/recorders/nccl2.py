"""The recorder of the nccl2 backend, the default from torch 2.15."""

from __future__ import annotations

from rankpulse.agent.recorders.base import Reader


class Nccl2Reader(Reader):
    hides_batched_transfers = True

    def blind_because(self) -> str | None:
        try:
            self._dump(False)
        except (AttributeError, TypeError):
            return "torch records nccl2 only from version 2.15"
        return None

    def _dump(self, with_entries: bool) -> bytes:
        return bytes(self._native._dump_fr_trace_json(with_entries, False, backend="nccl2"))
