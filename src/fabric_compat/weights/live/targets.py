"""The tensors of a model under their plain names, whatever wraps or shards it, and this rank's part of each."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from fabric_compat.weights.live.slices import Window

# The children under which `torch.compile`, activation checkpointing and Fabric keep the module that they wrap.
_INNER = ("_orig_mod", "_checkpoint_wrapped_module", "_forward_module")


@dataclass(frozen=True)
class Target:
    """It holds no tensor, because FSDP's are whole only while their unit is visited."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    # None where this rank holds nothing of it.
    window: Window | None
    # The first of its names. Tied weights have several.
    first_name: str


def _is(value: object, module: str, name: str) -> bool:
    """Without importing what the program has not."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_fsdp(module: Module) -> bool:
    return _is(module, "torch.distributed.fsdp", "FullyShardedDataParallel")


def _is_dtensor(tensor: Tensor) -> bool:
    return _is(tensor, "torch.distributed.tensor", "DTensor")


def bare(model: Any) -> Module:
    if hasattr(type(model), "_lite_weights_owner"):
        return bare(model._lite_weights_owner())
    if _is(model, "deepspeed", "DeepSpeedEngine"):
        raise ValueError("Stock DeepSpeed would undo the load at its next step. Load before `setup`, or use `Lite`.")
    if isinstance(model, (DistributedDataParallel, DataParallel)):
        return bare(model.module)
    return next((bare(model._modules[name]) for name in _INNER if name in model._modules), model)


def has_fsdp(model: Module) -> bool:
    return any(map(_is_fsdp, model.modules()))


def spans_ranks(model: Module) -> bool:
    is_wrapped = any(
        hasattr(type(module), "_lite_weights_owner") or isinstance(module, DistributedDataParallel) or _is_fsdp(module)
        for module in model.modules()
    )
    return is_wrapped or any(_is_dtensor(param) or hasattr(param, "ds_id") for param in model.parameters())


def _visit(module: Module, action: Callable[[str, Module], None], writes: bool, prefix: str = "") -> None:
    """Call `action` with each layer and its prefix. FSDP gathers one unit at a time."""
    layer: Any = bare(module)
    if _is_fsdp(layer):
        with layer.summon_full_params(layer, recurse=False, writeback=writes):
            _visit(layer.module, action, writes, prefix)
        return
    if _is(layer, "torch.distributed.fsdp", "FSDPModule"):
        layer.reshard()  # After a forward pass it may show a gathered copy, which it would throw away.
    action(prefix, layer)
    for name, child in layer._modules.items():
        if child is not None:
            _visit(child, action, writes, f"{prefix}{name}.")


def _own(layer: Module) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in (*layer._parameters.items(), *layer._buffers.items()):
        if tensor is not None and name != "_flat_param":
            yield name, tensor


def outline(model: Module) -> dict[str, Target]:
    targets: dict[str, Target] = {}
    # The tensors are kept so that no id is used twice.
    seen: dict[int, tuple[str, Tensor]] = {}

    def look(prefix: str, layer: Module) -> None:
        for name, tensor in _own(layer):
            _refuse_unless_real(key := prefix + name, tensor)
            if name not in layer._non_persistent_buffers_set:
                shape = tuple(getattr(tensor, "ds_shape", tensor.shape))
                window = _window(key, tensor) if _is_dtensor(tensor) else tuple(slice(0, size) for size in shape)
                targets[key] = Target(shape, tensor.dtype, window, seen.setdefault(id(tensor), (key, tensor))[0])

    _visit(model, look, writes=False)
    return targets


def _refuse_unless_real(key: str, tensor: Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise ValueError(f"{key} belongs to a lazy layer and has no shape yet. Run one batch through the model first.")
    if tensor.is_meta:
        raise ValueError(
            f"{key} is on the meta device, where it cannot hold values. Give the model memory first, with `setup` "
            "under a distribution or with `model.to_empty(device=...)`, and tie its weights again after the latter."
        )


def _window(key: str, tensor: Any) -> Window | None:
    from torch.distributed.tensor import Shard

    mesh, window = tensor.device_mesh, [slice(0, size) for size in tensor.shape]
    cuts = [(axis, placement) for axis, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    # FSDP2 on top of tensor parallelism cuts last, although its axis comes first. It marks that with a split factor.
    last = [
        (axis, placement)
        for axis, placement in cuts
        if getattr(placement, "split_factor", 0) == _later_cuts(tensor, axis)
    ]
    first = [(axis, placement) for axis, placement in cuts if type(placement) is Shard]
    if len(last) > 1 or len(first) + len(last) != len(cuts):
        raise ValueError(f"{key} is placed as {tensor.placements}. Only Shard and Replicate can be loaded in slices.")
    if (coordinate := mesh.get_coordinate()) is None:
        return None
    for axis, placement in (*first, *last):
        whole, at = window[placement.dim], coordinate[axis]
        # As `torch.chunk` cuts, which leaves the last ranks less or nothing.
        step = -(-(whole.stop - whole.start) // mesh.shape[axis])
        window[placement.dim] = slice(*(min(whole.start + step * edge, whole.stop) for edge in (at, at + 1)))
    if [span.stop - span.start for span in window] != list(tensor.to_local().shape):
        raise ValueError(f"{key} is not cut as `distribute_tensor` cuts. Load the weights before sharding the model.")
    return tuple(window)


def _later_cuts(tensor: Any, axis: int) -> int:
    """Into how many parts the axes after this one cut the dimension that it cuts."""
    dims = [getattr(placement, "dim", None) for placement in tensor.placements]
    return math.prod(tensor.device_mesh.shape[at] for at in range(axis + 1, len(dims)) if dims[at] == dims[axis])


@torch.no_grad()
def fill(model: Module, values_of: Callable[[str], Tensor | None]) -> None:
    def write(prefix: str, layer: Module) -> None:
        for name, tensor in _own(layer):
            if (values := values_of(prefix + name)) is None:
                continue
            if hasattr(tensor, "ds_id"):  # Stage 3 of ZeRO, where Lite has this call gather and partition again.
                layer.load_state_dict({name: values}, strict=False)
            else:
                local: Any = tensor
                (local.to_local() if _is_dtensor(tensor) else local).copy_(values)

    _visit(model, write, writes=True)
