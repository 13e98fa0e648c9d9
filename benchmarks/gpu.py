"""A step of a ResNet-18 and of a small GPT on one CUDA card, with and without the switches. Run `make bench-gpu`.

All train in bf16 from a loader with workers and pinned memory. The first round compiles, and is not counted.
"""

import argparse
import logging
import math
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from _measuring import heading, in_turns, ratio, row
from _models import GPT, images, resnet, texts
from lightning.fabric import Fabric
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, RandomSampler

from fabric_compat import Lite

MODELS = {"ResNet-18": (resnet, images), "GPT": (GPT, texts)}
WAYS = {
    "torch": (None, {}),
    "torch, compiled": (None, {"compile": True}),
    "Fabric": (Fabric, {}),
    "Lite": (partial(Lite, release="2"), {}),
    "Lite, `--prefetch`": (partial(Lite, release="2"), {"prefetch": True}),
    "Lite, `--compile`": (partial(Lite, release="2"), {"compile": True}),
    "Lite, both": (partial(Lite, release="2"), {"compile": True, "prefetch": True}),
}


class PlainTorch:
    """What a careful program does by hand, behind the methods that the loop calls."""

    backward = staticmethod(torch.Tensor.backward)

    def __init__(self, accelerator: str, compile: bool = False) -> None:
        self.device, self.compiles = accelerator, compile

    def setup(self, model: torch.nn.Module, optimizer: Any) -> tuple[Any, Any]:
        model.to(self.device)
        forward = torch.autocast(self.device, torch.bfloat16)(torch.compile(model) if self.compiles else model)
        return lambda inputs: forward(inputs).float(), optimizer

    def setup_dataloaders(self, loader: DataLoader) -> Iterator[Any]:
        return ([tensor.to(self.device, non_blocking=True) for tensor in batch] for batch in loader)


def timer(library: Any, model: torch.nn.Module, data: Dataset, is_tiny: bool) -> Callable[[], float]:
    """Return a function that trains for a turn and returns the seconds of one step."""
    size, steps, workers = (2, 2, 1) if is_tiny else (64, 50, 4)
    endless = RandomSampler(data, replacement=True, num_samples=2**40)
    loader = DataLoader(data, size, sampler=endless, num_workers=workers, pin_memory=not is_tiny)
    forward, optimizer = library.setup(model, torch.optim.AdamW(model.parameters(), lr=1e-4))
    batches = iter(library.setup_dataloaders(loader))

    def train(count: int) -> None:
        for _ in range(count):
            inputs, labels = next(batches)
            optimizer.zero_grad()
            loss = cross_entropy(forward(inputs), labels.flatten())
            library.backward(loss)
            optimizer.step()
        assert math.isfinite(loss.item())  # This also waits for the card.

    def turn() -> float:
        train(2 * workers)  # Uses up what the workers loaded during the others' turns.
        start = time.perf_counter()
        train(steps)
        return (time.perf_counter() - start) / steps

    return turn


def report(name: str, is_tiny: bool, rounds: int) -> None:
    (build, draw), device, timers = MODELS[name], "cpu" if is_tiny else "cuda", {}
    data = draw(512, is_tiny)
    for way, (kind, switches) in WAYS.items():
        if kind is None:
            library = PlainTorch(device, **switches)
        else:
            library = kind(accelerator=device, devices=1, precision="bf16-mixed", **switches)
        timers[way] = timer(library, build(is_tiny), data, is_tiny)
    samples = in_turns(timers, rounds)
    for way, times in samples.items():
        row(name, way, f"{1000 * statistics.median(times):.1f}", ratio(times, samples["torch"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only show that the script runs, on the CPU")
    is_tiny = parser.parse_args().tiny
    if not (is_tiny or torch.cuda.is_available()):
        parser.error("there is no CUDA card. `--tiny` runs small models on the CPU, and measures nothing of use.")
    logging.disable(logging.INFO)
    if is_tiny:
        torch.compiler.set_stance(force_backend="eager")
    print(
        "Tiny models on the CPU: these figures mean nothing." if is_tiny else torch.cuda.get_device_name(), end="\n\n"
    )
    heading("Model", "Library", "Step, ms", "Over torch")
    for name in MODELS:
        torch.compiler.reset()
        report(name, is_tiny, rounds=2 if is_tiny else 9)


if __name__ == "__main__":
    main()
