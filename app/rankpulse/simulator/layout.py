"""Lays a job out as Megatron does: its process groups, and what each rank issues in a step."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from rankpulse.common.digest import digest
from rankpulse.report.ranges import as_ranges
from rankpulse.report.schema import Group

GPUS_PER_HOST = 8


class Call(NamedTuple):
    """A collective that a rank issues or, with `to` or `source`, a send or a receive."""

    group: str  # A key of `Layout.groups`.
    op: str
    to: int | None = None
    source: int | None = None

    @property
    def peer(self) -> int | None:
        return self.source if self.to is None else self.to


@dataclass(frozen=True)
class Layout:
    """The degrees of tensor, pipeline and data parallelism.

    Neighbouring ranks form a tensor-parallel group. Each pipeline stage is a run of `tensor * data`
    ranks.
    """

    tensor: int
    pipeline: int
    data: int

    @staticmethod
    def of(size: int) -> Layout:
        """Return a plausible layout for `size` ranks."""
        tensor = next(n for n in (8, 4, 2, 1) if n == 1 or (size % n == 0 and size >= 2 * n))
        rest = size // tensor
        pipeline = next(n for n in (4, 2, 1) if n == 1 or (rest % n == 0 and rest >= 2 * n))
        return Layout(tensor, pipeline, rest // pipeline)

    @property
    def size(self) -> int:
        return self.tensor * self.pipeline * self.data

    def groups(self, rank: int) -> dict[str, Group]:
        """Return the process groups that a rank is in, by their description."""
        pipeline_stride = self.tensor * self.data
        offset, first = rank % pipeline_stride, rank - rank % pipeline_stride
        first_in_tensor, first_peer = rank - rank % self.tensor, first + rank % self.tensor
        tensor = (range(first_in_tensor, first_in_tensor + self.tensor),)
        data = (range(first_peer, first + pipeline_stride, self.tensor),)
        starts = range(first_in_tensor % pipeline_stride, self.size, pipeline_stride)
        members = {
            "default_pg": (range(self.size),),
            "TENSOR_MODEL_PARALLEL_GROUP": tensor,
            "PIPELINE_MODEL_PARALLEL_GROUP": (range(offset, self.size, pipeline_stride),),
            "DATA_PARALLEL_GROUP": data,
            "DATA_PARALLEL_GROUP_WITH_CP": data,
            "DATA_PARALLEL_GROUP_GLOO": data,
            "CONTEXT_PARALLEL_GROUP": (range(rank, rank + 1),),
            "MODEL_PARALLEL_GROUP": tuple(range(start, start + self.tensor) for start in starts),
            "TENSOR_AND_DATA_PARALLEL_GROUP": (range(first, first + pipeline_stride),),
            "TENSOR_AND_CONTEXT_PARALLEL_GROUP": tensor,
            "EXPERT_TENSOR_PARALLEL_GROUP": tensor,
            "EXPERT_DATA_PARALLEL_GROUP": data,
            "EXPERT_MODEL_PARALLEL_GROUP": (range(rank, rank + 1),),
        }
        return {
            kind: _group(kind, position * self.size + ranges[0].start, ranges)
            for position, (kind, ranges) in enumerate(members.items())
        }

    def step(self, rank: int) -> list[Call]:
        """Return the calls that a rank issues in one training step, in order."""
        pipeline_stride, pipe = self.tensor * self.data, "PIPELINE_MODEL_PARALLEL_GROUP"
        before = [rank - pipeline_stride] if rank >= pipeline_stride else []
        after = [rank + pipeline_stride] if rank + pipeline_stride < self.size else []
        return [
            # The forward pass uses `batch_isend_irecv`, and the backward pass plain p2p calls.
            *(Call(pipe, "COALESCED", source=peer) for peer in before),
            Call("TENSOR_MODEL_PARALLEL_GROUP", "_ALLGATHER_BASE"),
            Call("TENSOR_MODEL_PARALLEL_GROUP", "_REDUCE_SCATTER_BASE"),
            *(Call(pipe, "COALESCED", to=peer) for peer in after),
            *(Call(pipe, "RECV", source=peer) for peer in after),
            Call("TENSOR_MODEL_PARALLEL_GROUP", "ALLREDUCE"),
            *(Call(pipe, "SEND", to=peer) for peer in before),
            Call("DATA_PARALLEL_GROUP_WITH_CP", "COALESCED"),
            Call("MODEL_PARALLEL_GROUP", "ALLREDUCE"),
            Call("DATA_PARALLEL_GROUP_WITH_CP", "_ALLGATHER_BASE"),
            Call("default_pg", "ALLREDUCE"),
        ]


@cache
def _group(kind: str, name: int, ranges: tuple[range, ...]) -> Group:
    """Return a process group. It is cached, so that all its members share one object."""
    backend = "gloo" if kind.endswith("GLOO") else "nccl"
    triples = as_ranges(rank for run in ranges for rank in run)
    return Group(
        key=f"{backend}:{name}:{digest(str(triples))[:10]}",
        name=str(name),
        description=kind,
        backend=backend,
        members=[(start, stop, stride) for start, stop, stride in triples],
        timeout=600,
    )
