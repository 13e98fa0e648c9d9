# lightning: 1.8.6
"""Modules, wrappers and schedulers go through save() and load() whole, and bare torch.load reads plain Python data."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from pytorch_lightning.lite import LightningLite
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        self.activation = torch.tanh

    def forward(self, x):
        return self.activation(self.layers(x))


class Lite(LightningLite):
    def run(self):
        self.seed_everything(8)
        x = torch.tensor([[1.0, 2.0], [-1.0, 0.5]])
        net = Net()
        plain = torch.optim.SGD(net.parameters(), lr=0.4, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.StepLR(plain, step_size=1, gamma=0.5)
        model, optimizer = self.setup(net, plain)
        self.backward(model(x)[0].sum())
        optimizer.step()
        scheduler.step()
        model.eval()

        history = defaultdict(list, loss=[0.5])
        self.save({"net": net, "wrapper": model, "scheduler": scheduler, "history": history}, Path("out/whole.pt"))
        whole = self.load(Path("out/whole.pt"))
        whole["history"]["accuracy"].append(1)
        self.save(model.state_dict(), "out/weights.pt")
        weights = self.load("out/weights.pt")
        self.save([1, ("two", {3})], "out/list.pt")
        listed = self.load("out/list.pt")

        extras = {"args": argparse.Namespace(out=Path("out")), "best": np.float32(0.25), "curve": np.arange(3)}
        torch.save({**extras, "rng": np.random.get_state()}, "out/extras.pt")
        extras = torch.load("out/extras.pt", map_location="cpu")
        np.random.set_state(extras["rng"])
        return {
            "outputs": [module(x).tolist() for module in (model, whole["net"], whole["wrapper"])],
            "one_copy": whole["wrapper"].module is whole["net"],
            "scheduler": [whole["scheduler"].last_epoch, whole["scheduler"].optimizer.param_groups[0]["lr"]],
            "history": whole["history"],
            "weights": [type(weights).__name__, hasattr(weights, "_metadata"), list(weights)],
            "list": repr(listed),
            "extras": [str(extras["args"].out), type(extras["best"]).__name__, extras["curve"].tolist()],
            "next_draw": np.random.randint(1000),
        }


if __name__ == "__main__":
    print("RESULT", json.dumps(Lite().run()))
