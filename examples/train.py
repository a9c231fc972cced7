"""A small DDP job with a fault switch. It knows nothing about rankpulse.

rankpulse run -- torchrun --nproc-per-node 4 examples/train.py --fault stall --culprit 2
"""

import argparse
import ctypes
import os
import time

import torch
import torch.distributed as dist


def read_batch(fault: str | None) -> torch.Tensor:
    time.sleep({"stall": 3600, "straggler": 0.13}.get(fault or "", 0.1))
    if fault == "crash":
        ctypes.string_at(0)
    if fault == "gil":
        ctypes.PyDLL(None).sleep(3600)
    return torch.full((16, 64), torch.nan) if fault == "nonfinite" else torch.randn(16, 64)


def main() -> None:
    faults = ["stall", "desync", "crash", "gil", "straggler", "nonfinite"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fault", choices=faults)
    parser.add_argument("--culprit", type=int, default=1)
    parser.add_argument("--at-step", type=int, default=50)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()

    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    for step in range(1, options.steps + 1):
        strikes = dist.get_rank() == options.culprit and step >= options.at_step
        batch = read_batch(options.fault if strikes else None).to(device)
        if strikes and options.fault == "desync":
            dist.broadcast(batch, src=(options.culprit + 1) % dist.get_world_size())
        optimizer.zero_grad()
        (model(batch) - batch[:, :1]).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
