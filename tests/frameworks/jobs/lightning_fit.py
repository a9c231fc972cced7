"""Lightning starts its second rank itself. That one stalls in validation."""

import faults
import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def training_step(self, batch, index):
        return self.layer(batch).sum() * 0 + index

    def validation_step(self, batch, index):
        if self.global_rank == 1:
            faults.hang()
        self.log("score", 1.0, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.25)


trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_epochs=2,
    accumulate_grad_batches=2,
    gradient_clip_val=1.0,
    num_sanity_val_steps=0,
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(Model(), *(torch.utils.data.DataLoader(torch.ones(20, 4)) for _ in range(2)))
