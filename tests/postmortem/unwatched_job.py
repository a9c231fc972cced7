"""A real Gloo job in which rank 2 fails as argv[1] says. Dumps go to the folder argv[2]."""

import ctypes
import faulthandler
import os
import sys
import threading
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

FAULT, FOLDER = sys.argv[1], Path(sys.argv[2])
PATIENCE = timedelta(seconds=2)


def dump():
    """As NCCL's watchdog does for all ranks when one of them times out."""
    store.wait(["timed out"])
    native = torch._C._distributed_c10d
    content = native._dump_fr_trace_json() if rank % 2 else native._dump_fr_trace()
    (FOLDER / f"trace_rank_{rank}").write_bytes(content)
    store.set(f"dumped {rank}", "")


def read_batch(step):
    if rank != 2 or step != 3:
        return torch.ones(4)
    if FAULT == "raise":
        raise ValueError("the batch is empty")
    if FAULT == "segfault":
        ctypes.string_at(0)
    if FAULT in ("stall", "barrier"):
        threading.Event().wait()
    return torch.ones(8 if FAULT == "size" else 4)


def train():
    for step in range(5):
        batch = read_batch(step)
        if FAULT == "barrier":
            dist.monitored_barrier(timeout=PATIENCE if step == 3 else None, wait_all_ranks=True)
        if step == 3:  # Not sooner: on a busy machine, ranks start far apart.
            dist.group.WORLD.set_timeout(PATIENCE * (10 if FAULT == "barrier" else 1))
        if FAULT == "skip" and rank == 2 and step == 3:
            dist.broadcast(batch, 0)
        dist.all_reduce(batch)


faulthandler.enable()
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
store, signals = dist.TCPStore(*address), dist.TCPStore(*address)
threading.Thread(target=dump, daemon=True).start()
try:
    train()
except RuntimeError:
    if FAULT in ("stall", "skip"):
        signals.set("timed out", "")
        signals.wait([f"dumped {each}" for each in range(size)])
    raise
dist.destroy_process_group()
