"""Find a model's tensors under their plain names, whatever wraps or shards it, and this rank's slice of each."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from fabric_compat.internals.unwrap import is_deepspeed_engine, is_lite_module, unwrap_layer
from fabric_compat.strategies.fsdp_state import is_fsdp
from fabric_compat.strategies.shards import Window, find_window, make_full_window
from fabric_compat.utils.classes import is_dtensor, is_instance_if_imported


@dataclass(frozen=True)
class Target:
    """Describes a tensor of the model without holding it, because FSDP's are full only while their unit is visited."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    window: Window
    # The first of its names. Tied weights have several.
    first_name: str


def unwrap(model: Module) -> Module:
    layer = unwrap_layer(model)
    if is_deepspeed_engine(layer):
        raise ValueError("Stock DeepSpeed would undo the load at its next step. Load before `setup`, or use `Lite`.")
    return layer


def has_fsdp(model: Module) -> bool:
    return any(map(is_fsdp, model.modules()))


def spans_ranks(model: Module) -> bool:
    is_wrapped = any(
        is_lite_module(module) or isinstance(module, DistributedDataParallel) or is_fsdp(module)
        for module in model.modules()
    )
    return is_wrapped or any(is_dtensor(param) or hasattr(param, "ds_id") for param in model.parameters())


def _visit(module: Module, action: Callable[[str, Module], None], writes: bool, prefix: str = "") -> None:
    """Call `action` with each layer and its prefix. FSDP gathers one unit at a time."""
    layer: Any = unwrap(module)
    if is_fsdp(layer):
        with layer.summon_full_params(layer, recurse=False, writeback=writes):
            _visit(layer.module, action, writes, prefix)
        return
    if is_instance_if_imported(layer, "torch.distributed.fsdp", "FSDPModule"):
        layer.reshard()  # After a forward pass it may show a gathered copy, which it would throw away.
    action(prefix, layer)
    for name, child in layer._modules.items():
        if child is not None:
            _visit(child, action, writes, f"{prefix}{name}.")


def _list_own_tensors(layer: Module) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in (*layer._parameters.items(), *layer._buffers.items()):
        if tensor is not None and name != "_flat_param":
            yield name, tensor


def list_targets(model: Module, *, needs_memory: bool = True) -> dict[str, Target]:
    targets: dict[str, Target] = {}
    # The tensors are kept so that no id is used twice.
    seen: dict[int, tuple[str, Tensor]] = {}

    def look(prefix: str, layer: Module) -> None:
        for name, tensor in _list_own_tensors(layer):
            key = prefix + name
            if needs_memory:
                _check_has_memory(key, tensor)
            if name not in layer._non_persistent_buffers_set:
                shape = tuple(getattr(tensor, "ds_shape", tensor.shape))
                window = find_window(key, tensor) if is_dtensor(tensor) else make_full_window(shape)
                targets[key] = Target(shape, tensor.dtype, window, seen.setdefault(id(tensor), (key, tensor))[0])

    _visit(model, look, writes=False)
    return targets


def _check_has_memory(key: str, tensor: Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise ValueError(f"{key} belongs to a lazy layer and has no shape yet. Run one batch through the model first.")
    if tensor.is_meta:
        raise ValueError(
            f"{key} is on the meta device, where it cannot hold values. Give the model memory first, with `setup` "
            "under a distribution or with `model.to_empty(device=...)`, and tie its weights again after the latter."
        )


@torch.no_grad()
def fill(model: Module, values_of: Callable[[str], Tensor | None]) -> None:
    def write(prefix: str, layer: Module) -> None:
        for name, tensor in _list_own_tensors(layer):
            if (values := values_of(prefix + name)) is None:
                continue
            if hasattr(tensor, "ds_id"):  # Stage 3 of ZeRO, where Lite has this call gather and partition again.
                layer.load_state_dict({name: values}, strict=False)
            else:
                local: Any = tensor
                (local.to_local() if is_dtensor(tensor) else local).copy_(values)

    _visit(model, write, writes=True)
