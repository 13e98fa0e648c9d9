# lightning: 1.5
"""Without `sync_dist`, an epoch's value is still the ranks' mean, and a value of one step is the rank's own."""

import json

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), []

    def training_step(self, batch, batch_idx):
        self.log("rank", float(self.global_rank), on_step=True, on_epoch=True)
        return self.layer(batch).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", 2.0 * self.global_rank + batch_idx)
        self.log("largest", float(self.global_rank), reduce_fx="max")

    def on_train_end(self):
        self.seen = sorted((name, value.item()) for name, value in self.trainer.callback_metrics.items())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


if __name__ == "__main__":
    pl.seed_everything(0)
    model, loader = Model(), DataLoader(torch.ones(8, 1), batch_size=2)
    trainer = pl.Trainer(strategy="ddp", num_processes=2, max_epochs=2, logger=False, enable_progress_bar=False)
    trainer.fit(model, loader, loader)
    if trainer.is_global_zero:
        print("RESULT", json.dumps(model.seen))
