# lightning: 1.8
"""Rank 1 never improves and rank 0 stops improving later. Training goes on until both want to stop."""

import json

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch, batch_idx):
        return self.layer(batch).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", 1.0 if self.global_rank else -float(min(self.current_epoch, 3)))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


if __name__ == "__main__":
    loader, stopper = DataLoader(torch.ones(8, 1), batch_size=2), pl.callbacks.EarlyStopping("val_loss", patience=1)
    flags = {"max_epochs": 9, "logger": False, "enable_progress_bar": False, "callbacks": [stopper]}
    trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", **flags)
    trainer.fit(Model(), loader, loader)
    if trainer.is_global_zero:
        print("RESULT", json.dumps(trainer.global_step))
