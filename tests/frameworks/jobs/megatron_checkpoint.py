"""Saves and loads a tensor-parallel weight. Its argument says where the fault is."""

import os
import sys

import faults
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler


class Corrupt:
    """Crashes whoever loads it."""

    def __reduce__(self):
        return faults.segfault, ()


def sharded(weight):
    place = 0, dist.get_rank(), dist.get_world_size()
    return {"weight": ShardedTensor.from_rank_offsets("weight", weight, place)}


def main():
    # Megatron's writer assumes a GPU in these two calls, and needs nothing else of it.
    torch.cuda.synchronize = lambda *args: None
    torch.cuda.current_device = lambda: "cpu"

    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=dist.get_world_size())
    os.makedirs("checkpoint", exist_ok=True)
    weight = torch.ones(2, 4, requires_grad=True)

    if sys.argv[1] == "load":
        dist_checkpointing.save(sharded(weight.detach()) | {"args": Corrupt()}, "checkpoint")
        torch.serialization.add_safe_globals([faults.segfault])
        dist_checkpointing.load(sharded(torch.zeros(2, 4)), "checkpoint")

    optimizer = torch.optim.SGD([weight], lr=0.5)
    scheduler = OptimizerParamScheduler(
        optimizer, 0.0, 0.5, 0.5, 0, 1000, "constant", 0.0, 0.0, 1000, "constant"
    )
    for _ in range(5):
        optimizer.step()
        scheduler.step(increment=16)
    dist_checkpointing.save(sharded(weight.detach()), "checkpoint")
    loaded = dist_checkpointing.load(sharded(torch.zeros(2, 4)), "checkpoint")
    if dist.get_rank() == 1:
        faults.hang()
    dist.all_reduce(loaded["weight"], group=parallel_state.get_tensor_model_parallel_group())


if __name__ == "__main__":  # Megatron writes from processes that it spawns.
    main()
