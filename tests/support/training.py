"""A Lite, a model and a loop for the tests on one process."""

import pytest
import torch
from torch import nn

from fabric_compat import Lite

OLD = ["1.5", "1.6", "1.7", "1.8", "1.9", "default"]
every_release = pytest.mark.parametrize("release", [*OLD, "2"])
old_releases = pytest.mark.parametrize("release", OLD)
X = torch.linspace(-1, 1, 12).reshape(4, 3)


class Program(Lite):
    def run(self, function, *args, **kwargs):
        return function(self, *args, **kwargs)


def on_cpu(release="default", **arguments):
    return Program("cpu", release=release, **arguments)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


def with_optimizer(model=None, kind=torch.optim.Adam, **options):
    model = network() if model is None else model
    return model, kind(model.parameters(), lr=0.1, **options)


def train(model, optimizer, backward=torch.Tensor.backward, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        backward(model(X).square().mean())
        optimizer.step()
    return list(model.parameters())


class Spy(nn.Module):
    """Keeps what it is given and returns it."""

    size = 7

    def forward(self, value):
        self.seen = value
        return value


def order(loader):
    return [int(item) for item in loader]
