"""An old Trainer program: `trainer_job.py FLAGS [FAULT]`. FLAGS is the text of the Trainer's keywords.

Each step takes the whole data set, so any number of ranks must end with the weights of plain torch in one process.
"""

import json
import os
import signal
import sys
import time

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FAULT = sys.argv[2] if len(sys.argv) > 2 else None
ROWS, EPOCHS = 16, 3


def make_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))


def make_data():
    inputs = torch.randn(ROWS, 8, generator=torch.Generator().manual_seed(1))
    return inputs, inputs.sum(1, keepdim=True) / 4


def make_optimizer(network):
    return torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)


def list_losses_of_plain_torch():
    network, (inputs, targets), losses = make_network(), make_data(), []
    optimizer = make_optimizer(network)
    for _ in range(EPOCHS):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(network(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


class KillsWhilePickled:
    def __reduce__(self):
        os.kill(os.getpid(), signal.SIGKILL)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.losses = make_network(), []

    def train_dataloader(self):
        return DataLoader(TensorDataset(*make_data()), batch_size=ROWS // self.trainer.world_size)

    def configure_optimizers(self):
        return make_optimizer(self.network)

    def training_step(self, batch, batch_idx):
        if self.current_epoch == 1 and self.global_rank == self.trainer.world_size - 1:
            self.fail()
        prediction = self.network(batch[0].to(self.network[0].weight.dtype))
        self.ran_in = [prediction.device.type, str(prediction.dtype)]
        return nn.functional.mse_loss(prediction.float(), batch[1].float())

    def fail(self):
        if FAULT == "raise":
            raise ValueError("the last rank has a bad batch")
        if FAULT == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if FAULT == "wait":
            print("waiting", flush=True)
            time.sleep(100)

    def training_epoch_end(self, outputs):
        self.losses.append(self.all_gather(outputs[0]["loss"]).mean().item())

    def on_save_checkpoint(self, checkpoint):
        if FAULT == "kill-in-save" and self.current_epoch == 1:
            checkpoint["last"] = KillsWhilePickled()

    def on_train_end(self):
        if self.global_rank == 0:
            found = {"losses": self.losses, "ran_in": self.ran_in, "world_size": self.trainer.world_size}
            print("\nRESULT", json.dumps({**found, "expected": list_losses_of_plain_torch()}), flush=True)


if __name__ == "__main__":
    flags = eval(f"dict({sys.argv[1]})", {"pl": pl})
    saver = pl.callbacks.ModelCheckpoint("saved", save_last=True)
    trainer = pl.Trainer(**{"max_epochs": EPOCHS, "logger": False, "callbacks": [saver], **flags})
    model = Model()
    trainer.fit(model)
    if trainer.is_global_zero:
        has_learnt = not torch.equal(model.network[0].bias.cpu().float(), make_network()[0].bias)
        print(f"after fit: interrupted={trainer.interrupted} learnt={has_learnt}")
