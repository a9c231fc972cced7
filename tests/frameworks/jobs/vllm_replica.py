"""vLLM's groups and worker on Gloo, around a model that is one all-reduce and then a fault."""

import os
import sys
from unittest.mock import MagicMock

import faults
import torch

sys.modules["xgrammar"] = MagicMock()  # It needs Triton, and this job never calls it.

from vllm.distributed import parallel_state  # noqa: E402
from vllm.v1.worker.gpu_worker import Worker  # noqa: E402

rank = int(os.environ["SEAT"])
parallel_state.init_distributed_environment(2, rank, sys.argv[1], rank, "gloo")
group = parallel_state.GroupCoordinator([[0, 1]], rank, "gloo", False, group_name="tp")


def model(*args):
    if rank == 1:
        faults.hang()
        raise RuntimeError("CUDA error: misaligned address")
    torch.distributed.all_reduce(torch.ones(1), group=group.device_group)


worker = MagicMock(_pp_send_work=[])
worker.model_runner.execute_model = model
worker.annotate_profile.return_value.__exit__.return_value = False
try:
    Worker.execute_model(worker, MagicMock(total_num_scheduled_tokens=0))
except RuntimeError:  # As vLLM's worker process does, it lives on.
    faults.wait_for_file("end")
