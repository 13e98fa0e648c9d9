# lightning: 1.9.5
"""Fabric 1.9 forks a function with arguments; training_step() keeps its gradients local and save() needs one rank."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from lightning_fabric import Fabric
from torch import nn


def samples(count):
    x = np.random.RandomState(7).uniform(-1, 1, size=(count, 3))
    y = np.sin(x @ [[1.0], [-2.0], [0.5]])
    return torch.tensor(x, dtype=torch.float32), torch.tensor(y, dtype=torch.float32)


def draws():
    # The random module is left out: Python reseeds it from the system in every forked child.
    return [torch.randint(10000, ()).item(), np.random.randint(10000)]


class Task(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 1)

    def forward(self, x):
        return self.linear(x)

    def training_step(self, batch):
        x, y = batch
        return F.mse_loss(self(x), y)


def train(fabric, count, lr):
    result = {"draws": fabric.all_gather(torch.tensor(draws())).tolist()}
    x, y = (t[fabric.global_rank :: fabric.world_size] for t in samples(count))
    task = Task()
    model, optimizer = fabric.setup(task, torch.optim.SGD(task.parameters(), lr=lr))
    fabric.backward(model.training_step((x, y)))
    result["through_training_step"] = fabric.all_gather(task.linear.bias.grad).tolist()
    optimizer.zero_grad()
    for accumulating in (True, False):
        with fabric.no_backward_sync(model, enabled=accumulating):
            fabric.backward(F.mse_loss(model(x), y))
        result[f"accumulating_{accumulating}"] = fabric.all_gather(task.linear.bias.grad).tolist()
    optimizer.step()
    if fabric.is_global_zero:
        fabric.save(content={"model": model.state_dict()}, filepath="out/last.pt")
    fabric.barrier()
    return result


if __name__ == "__main__":
    fabric = Fabric(strategy="ddp_fork", devices=2)
    fabric.seed_everything(17)
    before, world_size = draws(), fabric.world_size
    result = fabric.launch(train, 8, lr=0.1)
    result["state"] = {key: value.tolist() for key, value in fabric.load("out/last.pt")["model"].items()}
    print("RESULT", json.dumps({**result, "before": before, "world_size_before": world_size}))
