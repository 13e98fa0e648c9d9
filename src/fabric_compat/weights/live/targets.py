"""Find a model's tensors under their plain names, whatever wraps or shards it, and this rank's slice of each."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from fabric_compat.internals.unwrap import is_deepspeed_engine, is_lite_module, unwrap_layer
from fabric_compat.strategies.fsdp_state import is_fsdp
from fabric_compat.utils.classes import is_dtensor, is_instance_if_imported
from fabric_compat.weights.live.slices import Window

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


@dataclass(frozen=True)
class Target:
    """Describes a tensor of the model without holding it, because FSDP's are full only while their unit is visited."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    # None where this rank holds nothing of it.
    window: Window | None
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


def list_targets(model: Module) -> dict[str, Target]:
    targets: dict[str, Target] = {}
    # The tensors are kept so that no id is used twice.
    seen: dict[int, tuple[str, Tensor]] = {}

    def look(prefix: str, layer: Module) -> None:
        for name, tensor in _list_own_tensors(layer):
            _check_has_memory(key := prefix + name, tensor)
            if name not in layer._non_persistent_buffers_set:
                shape = tuple(getattr(tensor, "ds_shape", tensor.shape))
                window = _find_window(key, tensor) if is_dtensor(tensor) else tuple(slice(0, size) for size in shape)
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


def _find_window(key: str, tensor: Any) -> Window | None:
    from torch.distributed.tensor import Shard

    mesh, window = tensor.device_mesh, [slice(0, size) for size in tensor.shape]
    sharded_axes = [
        (axis, placement) for axis, placement in enumerate(tensor.placements) if not placement.is_replicate()
    ]
    # FSDP2 on top of tensor parallelism cuts last, although its axis comes first. It marks that with a split factor.
    last = [
        (axis, placement)
        for axis, placement in sharded_axes
        if getattr(placement, "split_factor", 0) == _count_later_shards(tensor, axis)
    ]
    first = [(axis, placement) for axis, placement in sharded_axes if type(placement) is Shard]
    if len(last) > 1 or len(first) + len(last) != len(sharded_axes):
        raise ValueError(f"{key} is placed as {tensor.placements}. Only Shard and Replicate can be loaded in slices.")
    if (coordinate := mesh.get_coordinate()) is None:
        return None
    for axis, placement in (*first, *last):
        outer, at = window[placement.dim], coordinate[axis]
        # As `torch.chunk` cuts, which leaves the last ranks less or nothing.
        step = -(-(outer.stop - outer.start) // mesh.shape[axis])
        window[placement.dim] = slice(*(min(outer.start + step * edge, outer.stop) for edge in (at, at + 1)))
    if [span.stop - span.start for span in window] != list(tensor.to_local().shape):
        raise ValueError(f"{key} is not cut as `distribute_tensor` cuts. Load the weights before sharding the model.")
    return tuple(window)


def _count_later_shards(tensor: DTensor, axis: int) -> int:
    """Return into how many shards the later mesh axes divide the dimension that this axis shards."""
    dims = [getattr(placement, "dim", None) for placement in tensor.placements]
    return math.prod(tensor.device_mesh.shape[at] for at in range(axis + 1, len(dims)) if dims[at] == dims[axis])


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
