"""DDP under any launcher. Its argument is the rank that stalls, if one does."""

import os
import sys
import time

import faults
import torch
import torch.distributed as dist


def first_of(*names):
    return int(next(os.environ[name] for name in names if name in os.environ))


def read_batch(step):
    if step == 20 and sys.argv[-1] == str(dist.get_rank()):
        faults.hang()
    time.sleep(0.05)
    return torch.randn(4, 8)


dist.init_process_group(
    "gloo",
    rank=first_of("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"),
    world_size=first_of("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_NTASKS"),
)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(5000):
    optimizer.zero_grad()
    model(read_batch(step)).square().mean().backward()
    optimizer.step()
