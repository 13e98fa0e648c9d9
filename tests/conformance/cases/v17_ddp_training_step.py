# lightning: 1.7.7
"""training_step() on the wrapper is a plain call whose gradients stay local; 1.7's keys and reseeding under ddp."""

import json
import random

import numpy as np
import torch
import torch.nn.functional as F
from pytorch_lightning.lite import LightningLite
from torch import nn
from torch.utils.data import DataLoader


def samples(count):
    x = np.random.RandomState(7).uniform(-1, 1, size=(count, 3))
    y = np.sin(x @ [[1.0], [-2.0], [0.5]])
    return torch.tensor(x, dtype=torch.float32), torch.tensor(y, dtype=torch.float32)


def draws():
    return [torch.randint(10000, ()).item(), np.random.randint(10000), random.randrange(10000)]


class Task(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 1)

    def forward(self, x):
        return self.linear(x)

    def training_step(self, batch):
        x, y = batch
        return F.mse_loss(self(x), y)


class Lite(LightningLite):
    def run(self):
        result = {"draws": self.all_gather(torch.tensor(draws())).tolist()}
        x, y = (t[self.global_rank :: 2] for t in samples(8))
        model = self.setup(Task())
        self.backward(model.training_step((x, y)))
        result["through_training_step"] = self.all_gather(model.linear.bias.grad).tolist()
        model.zero_grad()
        self.backward(F.mse_loss(model(x), y))
        result["through_forward"] = self.all_gather(model.linear.bias.grad).tolist()
        result["keys"] = list(model.state_dict())
        result["parameters"] = [name for name, _ in model.named_parameters()]

        if self.is_global_zero:
            self.save({"model": model.state_dict()}, "out/last.pt")
        self.barrier("saved")
        resumed = self.setup(Task())
        resumed.load_state_dict(self.load("out/last.pt")["model"])
        result["resumed"] = torch.equal(resumed.linear.weight, model.linear.weight)
        return result


if __name__ == "__main__":
    Lite.seed_everything(13)
    before = draws()
    lite = Lite(accelerator="cpu", gpus=2, strategy="ddp")
    lite.barrier()
    early = lite.setup_dataloaders(DataLoader(range(6), batch_size=3))
    result = lite.run()
    result["loader_set_up_before_run"] = lite.all_gather(torch.cat(list(early))).tolist()
    lite.print("RESULT", json.dumps({**result, "before": before}))
