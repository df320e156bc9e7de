"""Trains for two steps on two devices of each of two nodes, and prints the count of workers."""

import lightning
import torch


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


trainer = lightning.Trainer(accelerator="cpu", num_nodes=2, devices=2, strategy="ddp", max_steps=2, barebones=True)
trainer.fit(Line(), torch.utils.data.DataLoader(torch.ones(16, 1)))
if trainer.is_global_zero:
    print("workers", torch.distributed.get_world_size())
