"""The NCCL readers, against stand-ins that give data in the shapes of torch's recorders."""

import json
import os
import sys
from datetime import timedelta
from types import SimpleNamespace

import msgspec
import pytest

from rankpulse.agent import recorders, transfers
from rankpulse.agent.collectives import Collectives
from rankpulse.agent.ranges import as_ranges
from rankpulse.agent.recorders import capture
from rankpulse.agent.recorders.pattern import continues_pattern
from rankpulse.diagnosis.readings import State


class ProcessGroup:
    """A group and its backend, which keeps its counters as torch does."""

    _device_types = ("cuda",)
    group_desc = "undefined"
    options = SimpleNamespace(_timeout=timedelta(minutes=10))

    def __init__(self, torch, name):
        self.torch, self.group_name, self.id = torch, name, len(torch.groups)
        self.collectives = self.transfers = self.operations = 0
        if torch.backend == "nccl":
            self.uid = self.id

    def _get_backend(self, device):
        return self

    def name(self):
        return self.torch.backend

    def _get_sequence_number_for_group(self):
        return self.collectives

    def record(self, name, done, sizes=((8,),), outputs=None, p2p=False, seq=None):
        legacy = self.torch.backend == "nccl"
        self.operations += 1
        self.torch.entries.append(
            {
                "record_id": len(self.torch.entries),
                "pg_id": self.id,
                "process_group": [self.group_name, self.group_desc],
                "collective_seq_id": self.collectives,
                "p2p_seq_id": self.transfers,
                "op_id": self.operations - (not legacy),
                "profiling_name": f"{self.torch.backend}:{name}",
                "time_created_ns": 1_700_000_000_000_000_000 + 1000 * len(self.torch.entries),
                "time_discovered_started_ns": 0,
                "time_discovered_completed_ns": 0,
                "input_sizes": sizes,
                "output_sizes": outputs or sizes,
                "input_dtypes": ["BFloat16"] * len(sizes),
                "output_dtypes": ["BFloat16"] * len(outputs or sizes),
                "state": "completed" if done else "scheduled",
                "retired": done,
                "is_p2p": p2p,
                "timeout_ms": 600000,
            }
        )
        if seq is not None:
            status = self.torch.status.setdefault(str(self.id), dict.fromkeys(STATUS, "-1"))
            number = str(seq if legacy else self.operations - 1)
            status.update(dict.fromkeys(STATUS[: 1 + done], number))

    def collective(self, name="all_reduce", done=True, **shapes):
        self.collectives += 1
        self.record(name, done, seq=self.collectives, **shapes)

    def transfer(self, name, done):
        self.transfers += 1
        self.record(name, done, p2p=True, seq=self.transfers)

    def batch(self, *names, done):
        self.transfers += 1
        for name in names:
            self.record(name, False, p2p=True)
        self.record("coalesced", done, sizes=(), seq=self.transfers)


STATUS = ("last_enqueued_collective", "last_completed_collective", "last_started_collective")


class Torch:
    def __init__(self, backend):
        self.backend, self.groups, self.entries, self.status, self.entry_reads = (
            backend,
            {},
            [],
            {},
            0,
        )
        c10d = SimpleNamespace(_world=SimpleNamespace(pg_group_ranks=self.groups))
        self.collectives = Collectives(c10d, self, 0, lambda group: True, 0)
        self.now = 0

    def group(self, members, name=None):
        group = ProcessGroup(self, name or str(len(self.groups)))
        self.groups[group] = {rank: local for local, rank in enumerate(members)}
        return group

    def _dump(self, ours, with_entries):
        self.entry_reads += with_entries
        dump = {"version": "2.10", "pg_config": {}, "pg_status": self.status if ours else {}}
        return json.dumps(
            dump | ({"entries": self.entries} if ours and with_entries else {})
        ).encode()

    def _dump_nccl_trace_json(self, with_entries, only_active):
        return self._dump(self.backend == "nccl", with_entries)

    def _dump_fr_trace_json(self, with_entries, only_active, backend="gloo"):
        return self._dump(backend == self.backend == "nccl2", with_entries)

    def stand_still(self, asked=True):
        for _ in range(4):
            self.now += 0.6
            self.collectives.poll(self.now)
            self.collectives.read_entries(self.now, asked=asked, in_collective=False)
        reading = self.collectives.reading(self.now, with_rhythm=True)
        return msgspec.convert(reading, State).groups


