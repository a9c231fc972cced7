"""ZeRO 2, resumed at step 100. Rank 0 is slow to save, with a sub-group on the default timeout."""

from datetime import timedelta

import deepspeed
import faults
import torch


class SlowToSave:
    def __reduce__(self):
        if torch.distributed.get_rank() == 0:
            faults.hang()
        return dict, ()


deepspeed.init_distributed("gloo", timeout=timedelta(minutes=60))
layer = torch.nn.Linear(8, 8)
config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": 2},
}
optimizer = torch.optim.AdamW(layer.parameters(), lr=0.125)
engine, *_ = deepspeed.initialize(model=layer, optimizer=optimizer, config=config)
engine.global_steps = 100
for _ in range(10):
    engine.backward(engine(torch.randn(4, 8)).square().mean())
    engine.step()
engine.save_checkpoint("out", client_state={"extra": SlowToSave()})
