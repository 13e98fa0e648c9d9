# lightning: 1.9.5
"""Fabric 1.9 takes positional arguments, loggers, and precision plugins in their old spelling."""

import csv
import json
import os

import torch
from lightning_fabric import Fabric, seed_everything
from lightning_fabric.loggers import CSVLogger
from lightning_fabric.plugins import DoublePrecision, MixedPrecision
from lightning_fabric.wrappers import _FabricDataLoader, _FabricModule, _FabricOptimizer
from torch import nn
from torch.utils.data import DataLoader


class Probe(nn.Linear):
    """Remembers the dtypes of its input and of its result."""

    def __init__(self):
        super().__init__(2, 1)
        self.seen = None

    def forward(self, x):
        y = super().forward(x)
        self.seen = [str(x.dtype), str(y.dtype)]
        return y


def dtypes(fabric):
    net = Probe()
    output = fabric.setup(module=net)(torch.ones(1, 2, dtype=torch.float64))
    output.sum().backward()
    return [net.seen, str(output.dtype), str(net.weight.grad.dtype)]


def train(fabric, steps):
    net = nn.Linear(1, 1, bias=False)
    nn.init.ones_(net.weight)
    both = fabric.setup(net, torch.optim.SGD(net.parameters(), lr=0.25))
    model, optimizer = both
    loader = fabric.setup_dataloaders(DataLoader(torch.ones(steps, 1)), replace_sampler=False)
    for step, x in enumerate(loader):
        optimizer.zero_grad()
        loss = model(x).square().sum()
        fabric.backward(loss)
        optimizer.step()
        fabric.log("loss", loss, step=step)
    fabric.log_dict({"loss": 0.0}, step=steps)
    fabric.logger.finalize("success")
    with open(os.path.join(fabric.logger.log_dir, "metrics.csv")) as file:
        rows = [[int(row["step"]), float(row["loss"])] for row in csv.DictReader(file)]
    return {
        "rows": rows,
        "loggers": len(fabric.loggers),
        "types": [type(both).__name__, type(optimizer).__name__],
        "wrapped": [
            isinstance(model, _FabricModule),
            isinstance(optimizer, _FabricOptimizer),
            isinstance(loader, _FabricDataLoader),
        ],
        "root_device": str(fabric.strategy.root_device),
    }


if __name__ == "__main__":
    seed_everything(0)
    result = Fabric("cpu", None, None, 1, 32, None, None, CSVLogger("logs")).launch(train, steps=3)
    result["mixed_plugin"] = dtypes(Fabric(plugins=MixedPrecision("bf16", "cpu")))
    result["double_plugin"] = dtypes(Fabric(precision=32, plugins=[DoublePrecision()]))
    result["flags"] = {repr(flag): dtypes(Fabric(precision=flag)) for flag in (32, "64", "16", "bf16")}
    print("RESULT", json.dumps(result))