@pytest.fixture(params=["nccl", "nccl2"])
def torch(request):
    return Torch(request.param)


@pytest.fixture
def legacy():
    return Torch("nccl")


def test_the_oldest_unfinished_operation_is_reported_with_the_cpu_far_ahead(torch):
    tensor, data = torch.group([0, 1]), torch.group([0, 8])
    tensor.collective()
    tensor.collective("_all_gather_base", done=False, sizes=[[4, 2]], outputs=[[8, 2]])
    data.collective(done=False)
    tensor.collective(done=False)

    first, second = torch.stand_still()

    assert (first.seq, first.exact) == (3, True)
    assert (first.pending.op, first.pending.seq, first.pending.elements) == (
        "_ALLGATHER_BASE",
        2,
        16,
    )
    assert first.pending.issued < second.pending.issued
    assert torch.entry_reads == 1


def test_sends_do_not_count_as_collectives_and_name_global_peers(torch):
    pipeline = torch.group([4, 12, 20])
    pipeline.collective()
    for _ in range(50):
        pipeline.transfer("send 1->2", done=True)
    pipeline.transfer("recv 1<-0", done=False)

    (state,) = torch.stand_still()

    assert state.seq == 1
    assert (state.pending.op, state.pending.seq, state.pending.source) == ("RECV", 51, (4,))


def test_members_of_a_finished_batch_are_no_wait(legacy, monkeypatch):
    monkeypatch.setattr(transfers, "pipelines", {"0"})
    pipeline = legacy.group([0, 8, 16])
    pipeline.batch("send 1->2", "recv 1<-0", done=True)
    pipeline.collective(done=False)

    assert legacy.stand_still(asked=False)[0].blind  # Batch 1 and collective 1 look alike.
    assert legacy.stand_still()[0].pending.op == "ALLREDUCE"


def test_an_unfinished_batch_waits_for_all_its_peers(legacy):
    pipeline = legacy.group([0, 8, 16])
    pipeline.batch("send 1->0", done=True)
    pipeline.batch("send 1->2", "recv 1<-0", done=False)

    pending = legacy.stand_still()[0].pending

    assert (pending.op, pending.seq, pending.to, pending.source) == ("COALESCED", 2, (16,), (0,))


def test_an_uneven_gather_is_one_operation_with_no_size(legacy):
    group = legacy.group([0, 1])
    group.collectives += 1
    for size in (3, 5):
        group.record("_broadcast_oop", False, sizes=[[size]])
    group.record("coalesced", False, sizes=(), seq=1)

    pending = legacy.stand_still()[0].pending

    assert (pending.op, pending.seq, pending.elements) == ("ALLGATHER", 1, None)


def test_legacy_entries_are_read_only_when_asked_and_only_with_work_pending(legacy):
    group = legacy.group([0, 1])
    group.collective()
    assert legacy.stand_still(asked=True)[0].pending is None
    group.collective(done=False)

    assert legacy.stand_still(asked=False)[0].pending.op is None
    assert legacy.entry_reads == 0


def test_legacy_entries_are_not_read_during_graph_capture(legacy):
    legacy.group([0, 1]).collective(done=False)

    capture.begin()
    try:
        legacy.stand_still()
    finally:
        capture.end()

    assert legacy.entry_reads == 0
    assert legacy.stand_still()[0].pending.op == "ALLREDUCE"


@pytest.mark.parametrize(
    ("variable", "value", "blind"),
    [("RANKPULSE_NCCL_ENTRIES", "0", False), ("TORCH_NCCL_BLOCKING_WAIT", "1", True)],
)
def test_legacy_entries_are_never_read_under(legacy, monkeypatch, variable, value, blind):
    monkeypatch.setenv(variable, value)
    legacy.group([0, 1]).collective(done=False)

    (state,) = legacy.stand_still()

    assert (legacy.entry_reads, state.seq, state.blind) == (0, 1, blind)
    assert bool(legacy.collectives.gaps()) == blind


