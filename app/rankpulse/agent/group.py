"""One backend of one process group, as this rank sees it."""

from __future__ import annotations

import weakref
from collections import deque
from typing import Any

from rankpulse.agent import transfers
from rankpulse.agent.ranges import as_ranges
from rankpulse.agent.recorders.base import Counters, Reader
from rankpulse.agent.recorders.operations import Operation

# Healthy work is pending all the time. Only work that has stood this long is reported as a wait.
STILL_AFTER = 1.0
_RECENT = 4
_RHYTHM_RUNS = 12

# What frameworks call the groups that they create with no description.
given_names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


class Group:
    def __init__(
        self, key: str, process_group: Any, device: Any, members: list[int], reader: Reader
    ) -> None:
        backend = process_group._get_backend(device)
        self.key, self.members, self.reader = key, members, reader
        self.name = str(process_group.group_name)
        self.backend = str(backend.name()).lower()[:24]
        self.status_id = reader.status_id(backend)
        self.counter = 0
        self.status: Counters | None = None
        self.moved_at = 0.0
        self.operations: list[Operation] | None = None  # Dropped as soon as the group moves.
        # A strong reference would keep a destroyed group's connections open.
        self._process_group = weakref.ref(process_group)
        self._device = device
        self._description = {
            "key": key,
            "name": self.name[:200],
            "description": str(getattr(process_group, "group_desc", ""))[:200],
            "backend": self.backend,
            "members": as_ranges(members),
        }
        self._correction = 0
        self._seq_is_recorded = False
        self._stepped_at: int | None = None
        self._rhythm: deque[list[int]] = deque(maxlen=_RHYTHM_RUNS)
        self._rhythm_reading: dict[str, Any] | None = None

    @property
    def seq_estimate(self) -> int:
        return max(0, self._collectives(self.counter) + self._correction)

    @property
    def status_misleads(self) -> bool:
        """nccl2 never counts a batch of sends as completed, so its group looks busy for ever."""
        return self.reader.hides_batched_transfers and self.name in transfers.pipelines

    @property
    def status_is_ambiguous(self) -> bool:
        """Legacy NCCL's status cannot tell a finished send 7 from a finished collective 7."""
        mixed = self.reader.waits_to_be_asked and self.name in transfers.pipelines
        unread = self.status if self.operations is None else None
        return bool(mixed and unread and unread.completed == unread.enqueued == self.counter)

    def describe(self) -> dict[str, Any]:
        options = getattr(self._backend(), "options", None)
        timeout = getattr(options, "_timeout", None)
        process_group = self._process_group()
        if self._description["description"] == "undefined" and process_group in given_names:
            self._description["description"] = given_names[process_group][:200]
        return {**self._description, "timeout": timeout.total_seconds() if timeout else None}

    def poll(self, statuses: dict[int, Counters], now: float) -> bool:
        """Return whether the group has moved."""
        counter = self._read_counter()
        status = None if self.status_id is None else statuses.get(self.status_id)
        if (counter, status) == (self.counter, self.status):
            return False
        # While the oldest operation is stuck, the CPU can go on enqueueing behind it.
        old = self.status
        if not (old and status and self._is_busy(old) and old.completed == status.completed):
            self.moved_at = now
        self.counter, self.status = counter, status
        self.operations, self._seq_is_recorded = None, False
        return True

    def learn(self, operations: list[Operation]) -> None:
        """Take in the recorder's entries, unless the group moved while they were read."""
        if self._read_counter() != self.counter:
            return
        self.operations = operations
        collectives = [each["seq"] for each in operations if not each.get("p2p")]
        if collectives and not self.reader.counter_is_exact:
            self._correction = collectives[-1] - self._collectives(self.counter)
            self._seq_is_recorded = True

    def mark_step(self, step: int) -> None:
        """Note the sequence number at a step boundary. Runs on the training thread."""
        seq = self._collectives(self._read_counter())
        if self._stepped_at is not None:
            issued = seq - self._stepped_at
            if self._rhythm and self._rhythm[-1][1] == issued:
                self._rhythm[-1] = [self._rhythm[-1][0] + 1, issued]
            elif issued >= 0:
                self._rhythm.append([1, issued])
            if any(count for _, count in self._rhythm):
                self._rhythm_reading = {"step": step, "runs": list(self._rhythm)}
        self._stepped_at = seq

    def reading(self, now: float, blind: bool, with_rhythm: bool) -> dict[str, Any]:
        still = now - self.moved_at
        reading: dict[str, Any] = {
            "key": self.key,
            "seq": self.seq_estimate,
            "still": round(still, 2),
        }
        if not (self.reader.counter_is_exact or self._seq_is_recorded):
            reading["exact"] = False
        if blind or self.status_is_ambiguous:
            reading["blind"] = True
        if still >= STILL_AFTER and (pending := self._pending()) is not None:
            reading["pending"] = pending
        if self.operations:
            reading["recent"] = self._recent(self.operations)
        if with_rhythm and self._rhythm_reading:
            reading["rhythm"] = self._rhythm_reading
        return reading

    def _pending(self) -> Operation | None:
        unfinished = next((each for each in self.operations or () if not each["done"]), None)
        if unfinished:
            if self.status and self.status.started >= 0:  # NCCL's timing is on.
                return {"started": False, **unfinished}
            return unfinished
        for transfer in list(transfers.blocked.values()):
            if transfer.group == self.name and self.backend == "gloo":
                peers = [] if transfer.peer is None else [self.members[transfer.peer]]
                side = "to" if transfer.op == "SEND" else "source"
                return {"op": transfer.op, "p2p": True, side: peers}
        if self.operations is None and self.status and self._is_busy(self.status):
            return {}  # Something is unfinished, and only the entries can say what.
        return None

    def _is_busy(self, status: Counters) -> bool:
        return status.busy and not self.status_misleads

    @staticmethod
    def _recent(operations: list[Operation]) -> list[Operation]:
        """The collectives on either side of the oldest unfinished one."""
        collectives = [each for each in operations if not each.get("p2p")]
        edge = next((i for i, each in enumerate(collectives) if not each["done"]), len(collectives))
        return collectives[max(0, edge - _RECENT) : edge + _RECENT]

    def _collectives(self, counter: int) -> int:
        return counter - (transfers.uncounted[self.name] if self.backend == "gloo" else 0)

    def _read_counter(self) -> int:
        try:
            return int(self._backend()._get_sequence_number_for_group())
        except (AttributeError, RuntimeError):  # Destroyed, or a backend that keeps no count.
            return self.counter

    def _backend(self) -> Any:
        process_group = self._process_group()
        return None if process_group is None else process_group._get_backend(self._device)
