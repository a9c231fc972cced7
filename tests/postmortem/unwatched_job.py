"""A real Gloo job in which rank 2 has the "stall" or "segfault" of argv[1]. Dumps go to argv[2]."""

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


def dump():
    """As NCCL's watchdog does for all ranks when one of them times out."""
    store.wait(["timed out"])
    native = torch._C._distributed_c10d
    content = native._dump_fr_trace_json() if rank % 2 else native._dump_fr_trace()
    (FOLDER / f"trace_rank_{rank}").write_bytes(content)
    store.set(f"dumped {rank}", "")


def read_batch(step):
    if step == 3 and FAULT == "stall":  # Not sooner: on a busy machine, ranks start far apart.
        dist.group.WORLD.set_timeout(timedelta(seconds=3))
    if step == 3 and rank == 2:
        ctypes.string_at(0) if FAULT == "segfault" else threading.Event().wait()
    return torch.ones(4)


faulthandler.enable()
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
store, signals = dist.TCPStore(*address), dist.TCPStore(*address)
threading.Thread(target=dump, daemon=True).start()
try:
    for step in range(5):
        dist.all_reduce(read_batch(step))
except RuntimeError:
    if FAULT == "stall":
        signals.set("timed out", "")
        signals.wait([f"dumped {each}" for each in range(size)])
    raise
