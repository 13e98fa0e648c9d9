"""The probe that runs inside both programs. It hooks into torch alone, so that it sees both in the same way."""

from __future__ import annotations

import json
import os
import random
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import wraps
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from fabric_compat.config.settings import PROBE_VARIABLE, SEEDED_VARIABLE
from fabric_compat.runner.imports import ThenCall
from fabric_compat.utils import patches
from fabric_compat.verify._steps import Step, fingerprint

if TYPE_CHECKING:
    from torch.optim import Optimizer
    from torch.utils.data import DataLoader


@dataclass(frozen=True)
class ProbeSettings:
    folder: str
    steps: int
    seed: int
    # The process of `verify`.
    parent: int


def watch() -> None:
    sys.meta_path.insert(0, finder := _AfterTorch())
    patches.VERIFY_PROBE.record(lambda: sys.meta_path.remove(finder))


class _AfterTorch:
    _is_searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "torch" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None:
            spec.loader = ThenCall(spec.loader, _attach)  # type: ignore[assignment]
        return spec


def _attach(torch: ModuleType) -> None:
    settings = ProbeSettings(**json.loads(os.environ[PROBE_VARIABLE]))
    _seed(torch, settings.seed)
    _Recorder(torch, settings).attach()


def _observe_calls(owner: object, name: str, observe: Callable[..., None]) -> None:
    """Have `observe(result, *arguments)` follow each call of `owner.name`."""
    original = getattr(owner, name)

    @wraps(original)
    def observed(*args: object, **kwargs: object) -> object:
        result = original(*args, **kwargs)
        observe(result, *args)
        return result

    patches.VERIFY_PROBE.set_attribute(owner, name, observed)


def _seed(torch: ModuleType, seed: int) -> None:
    """Seed each generator that the program does not seed itself.

    This happens now and again after the rendezvous, because launchers draw from the generators and copy them
    differently.
    """
    import numpy

    places = {"random": (random, "seed"), "numpy": (numpy.random, "seed"), "torch": (torch, "manual_seed")}
    original = {name: getattr(*place) for name, place in places.items()}

    def seed_the_rest(*_: object) -> None:
        for name, function in original.items():
            if name not in os.environ.get(SEEDED_VARIABLE, ""):
                function(seed)

    def note(name: str) -> None:
        if name not in (seeded := os.environ.get(SEEDED_VARIABLE, "")):
            os.environ[SEEDED_VARIABLE] = f"{seeded} {name}"

    for function in original.values():
        function(seed)
    for name, place in places.items():
        _observe_calls(*place, lambda *_, name=name: note(name))
    _observe_calls(torch.distributed, "init_process_group", seed_the_rest)


class _Recorder:
    def __init__(self, torch: ModuleType, settings: ProbeSettings) -> None:
        self.torch, self.settings = torch, settings
        self.step, self.count = Step(), 0
        # An optimizer may step another inside it.
        self.depth = 0

    def attach(self) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

        torch = self.torch
        _observe_calls(torch.utils.data.DataLoader, "__iter__", self.on_iteration)
        _observe_calls(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", self.on_batch)
        _observe_calls(torch.autograd, "backward", self.on_backward)
        patches.VERIFY_PROBE.record(torch.nn.modules.module.register_module_forward_hook(self.on_forward).remove)
        patches.VERIFY_PROBE.record(register_optimizer_step_pre_hook(self.before_step).remove)
        patches.VERIFY_PROBE.record(register_optimizer_step_post_hook(self.after_step).remove)

    def on_iteration(self, _: object, loader: DataLoader[object]) -> None:
        samplers = (loader.sampler, getattr(loader.batch_sampler, "sampler", None))
        epochs = (getattr(sampler, "epoch", None) for sampler in samplers)
        self.step.epochs.append(next((epoch for epoch in epochs if isinstance(epoch, int)), 0))

    def on_batch(self, batch: object, _: object) -> None:
        self.step.batches.append(fingerprint(batch))

    def on_backward(self, _: object, losses: object = (), *others: object) -> None:
        # Activation checkpointing calls it too, with whole activations.
        if isinstance(losses, self.torch.Tensor) and losses.numel() == 1:
            self.step.losses.append(losses.item())

    def on_forward(self, layer: object, inputs: object, output: object) -> None:
        if (
            isinstance(output, self.torch.Tensor)
            and output.is_floating_point()
            and not self.torch.compiler.is_compiling()
        ):
            self.step.dtypes = sorted({*self.step.dtypes, str(output.dtype).removeprefix("torch.")})

    def before_step(self, optimizer: Optimizer, *_: object) -> None:
        self.depth += 1
        if self.depth == 1 and self.count == 0:
            self.step.first_weights = fingerprint(_list_weights(optimizer))

    def after_step(self, optimizer: Optimizer, *_: object) -> None:
        self.depth -= 1
        if self.depth > 0:
            return
        step, self.step, self.count = self.step, Step(), self.count + 1
        step.weights, distributed = fingerprint(_list_weights(optimizer)), self.torch.distributed
        if distributed.is_initialized():
            step.rank, step.world_size = distributed.get_rank(), distributed.get_world_size()
        with Path(self.settings.folder, f"{step.rank}.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(asdict(step)) + "\n")
        if self.count >= self.settings.steps:
            self._wait_to_be_ended()

    def _wait_to_be_ended(self) -> None:
        """Wait for `verify` to kill this process. Exiting would look like a failure and run `finally` blocks."""
        while True:
            time.sleep(0.5)
            try:
                os.kill(self.settings.parent, 0)
            except OSError:
                os._exit(1)


def _list_weights(optimizer: Optimizer) -> list[object]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]
