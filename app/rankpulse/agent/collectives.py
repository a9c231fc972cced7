"""Follows all of a rank's process groups: cheap counters always, entries once a stop."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from rankpulse.agent import guard, recorders, transfers
from rankpulse.agent.group import STILL_AFTER, Group
from rankpulse.agent.identity import digest
from rankpulse.agent.recorders.base import Counters, Entry, Reader
from rankpulse.agent.recorders.operations import Operation, operations
from rankpulse.agent.recorders.pattern import continues_pattern

MAX_GROUPS = 256
# Reading entries holds the GIL for up to 60 ms, so unasked reads have a budget.
_READ_BURST, _SECONDS_PER_READ = 3.0, 30.0
_RECORDER_OFF = "torch's Flight Recorder is off (set TORCH_FR_BUFFER_SIZE=2000)"


class _Recorder:
    """One backend's recorder, and the groups that it covers."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.blind_because = reader.blind_because()
        self.statuses: dict[int, Counters] = {}
        self.unread_since: dict[int, float] = {}

    def poll(self, now: float) -> bool:
        if self.blind_because:
            return False
        try:
            statuses = self.reader.status()
        except Exception as error:
            self.give_up(error)
            return False
        moved = [key for key, status in statuses.items() if self.statuses.get(key) != status]
        self.statuses = statuses
        self.unread_since.update(dict.fromkeys(moved, now))
        return bool(moved)

    def stuck_work(self, now: float) -> list[int]:
        return [
            key
            for key, since in self.unread_since.items()
            if key in self.statuses and self.statuses[key].busy and now - since >= STILL_AFTER
        ]

    def give_up(self, error: Exception) -> None:
        self.statuses = {}
        self.blind_because = f"its recorder gave data of an unknown form ({error!r:.80})"