def test_nccl2_reads_unasked_within_a_budget():
    torch = Torch("nccl2")
    group = torch.group([0, 1])
    for _ in range(10):
        group.collective()
        group.collective(done=False)
        torch.stand_still(asked=False)

    assert torch.entry_reads == 3


def test_nccl2_marks_a_retired_transfer_as_unconfirmed():
    torch = Torch("nccl2")
    torch.group([0, 8]).transfer("recv 0<-1", done=True)

    pending = torch.stand_still()[0].pending

    assert (pending.unconfirmed, pending.source) == (True, (8,))


def test_an_nccl2_pipeline_whose_batches_never_complete_is_not_stuck(monkeypatch):
    monkeypatch.setattr(transfers, "pipelines", {"0"})
    torch = Torch("nccl2")
    pipeline = torch.group([0, 8])
    pipeline.transfer("send 0->1", done=True)
    torch.stand_still()
    for number in range(1, 30):
        torch.status["0"]["last_enqueued_collective"] = str(number)
        torch.collectives.poll(torch.now + number)

    assert "pending" not in torch.collectives.reading(torch.now + 29, False)["groups"][0]
    assert torch.collectives.waiting() == (False, False)


def test_a_batch_of_collectives_absorbs_its_members_and_nothing_before_them(legacy):
    group = legacy.group([0, 1])
    group.transfer("send 0->1", done=True)
    group.collectives += 1
    for _ in range(2):
        group.record("broadcast", False)
    group.record("coalesced", True, sizes=(), seq=1)
    group.collective(done=False)

    (state,) = legacy.stand_still()

    assert [(each.op, each.seq, each.done) for each in state.recent] == [
        ("COALESCED", 1, True),
        ("ALLREDUCE", 2, False),
    ]


def test_a_recorder_that_is_off_is_a_gap(torch):
    torch.group([0, 1]).collectives = 40

    assert torch.stand_still()[0].blind
    assert "Flight Recorder is off" in torch.collectives.gaps()[0]


def test_an_unknown_backend_still_gives_sequence_numbers():
    torch = Torch("xccl")
    torch.group([0, 1]).collectives = 40

    assert torch.stand_still()[0].seq == 40
    assert "no reader for this backend" in torch.collectives.gaps()[0]


def test_groups_match_across_ranks_by_members_whatever_their_names():
    def key(members, name):
        torch = Torch("nccl")
        torch.group(members, name)
        return torch.stand_still()[0].key

    assert key([0, 1], "5") != key([2, 3], "5")
    assert key([0, 1], "a1" * 20) == key([0, 1], "b2" * 20)


@pytest.mark.parametrize(
    ("version", "given", "expected"),
    [
        ("2.6.0+cu124", {}, {"TORCH_NCCL_TRACE_BUFFER_SIZE": "2000"}),
        ("2.10.0", {}, {"TORCH_FR_BUFFER_SIZE": "2000"}),
        ("2.9.1", {"TORCH_NCCL_TRACE_BUFFER_SIZE": "0"}, {"TORCH_NCCL_TRACE_BUFFER_SIZE": "0"}),
        ("2.11.0", {}, {}),
    ],
)
def test_the_recorder_is_turned_on_where_torch_leaves_it_off(monkeypatch, version, given, expected):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(__version__=version))
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", dict(given))
        recorders.turn_on()
        assert os.environ == expected


@pytest.mark.parametrize(
    ("history", "latest", "expected"),
    [
        ("xy" + "ab" * 9 + "a", "b", True),
        ("xy" + "ab" * 9 + "a", "a", False),
        ("aaaaaaab" * 4 + "aaaaaaa", "b", True),
        ("aaaaaaab" * 2 + "aaaaaaa", "b", None),
        ("", "a", None),
    ],
)
def test_the_pattern_of_earlier_steps(history, latest, expected):
    assert continues_pattern(history, latest) is expected


@pytest.mark.parametrize(
    ("ranks", "runs"), [(range(16384), 1), (range(3, 16384, 8), 1), ([0, 1, 2, 8, 9, 10, 40], 3)]
)
def test_members_travel_as_ranges(ranks, runs):
    found = as_ranges(ranks)

    assert len(found) == runs
    assert [rank for run in found for rank in range(*run)] == list(ranks)
