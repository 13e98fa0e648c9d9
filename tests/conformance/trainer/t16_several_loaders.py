# lightning: 1.6.5
# tolerance: 1e-4
"""Lists of loaders: the shorter training one starts over, and the validation outputs come grouped by loader."""

import json

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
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


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.sizes, self.checks = network(), [], []

    def train_dataloader(self):
        return [DataLoader(samples(12), batch_size=3), DataLoader(samples(4, seed=2), batch_size=2)]

    def val_dataloader(self):
        return [DataLoader(samples(5, seed=3), batch_size=2), DataLoader(samples(2, seed=4), batch_size=2)]

    def test_dataloader(self):
        return [DataLoader(samples(3, seed=5), batch_size=2)]

    def training_step(self, batch, batch_idx):
        self.sizes.append([len(x) for x, _ in batch])
        x, y = (torch.cat(column) for column in zip(*batch))
        return F.mse_loss(self.net(x), y)

    def validation_step(self, batch, batch_idx, which=0):
        errors = (self.net(batch[0]) - batch[1]).abs().flatten()
        self.log("error", errors.mean())
        return which, errors.tolist()

    def validation_epoch_end(self, outputs):
        self.checks.append(outputs)
        self.log_dict({"overall": np.mean([error for group in outputs for _, errors in group for error in errors])})

    def test_step(self, batch, batch_idx):
        return self.net(batch[0])

    def test_step_end(self, guesses):
        return guesses.sum().item()

    def test_epoch_end(self, outputs):
        self.checks.append(outputs)
        self.log("total", sum(outputs))

    def get_progress_bar_dict(self):
        return {**super().get_progress_bar_dict(), "run": "demo"}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.2)


if __name__ == "__main__":
    model = Model()
    trainer = pl.Trainer(
        gpus=0,
        max_epochs=1,
        val_check_interval=0.5,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model)
    logged = {name: float(value) for name, value in trainer.callback_metrics.items()}
    result = {
        "sizes": model.sizes,
        "logged": logged,
        "test": trainer.test(model, verbose=False),
        "checks": model.checks,
    }
    print("RESULT", json.dumps({**result, "weights": norms(model)}))
