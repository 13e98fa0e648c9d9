"""One training loop of a 32-32-2 MLP, in each shape that is measured, through each library."""

import itertools
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from _measuring import QUIET
from lightning.fabric import Fabric
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

from fabric_compat import Lite

BATCH = 16


@dataclass(frozen=True)
class Case:
    name: str
    is_nested: bool = False
    is_bf16: bool = False
    has_loader: bool = False
    calls_method: bool = False
    processes: int = 1


class Network(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2))
        if case.calls_method:
            self.idle = nn.ModuleList(nn.Identity() for _ in range(994))  # With the other six, 1,000 modules.

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers(x)

    def temperature(self) -> float:
        return 1.0


class NestedNetwork(Network):
    def forward(self, batch: dict[str, Any]) -> dict[str, Any]:
        logits = self.layers(batch["inputs"]["x"])
        return {"logits": logits, "extras": {"mask": batch["inputs"]["mask"], "states": [logits]}}


@dataclass(frozen=True)
class Parts:
    """What a library has made of the model, the optimizer and the loader."""

    forward: Callable[..., Any]
    # The object on which a program calls the model's other methods.
    model: Any
    optimizer: Any
    loader: Any
    backward: Callable[[torch.Tensor], None]


def plain_torch(case: Case, model: nn.Module, optimizer: Any, loader: Any) -> Parts:
    def in_bf16(x: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            output = wrapped(x)
        return output.float()

    wrapped = DistributedDataParallel(model) if case.processes > 1 else model
    return Parts(in_bf16 if case.is_bf16 else wrapped, model, optimizer, loader, torch.Tensor.backward)


def fabric(case: Case, model: nn.Module, optimizer: Any, loader: Any, kind: Callable[..., Any] = Fabric) -> Parts:
    strategy, precision = "ddp" if case.processes > 1 else "auto", "bf16-mixed" if case.is_bf16 else "32-true"
    library = kind(accelerator="cpu", devices=case.processes, strategy=strategy, precision=precision)
    library.launch()
    model, optimizer = library.setup(model, optimizer)
    return Parts(model, model, optimizer, library.setup_dataloaders(loader), library.backward)


def lite(release: str) -> Callable[..., Parts]:
    return partial(fabric, kind=partial(Lite, release=release))


def accelerate(case: Case, model: nn.Module, optimizer: Any, loader: Any) -> Parts:
    from accelerate import Accelerator

    library = Accelerator(cpu=True, mixed_precision="bf16" if case.is_bf16 else "no")
    wrapped, optimizer, loader = library.prepare(model, optimizer, loader)
    return Parts(wrapped, model, optimizer, loader, library.backward)


def prepare_process() -> None:
    os.environ.update(QUIET)
    torch.set_num_threads(1)
    logging.disable(logging.INFO)


def training(case: Case, library: Callable[..., Parts], **zeroing: bool) -> Callable[[int], float]:
    """Return a function that trains for so many steps and returns the last loss."""
    torch.manual_seed(0)
    model = (NestedNetwork if case.is_nested else Network)(case)
    data = TensorDataset(torch.randn(50 * BATCH, 32), torch.randint(2, (50 * BATCH,)))
    parts = library(case, model, torch.optim.SGD(model.parameters(), lr=0.01), DataLoader(data, BATCH))
    x, y = data[:BATCH]
    nested = {"inputs": {"x": x, "mask": x > 0}, "about": {"ids": torch.arange(BATCH), "split": "train"}}
    fixed = itertools.repeat((nested if case.is_nested else x, y))
    batches = itertools.chain.from_iterable(itertools.repeat(parts.loader)) if case.has_loader else fixed

    def train(steps: int) -> float:
        for inputs, labels in itertools.islice(batches, steps):
            parts.optimizer.zero_grad(**zeroing)
            output = parts.forward(inputs)
            if case.calls_method:
                parts.model.temperature()
            loss = cross_entropy(output["logits"] if case.is_nested else output, labels)
            parts.backward(loss)
            parts.optimizer.step()
        return loss.item()

    return train
