# lightning: 1.6.5
# tolerance: 1e-4
"""A critic that steps on two batches of every three, by `frequency`, and a scheduler for each optimizer."""

import json

import numpy as np
import pytorch_lightning as pl
import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader, TensorDataset


def samples(count, seed=19):
    x = np.random.RandomState(seed).uniform(-1, 1, size=(count, 3))
    y = np.sin(x @ [[1.0], [-2.0], [0.5]])
    return TensorDataset(torch.tensor(x, dtype=torch.float32), torch.tensor(y, dtype=torch.float32))


def network(inputs=3, outputs=1, phase=0.0):
    """A small network whose weights do not depend on any random generator."""
    module = nn.Sequential(nn.Linear(inputs, 4), nn.Tanh(), nn.Linear(4, outputs))
    with torch.no_grad():
        for i, parameter in enumerate(module.parameters()):
            steps = np.arange(parameter.numel()).reshape(tuple(parameter.shape))
            parameter.copy_(torch.from_numpy(0.5 * np.sin(1.3 * steps + i + phase)))
    return module


def norms(module):
    return [parameter.norm().item() for parameter in module.parameters()]


class Pair(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.maker, self.critic = network(1, 3), network(phase=1.0)
        self.calls, self.epochs = [], []

    def training_step(self, batch, batch_idx, optimizer_idx):
        real, noise = batch
        trainable = [part[0].weight.requires_grad for part in (self.critic, self.maker)]
        rates = [each.param_groups[0]["lr"] for each in self.trainer.optimizers]
        self.calls.append([self.global_step, int(optimizer_idx), trainable, rates])
        score = self.critic(self.maker(noise)).mean()
        return score - self.critic(real).mean() if optimizer_idx == 0 else -score

    def training_epoch_end(self, outputs):
        self.epochs.append([[each["loss"].item() for each in group] for group in outputs])

    def configure_optimizers(self):
        critic = torch.optim.RMSprop(self.critic.parameters(), lr=0.01)
        maker = torch.optim.SGD(self.maker.parameters(), lr=0.2)
        return [
            {
                "optimizer": each,
                "frequency": turns,
                "lr_scheduler": {"scheduler": StepLR(each, 1, gamma), "interval": "step"},
            }
            for each, turns, gamma in ((critic, 2, 0.9), (maker, 1, 0.5))
        ]


if __name__ == "__main__":
    model = Pair()
    trainer = pl.Trainer(max_epochs=2, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(model, DataLoader(samples(16), batch_size=4))
    result = {"calls": model.calls, "epochs": model.epochs, "global_step": trainer.global_step}
    print("RESULT", json.dumps({**result, "weights": norms(model)}))
