"""Make optimizers, clipping and loss scaling work on the parameters that sharding has replaced."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache, partial
from types import SimpleNamespace
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fabric_compat.distribution.dtensor.groups import MeshGroups, get_shard_dims, to_local
from fabric_compat.distribution.dtensor.state import hook_optimizer_state, shard_optimizer_state
from fabric_compat.internals.torch_dtensor import step_on_local_tensors
from fabric_compat.strategies.clipping import (
    BY_NORM,
    BY_VALUE,
    ClipFunction,
    clip_by_norm,
    register_clipping,
)
from fabric_compat.strategies.parameters import (
    holds_replaced_parameters,
    list_parameters,
    record_replacements,
    resolve_parameter,
)
from fabric_compat.utils import patches

_checked: WeakSet[Optimizer] = WeakSet()


def track_replacements(successors: Mapping[Tensor, Tensor], groups: MeshGroups) -> None:
    """Record the parameters that sharding has replaced. `successors` maps each old parameter to today's."""
    replaced = {old: new for old, new in successors.items() if old is not new}
    record_replacements(replaced)
    by_norm = partial(clip_by_norm, total_norm=partial(_compute_total_norm, groups), scale=_scale_gradients)
    functions: dict[str, ClipFunction] = {BY_NORM: by_norm, BY_VALUE: _clip_by_value}
    register_clipping(
        [*replaced, *(param for param in replaced.values() if isinstance(param, DTensor))], functions, lambda: None
    )
    _checked.clear()
    _watch_all_optimizers()


@cache
def _watch_all_optimizers() -> None:
    def check(optimizer: Optimizer, *_: object) -> None:
        if optimizer in _checked:
            return
        if holds_replaced_parameters(optimizer):
            raise RuntimeError(
                f"This {type(optimizer).__name__} holds the weights from before the model was sharded, so it would "
                "train nothing. Pass it to `setup` with the model, or build it afterwards."
            )
        _checked.add(optimizer)

    patches.MESH_OPTIMIZER_HOOK.record(register_optimizer_step_pre_hook(check).remove)


def rebind(optimizer: Optimizer) -> None:
    """Make the optimizer hold the sharded parameters, and shard any state that it already has."""
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            new = group["params"][index] = resolve_parameter(old)
            if old in optimizer.state:
                values = optimizer.state.pop(old)
                if any(isinstance(value, Tensor) and value.is_meta for value in values.values()):
                    raise ValueError(
                        f"{type(optimizer).__name__} has state on the meta device. Build it after `setup`."
                    )
                moved = {name: _move_to_device_of(new, value, name) for name, value in values.items()}
                optimizer.state[new] = shard_optimizer_state(moved, new)
    hook_optimizer_state(optimizer)
    if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW):
        step_on_local_tensors(optimizer, DTensor)


def _move_to_device_of(weight: Tensor, value: object, name: str) -> object:
    return value.to(weight.device) if isinstance(value, Tensor) and name != "step" else value


def _list_gradients(weights: Sequence[Tensor]) -> list[Tensor]:
    current = (resolve_parameter(weight) for weight in weights)
    return [param.grad for param in current if param.grad is not None]


def _compute_total_norm(
    groups: MeshGroups, weights: Sequence[Tensor], norm_type: float, foreach: bool | None
) -> Tensor:
    """Return the norm of a mix of sharded and ordinary gradients. A replicated shard counts on its first rank only."""
    gradients, order = _list_gradients(weights), float(norm_type)
    if not order > 0:
        raise ValueError(f"norm_type={norm_type} cannot be taken over shards. Pass a positive number or `inf`.")
    later_along = {axis.name for axis in groups.axes.values() if axis.index > 0}
    parts = [to_local(gradient) for gradient in gradients]
    counted = [part for part, grad in zip(parts, gradients, strict=True) if later_along <= get_shard_dims(grad).keys()]
    norm = torch.nn.utils.get_total_norm([grad for grad in counted if grad.numel()], order, foreach=foreach)
    norm = norm.to(groups.device, torch.float64)
    if math.isinf(order):  # The maximum of gloo and NCCL may pass over a NaN.
        norms = [torch.empty_like(norm) for _ in range(dist.get_world_size())]
        dist.all_gather(norms, norm)
        total = torch.stack(norms).max()
    else:
        dist.all_reduce(powers := norm**order)
        total = powers ** (1 / order)
    return total.to(torch.float64 if any(part.dtype is torch.float64 for part in parts) else torch.float32)


def _scale_gradients(weights: Sequence[Tensor], max_norm: float, norm: Tensor, foreach: bool | None) -> None:
    holders: Any = [SimpleNamespace(grad=to_local(gradient)) for gradient in _list_gradients(weights)]
    torch.nn.utils.clip_grads_with_norm_(holders, max_norm, norm, foreach)


@torch.no_grad()
def _clip_by_value(weights: Sequence[Tensor], clip_value: float, foreach: bool | None = None) -> None:
    for gradient in _list_gradients(weights):
        to_local(gradient).clamp_(-float(clip_value), float(clip_value))


class MeshScaler(torch.amp.GradScaler):
    """An overflow in one rank's shard makes all ranks skip the step."""

    def _unscale_grads_(
        self, optimizer: Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        with torch.no_grad():
            gradients = _list_gradients(list_parameters(optimizer))
            parts = [to_local(gradient) for gradient in gradients]
            holders = [part.detach() for part in parts]
            for holder, part in zip(holders, parts, strict=True):
                holder.grad = part
        view: Any = SimpleNamespace(param_groups=[{"params": holders}])
        found = super()._unscale_grads_(view, inv_scale, found_inf, allow_fp16)
        for flag in found.values():
            dist.all_reduce(flag, dist.ReduceOp.MAX)
        return found