class Collectives:
    """Not thread-safe: the rank calls it under one lock, apart from `mark_step`."""

    def __init__(
        self, c10d: Any, native: Any, now: float, belongs: Callable[[Any], bool], since_ns: int
    ) -> None:
        """`belongs` tells whether a process group is part of the world begun at `since_ns`."""
        self._c10d, self._native, self._belongs = c10d, native, belongs
        self._since_ns = since_ns
        self.groups: list[Group] = []
        self.moved_at = now
        self._known: weakref.WeakKeyDictionary[Any, list[Group]] = weakref.WeakKeyDictionary()
        self._recorders: dict[str, _Recorder] = {}
        self._problem: str | None = None
        self._read_at_stop: dict[str, float] = {}
        self._reads_left, self._budget_at = _READ_BURST, now
        self._hidden_transfer: tuple[str, Operation] | None = None

    def poll(self, now: float) -> None:
        try:
            self._discover(now)
        except Exception as error:
            self._problem = f"Process groups cannot be read on this torch ({error!r:.80})."
        self.poll_recorders(now)
        moved = [group.poll(self._recorders[group.backend].statuses, now) for group in self.groups]
        if any(moved):
            self.moved_at, self._hidden_transfer = now, None

    def poll_recorders(self, now: float) -> None:
        """All that `waiting` needs."""
        moved = [recorder.poll(now) for recorder in self._recorders.values()]
        if any(moved):
            self.moved_at, self._hidden_transfer = now, None

    def read_entries(self, now: float, *, asked: bool, in_collective: bool) -> bool:
        """Read entries where a stop calls for it. Return whether anything was read."""
        self._reads_left = min(
            _READ_BURST, self._reads_left + (now - self._budget_at) / _SECONDS_PER_READ
        )
        self._budget_at = now
        read = False
        for backend, recorder in self._recorders.items():
            still = now - self.moved_at >= STILL_AFTER
            new_stop = still and self._read_at_stop.get(backend) != self.moved_at
            stuck = bool(recorder.stuck_work(now))
            if asked:
                unsure = any(g.status_is_ambiguous for g in self.groups if g.backend == backend)
                due = stuck or (new_stop and (unsure or not recorder.reader.waits_to_be_asked))
            else:
                allowed = self._reads_left >= 1 and not recorder.reader.waits_to_be_asked
                due = allowed and (stuck or (new_stop and in_collective))
                self._reads_left -= due
            read |= due and self._read(backend)
        return read

    def read_last_entries(self) -> None:
        """For a rank that is failing, where reading is safe."""
        for backend, recorder in self._recorders.items():
            if not recorder.reader.waits_to_be_asked:
                self._read(backend)

    def mark_step(self, step: int) -> None:
        for group in self.groups:
            if len(group.members) > 1:
                group.mark_step(step)

    def waiting(self) -> tuple[bool, bool]:
        """Whether any operation is unfinished now, and whether start events were the judge."""
        misleading = {(g.backend, g.status_id) for g in self.groups if g.status_misleads}
        statuses = [
            status
            for backend, recorder in self._recorders.items()
            for key, status in recorder.statuses.items()
            if (backend, key) not in misleading
        ]
        if timed := [status for status in statuses if status.started >= 0]:
            return any(status.started != status.completed for status in timed), True
        return bool(transfers.blocked) or any(status.busy for status in statuses), False

    def pipeline_stage(self, rank: int) -> str:
        """Equal for ranks that hold the same place in every group that sends and receives."""
        pipelines = [group for group in self.groups if group.name in transfers.pipelines]
        return ",".join(str(group.members.index(rank)) for group in pipelines)[:200]

    def gaps(self) -> list[str]:
        """What cannot be seen on this rank, in words for the job's page."""
        reasons = {
            group.backend: self._blind_because(group) for group in self.groups if group.counter
        }
        gaps = [
            f"Unfinished {backend} operations are not visible: {reason}."
            for backend, reason in reasons.items()
            if reason
        ]
        return [self._problem, *gaps] if self._problem else gaps

    def reading(self, now: float, with_rhythm: bool) -> dict[str, Any]:
        groups = [g.reading(now, bool(self._blind_because(g)), with_rhythm) for g in self.groups]
        if self._hidden_transfer:
            key, operation = self._hidden_transfer
            for group in groups:
                if group["key"] == key:
                    group.setdefault("pending", operation)
        placed = {(group.backend, group.status_id) for group in self.groups}
        unplaced_work = any(
            (backend, key) not in placed
            for backend, recorder in self._recorders.items()
            for key in recorder.stuck_work(now)
        )
        return {"groups": groups, "unplaced_work": unplaced_work}

    def _blind_because(self, group: Group) -> str | None:
        recorder = self._recorders[group.backend]
        # The first collective is counted long before it is recorded, while NCCL connects.
        if not recorder.blind_because and group.seq_estimate > 2 and not recorder.statuses:
            return _RECORDER_OFF
        return recorder.blind_because

    def _read(self, backend: str) -> bool:
        recorder = self._recorders[backend]
        try:
            entries = None if recorder.blind_because else recorder.reader.entries()
            if entries is None:
                return False
            self._learn(backend, entries)
        except Exception as error:
            recorder.give_up(error)
        recorder.unread_since.clear()
        self._read_at_stop[backend] = self.moved_at
        return True

    def _learn(self, backend: str, entries: list[Entry]) -> None:
        recorder = self._recorders[backend]
        by_name: dict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            # Groups of an earlier world linger in the recorder under the same names.
            if entry["time_created_ns"] >= self._since_ns:
                by_name[entry["process_group"][0]].append(entry)
        stream: list[tuple[str, Operation]] = []
        for group in (group for group in self.groups if group.backend == backend):
            own = by_name[group.name]
            if own and group.status_id is None:
                group.status_id = own[-1]["pg_id"]
                group.status = recorder.statuses.get(own[-1]["pg_id"])
            found = operations(own, group.members)
            group.learn(found)
            stream += [(group.key, operation) for operation in found]
        stream.sort(key=lambda item: item[1]["issued"])
        edge = next((i for i, (_, each) in enumerate(stream) if not each["done"]), len(stream))
        shapes = [(key, each["op"], each.get("elements")) for key, each in stream]
        if edge < len(stream):
            stream[edge][1]["expected"] = continues_pattern(shapes[:edge], shapes[edge])
        if recorder.reader.hides_batched_transfers and edge:
            key, last = stream[edge - 1]
            if last.get("p2p"):
                self._hidden_transfer = key, {**last, "done": False, "unconfirmed": True}

    def _discover(self, now: float) -> None:
        groups: list[Group] = []
        for process_group, local_ranks in dict(self._c10d._world.pg_group_ranks).items():
            if isinstance(process_group, int):  # Stands for a group that leaves this rank out.
                continue
            if process_group not in self._known:
                members = sorted(local_ranks, key=local_ranks.get)
                ours = self._belongs(process_group)
                found = self._groups_of(process_group, members, groups, now) if ours else []
                self._known[process_group] = found
            groups += self._known[process_group]
        self.groups = groups[:MAX_GROUPS]
        if len(groups) > MAX_GROUPS:
            self._problem = f"Only a rank's first {MAX_GROUPS} process groups are watched."

    def _groups_of(
        self, process_group: Any, members: list[int], older: list[Group], now: float
    ) -> list[Group]:
        name, fingerprint = str(process_group.group_name), digest(str(members))[:10]
        if not name.isdigit() or len(name) > 9:
            # Members can disagree on a hashed name, but they create their groups in one order.
            taken = {group.key.split(":")[-2] for group in older if group.members == members}
            name = next(f"h{n}" for n in range(len(taken) + 1) if f"h{n}" not in taken)
        groups: dict[str, Group] = {}
        for device in process_group._device_types:
            with guard.harmless():
                backend = str(process_group._get_backend(device).name()).lower()[:24]
                if backend not in self._recorders:
                    reader = recorders.reader_for(backend, self._native)
                    self._recorders[backend] = _Recorder(reader)
                key, reader = f"{backend}:{name}:{fingerprint}", self._recorders[backend].reader
                groups[backend] = Group(key, process_group, device, members, reader)
                groups[backend].moved_at = now
        return list(groups.values())
