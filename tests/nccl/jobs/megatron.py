"""The job that the simulator plays, made real: its 13 groups, its calls and a stack as deep."""

import os
import threading

import torch
import torch.distributed as dist

from rankpulse.simulator.layout import Layout
from tests.nccl.jobs.training import exchange, network, rank, read_loss, stall, start, tensor
from tests.nccl.stand_in.controls import kernel

LAYOUT, CULPRIT = Layout(2, 2, 2), 0


def make_groups():
    everyones = [LAYOUT.groups(number) for number in range(LAYOUT.size)]
    made = {"default_pg": dist.group.WORLD}
    for kind in list(everyones[0])[1:]:
        for group in {each[kind].key: each[kind] for each in everyones}.values():
            backend = "gloo" if group.backend == "gloo" else None
            new = dist.new_group(group.ranks, backend=backend, group_desc=kind)
            made |= {kind: new} if group.has(rank()) else {}
    return made


def issue(call, group):
    if call.peer is not None:
        function = dist.irecv if call.to is None else dist.isend
        if call.op == "COALESCED":
            return exchange((function, call.peer), group=group)
        return function(tensor(), call.peer, group).wait()
    part, whole = tensor(), tensor(4 * group.size())
    if call.op == "_ALLGATHER_BASE":
        return dist.all_gather_into_tensor(whole, part, group)
    if call.op == "ALLREDUCE":
        return dist.all_reduce(part, group=group)
    return dist.reduce_scatter_tensor(part, whole, group=group)


class Layer(torch.nn.Module):
    """Each adds the frames of a module's call to the stack."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self):
        return self.inner()


def train():
    """Train until the test makes the file `stall`."""
    start()
    groups = make_groups()
    model = torch.nn.parallel.DistributedDataParallel(
        network(), process_group=groups["DATA_PARALLEL_GROUP"]
    )
    sgd = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):  # As a data loader's and a logger's.
        threading.Thread(target=threading.Event().wait, daemon=True).start()

    def step():
        if os.path.exists("stall"):
            stall(CULPRIT)
        kernel(0.1)
        for call in LAYOUT.step(rank()):
            issue(call, groups[call.group])
        model(tensor((4, 8))).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        sgd.step()
        read_loss()

    for _ in range(12):
        step = Layer(step)
    while True:
        step()
