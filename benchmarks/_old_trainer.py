"""A tiny Trainer program for Lightning 1.5, which prints the loss of each step. `_loss_curves.py` runs it."""

import json

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        # Pretrained models arrive in evaluation mode. The old `fit` switched them to training mode.
        self.backbone = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.3)).eval()
        self.head = nn.Linear(32, 4)
        self.losses = []

    def training_step(self, batch, batch_idx):
        inputs, labels = batch
        loss = nn.functional.cross_entropy(self.head(self.backbone(inputs)), labels)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


pl.seed_everything(0)
inputs = torch.randn(640, 16)
data = TensorDataset(inputs, (inputs @ torch.randn(16, 4)).argmax(dim=1))
model = Classifier()
trainer = pl.Trainer(gpus=0, max_epochs=6, logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer.fit(model, DataLoader(data, batch_size=64, shuffle=True))
print(json.dumps(model.losses))
