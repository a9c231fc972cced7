"""A plain loop under Accelerate. Rank 0 dies after step 5."""

import faults
import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
layer = torch.nn.Linear(4, 4)
model, optimizer = accelerator.prepare(layer, torch.optim.SGD(layer.parameters(), lr=0.25))
for batch in range(100):
    if batch == 10 and accelerator.process_index == 0:
        faults.segfault()
    with accelerator.accumulate(model):
        accelerator.backward(model(torch.ones(4)).sum() * 0 + batch)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
