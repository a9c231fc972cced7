"""OpenRLHF's base classes, around a critic that needs no GPU."""

import sys
from unittest.mock import MagicMock

import faults
import torch

# It imports these at the top of its modules, and this job calls neither.
for name in (
    "flash_attn.bert_padding",
    "flash_attn.utils.distributed",
    "vllm",
    "vllm.inputs",
    "vllm.utils",
):
    sys.modules[name] = MagicMock()

from openrlhf.trainer.ppo_trainer import BasePPOTrainer  # noqa: E402
from openrlhf.trainer.ray.launcher import BaseModelActor, RayActorGroup  # noqa: E402


class CriticModelActor(BaseModelActor):
    fits = 0

    def fit(self):
        if not torch.distributed.is_initialized():
            torch.distributed.init_process_group("gloo")
        self.fits += 1
        if (self.fits, self._rank) == (4, 1):
            faults.hang()
        torch.distributed.barrier()
        return {"critic_loss": 0.5}


class PPOTrainer(BasePPOTrainer):
    def __init__(self, critic: RayActorGroup):
        args = MagicMock()
        args.logger.wandb.key = args.logger.tensorboard_dir = args.ds.enable_sleep = None
        args.critic.freezing_steps = args.logger.logging_steps = args.ckpt.save_steps = 100
        super().__init__(MagicMock(args=args), None, critic, None, None, None, None)

    def fit(self):
        for step in range(1, 10):
            self.save_logs_and_checkpoints(step, self.ppo_train(step))
