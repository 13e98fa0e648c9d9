"""A program for every Trainer from 1.5 on. For each line of input it trains an epoch and prints the seconds a step."""

import os
import sys
import time

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

WIDTH, BATCH_SIZE, STEPS = int(sys.argv[1]), int(sys.argv[2]), 25


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))

    def training_step(self, batch, batch_idx):
        loss = nn.functional.mse_loss(self.network(batch), batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)

    if "LEAVES_ZEROS" in os.environ:

        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            optimizer.zero_grad(set_to_none=False)

    def on_train_epoch_start(self):
        if not sys.stdin.readline():
            sys.exit()
        self.started = time.perf_counter()

    def on_train_epoch_end(self):
        print((time.perf_counter() - self.started) / STEPS, flush=True)


loader = DataLoader(torch.randn(STEPS * BATCH_SIZE, WIDTH), batch_size=BATCH_SIZE)
off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
pl.Trainer(accelerator="cpu", devices=1, max_epochs=10**6, **off).fit(Model(), loader)
