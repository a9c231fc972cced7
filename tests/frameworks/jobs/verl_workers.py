"""verl's own worker, with an engine and a backend that need no GPU."""

import faults
import torch
from verl.single_controller.base.decorator import Dispatch, register
from verl.workers import engine_workers
from verl.workers.engine import BaseEngine, EngineRegistry

engine_workers.initialize_global_process_group_ray = lambda **_: (
    torch.distributed.init_process_group("gloo")
)
engine_workers.set_numa_affinity = lambda: None


@EngineRegistry.register(model_type="value_model", backend="tiny", device=["cpu", "cuda"])
class Engine(BaseEngine):
    def __init__(self, model_config, **configs):
        self.model_config = model_config
        self.norm = 0.0

    def get_data_parallel_rank(self):
        return torch.distributed.get_rank()

    def is_mp_src_rank_with_outputs(self):
        return True

    def optimizer_zero_grad(self):
        pass

    def forward_backward_batch(self, data, loss_function, forward_only):
        torch.distributed.barrier()
        return {"loss": [0.25, 0.5], "metrics": {}}

    def optimizer_step(self):
        return self.norm


class Critic(engine_workers.TrainingWorker):
    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def update(self, step):
        if (step, self.rank) == (4, 1):
            faults.strike()
            raise RuntimeError("CUDA error: misaligned address")
        self.engine.norm = float("inf") if (step, self.rank) == (3, 1) else 1.5
        self.engine.train_batch({}, None)
