"""Fabric's XLA strategies, with optimizers that follow the parameters when they move to the device."""

from __future__ import annotations

import copy
import os
import pickle
import weakref
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from lightning.fabric import strategies
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from fabric_compat.accelerators.xla import CPU_DEVICES_VARIABLE, copy_xla_tensors_to_cpu, is_tpu_simulated
from fabric_compat.strategies.clipping import BY_NORM, BY_VALUE, register_clipping
from fabric_compat.strategies.parameters import (
    holds_replaced_parameters,
    list_parameters,
    record_replacements,
    resolve_parameter,
)
from fabric_compat.utils import patches


def _clip_replacements(name: str, weights: list[Tensor], *args: object, **kwargs: object) -> Any:
    return getattr(torch.nn.utils, name)([resolve_parameter(weight) for weight in weights], *args, **kwargs)


def _rebind_optimizer(optimizer: Optimizer) -> None:
    if not holds_replaced_parameters(optimizer):
        return
    state, groups = optimizer.state_dict(), optimizer.param_groups
    for group in groups:
        group["params"] = [resolve_parameter(weight) for weight in group["params"]]
    if state["state"]:
        optimizer.load_state_dict(state)
        optimizer.param_groups = groups


class _KeepsParameters(strategies.Strategy):
    # One optimizer may serve several models, which are moved one after the other.
    _optimizers: tuple[weakref.ref[Optimizer], ...] = ()

    def module_to_device(self, module: Module) -> None:
        places = [(layer, name, param) for layer in module.modules() for name, param in layer._parameters.items()]
        module.to(self.root_device)
        moved: dict[Tensor, Parameter | None] = {}
        for layer, name, old in places:
            if old is not None and layer._parameters[name] is not old:
                # `module.to` copies a tied weight once for each layer. Reusing the first copy keeps it tied.
                layer._parameters[name] = moved.setdefault(old, layer._parameters[name])
        record_replacements({old: new for old, new in moved.items() if new is not None})
        register_clipping(
            moved, {name: partial(_clip_replacements, name) for name in (BY_NORM, BY_VALUE)}, lambda: None
        )
        for reference in self._optimizers:
            if (optimizer := reference()) is not None:
                _rebind_optimizer(optimizer)

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        _rebind_optimizer(optimizer)
        if not any(weight.device.type == "xla" for weight in list_parameters(optimizer)):
            raise ValueError(
                "The optimizer holds none of the model's XLA parameters and would train nothing, because `model.to` "
                "replaces them. Leave the move to `setup` or `to_device`, or build the optimizer after it."
            )
        self._optimizers += (weakref.ref(optimizer),)
        return optimizer


class SingleDeviceXLAStrategy(_KeepsParameters, strategies.SingleDeviceXLAStrategy):
    checkpoint_io = strategies.Strategy.checkpoint_io  # type: ignore[assignment]

    def __init__(self, device: Any, *args: Any, **kwargs: Any) -> None:
        if is_tpu_simulated() and (index := getattr(device, "index", device)):
            patches.ENGINE_VARIABLES.set_default(os.environ, CPU_DEVICES_VARIABLE, str(index + 1))
        super().__init__(device, *args, **kwargs)


_inherited: list[Callable[[], None]] = []


def _call_inherited() -> None:
    # Up to TPU v3, two cores share a process as threads.
    has_threads = len(import_module("torch_xla.core.xla_model").get_xla_supported_devices()) > 1
    (copy.deepcopy(_inherited[-1]) if has_threads else _inherited[-1])()


class XLAStrategy(_KeepsParameters, strategies.XLAStrategy):
    checkpoint_io = strategies.Strategy.checkpoint_io  # type: ignore[assignment]

    def leave_weights_as_built(self) -> None:
        self._sync_module_states = False

    def call_on_cores(self, function: Callable[[], None]) -> None:
        """Call `function` on every core.

        The forked processes inherit it, since old programs' functions may not pickle.
        """
        assert self.launcher is not None
        _inherited.append(function)
        try:
            self.launcher.launch(_call_inherited)
        finally:
            _inherited.pop()

    def all_gather(self, tensor: Tensor, group: object = None, sync_grads: bool = False) -> Tensor:
        """Stack the tensors of all ranks, as other strategies do. XLA alone would concatenate them."""
        return super().all_gather(tensor.unsqueeze(0), group, sync_grads) if self._launched else tensor

    def broadcast(self, obj: object, src: int = 0) -> Any:
        """Broadcast any picklable object. Fabric's version needs an object of the same size on every rank."""
        if not self._launched:
            return obj
        payload = pickle.dumps(copy_xla_tensors_to_cpu(obj)) if self.global_rank == src else b""
        received = pickle.loads(import_module("torch_xla.core.xla_model").rendezvous("broadcast", payload)[src])
        return received.to(obj.device) if isinstance(obj, Tensor) else received

    def process_dataloader(self, dataloader: Any) -> Any:
        on_device = super().process_dataloader(dataloader)
        for name in ("sampler", "batch_size", "drop_last"):
            setattr(on_device, name, getattr(dataloader, name, None))
        return on_device
