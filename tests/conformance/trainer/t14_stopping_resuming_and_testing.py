# lightning: 1.4
"""Early stopping with validation inside an epoch, a plateau scheduler across a resume, and `test` without its data."""

import json

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader


class Data(pl.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(torch.arange(64.0).view(16, 4).sin(), batch_size=4)

    def val_dataloader(self):
        return self.train_dataloader()

    def test_dataloader(self):
        return self.train_dataloader()


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, batch_idx):
        return self.layer(batch).square().mean()

    def validation_step(self, batch, batch_idx):
        return self.layer(batch).square().mean()

    def validation_epoch_end(self, outputs):
        self.log("error", torch.stack(outputs).mean())

    def test_step(self, batch, batch_idx):
        self.log("tested", self.layer(batch).square().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.99)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "error"}


class Watch(pl.Callback):
    def on_epoch_end(self, trainer, pl_module):
        found["watched"].append(trainer.callback_metrics["error"].item())


pl.seed_everything(0)
found = {"watched": []}
saver = ModelCheckpoint("saved", monitor="error", save_last=True)
trainer = pl.Trainer(max_epochs=2, logger=False, progress_bar_refresh_rate=0, callbacks=[saver, Watch()])
trainer.fit(Model(), datamodule=Data())

model = Model()
trainer = pl.Trainer(max_epochs=3, logger=False, progress_bar_refresh_rate=0, resume_from_checkpoint="saved/last.ckpt")
trainer.fit(model, datamodule=Data())
found["weights"] = model.layer.weight.tolist()
found["tested"] = trainer.test(verbose=False)[0]["tested"]

stopper = EarlyStopping("error", min_delta=9, patience=1)
trainer = pl.Trainer(max_epochs=4, logger=False, progress_bar_refresh_rate=0, val_check_interval=2, callbacks=[stopper])
trainer.fit(Model(), datamodule=Data())
found["stopped_at"] = trainer.global_step
print("RESULT", json.dumps(found))
