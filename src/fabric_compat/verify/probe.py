"""The probe that runs inside both programs. It hooks into torch alone, so that it sees both in the same way."""

from __future__ import annotations

import json
import os
import random
import re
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
from weakref import WeakValueDictionary

from fabric_compat.bridges.patching import apply_bridges
from fabric_compat.bridges.torch.loading import DEVICE_MIXIN_MODULES, stay_on_cpu_when_told
from fabric_compat.config.releases import KEY_PREFIX_PATTERN, release_named
from fabric_compat.config.settings import PLAIN_VARIABLE, PROBE_VARIABLE, SEEDED_VARIABLE, read_overrides
from fabric_compat.runner.imports import ThenCall
from fabric_compat.utils import patches
from fabric_compat.verify._steps import Fingerprint, Step, fingerprint, fingerprint_named
from fabric_compat.verify.overriding import CLASSES, override_constructor

if TYPE_CHECKING:
    from torch.nn import Module
    from torch.optim import Optimizer
    from torch.utils.data import DataLoader

# Today's torch uses its generator otherwise here, on the CPU alone. The draws are as good, and no source shows where
# they differ, so the new program gets the old ones too. `verify` says so when that has mattered.
_RANDOM_DRAWS = ("torch.nn.functional", "torch.distributions.categorical")


@dataclass(frozen=True)
class ProbeSettings:
    folder: str
    steps: int
    seed: int
    # The process of `verify`.
    parent: int
    release: str


def watch() -> None:
    actions: dict[str, Callable[[ModuleType], None]] = {"torch": _attach}
    if os.environ.get(PLAIN_VARIABLE) and read_overrides().given():
        actions |= dict.fromkeys(CLASSES, _override) | dict.fromkeys(
            DEVICE_MIXIN_MODULES, lambda _: stay_on_cpu_when_told()
        )
    sys.meta_path.insert(0, finder := _AfterImport(actions))
    patches.VERIFY_PROBE.record(lambda: sys.meta_path.remove(finder))


class _AfterImport:
    """Calls a function with each of some modules, once it is imported."""

    def __init__(self, actions: dict[str, Callable[[ModuleType], None]]) -> None:
        self.actions, self._searched = actions, set[str]()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.actions or name in self._searched:
            return None
        self._searched.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._searched.remove(name)
        if spec is not None:
            spec.loader = ThenCall(spec.loader, self.actions[name])  # type: ignore[assignment]
        return spec


def _read_settings() -> ProbeSettings:
    return ProbeSettings(**json.loads(os.environ[PROBE_VARIABLE]))


def _override(module: ModuleType) -> None:
    override_constructor(module, read_overrides(), release_named(_read_settings().release))


def _attach(torch: ModuleType) -> None:
    settings = _read_settings()
    stay_on_cpu_when_told()
    _seed(torch, settings.seed)
    if os.environ.get(PLAIN_VARIABLE):
        for module in _RANDOM_DRAWS:
            apply_bridges(module)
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
        # The modules that have layers, in which the names of the weights are looked up.
        self.modules: WeakValueDictionary[int, Module] = WeakValueDictionary()
        self.names: dict[int, str] = {}

    def attach(self) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

        torch = self.torch
        _observe_calls(torch.utils.data.DataLoader, "__iter__", self.on_iteration)
        _observe_calls(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", self.on_batch)
        _observe_calls(torch.autograd, "backward", self.on_backward)
        patches.VERIFY_PROBE.record(torch.nn.modules.module.register_module_forward_hook(self.on_forward).remove)
        patches.VERIFY_PROBE.record(
            torch.nn.modules.module.register_module_module_registration_hook(self.on_layer).remove
        )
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

    def on_layer(self, parent: Module, *_: object) -> None:
        self.modules[id(parent)] = parent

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
            self.step.first_weights = self._fingerprint_weights(optimizer)

    def after_step(self, optimizer: Optimizer, *_: object) -> None:
        self.depth -= 1
        if self.depth > 0:
            return
        step, self.step, self.count = self.step, Step(), self.count + 1
        step.weights, distributed = self._fingerprint_weights(optimizer), self.torch.distributed
        if distributed.is_initialized():
            step.rank, step.world_size = distributed.get_rank(), distributed.get_world_size()
        with Path(self.settings.folder, f"{step.rank}.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(asdict(step)) + "\n")
        if self.count >= self.settings.steps:
            self._wait_to_be_ended()

    def _fingerprint_weights(self, optimizer: Optimizer) -> Fingerprint:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        if any(id(weight) not in self.names for weight in weights):
            self.names |= {id(weight): f"weight {index} of the optimizer" for index, weight in enumerate(weights)}
            modules = list(self.modules.values())
            inner = {id(child) for module in modules for child in module.children()}
            for root in (module for module in modules if id(module) not in inner):
                self.names |= {
                    id(weight): re.sub(KEY_PREFIX_PATTERN, "", name) for name, weight in root.named_parameters()
                }
        return fingerprint_named((self.names[id(weight)], weight) for weight in weights)

    def _wait_to_be_ended(self) -> None:
        """Wait for `verify` to kill this process. Exiting would look like a failure and run `finally` blocks."""
        while True:
            time.sleep(0.5)
            try:
                os.kill(self.settings.parent, 0)
            except OSError:
                os._exit(1)
