"""Sharding replaces parameters. Optimizers, clipping and loss scaling follow them here."""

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
from torch.utils.weak import WeakIdKeyDictionary

from fabric_compat.distribution.dtensor.groups import MeshGroups, local, splits_of
from fabric_compat.distribution.dtensor.state import cut_optimizer_state, hook_optimizer_state
from fabric_compat.strategies.clipping import BY_NORM, BY_VALUE, check_finite_norm, register_clipping

_SUCCESSORS: Any = WeakIdKeyDictionary()
_checked: WeakSet[Optimizer] = WeakSet()


def was_replaced(weight: Tensor) -> bool:
    return weight in _SUCCESSORS


def follow_weights(successors: Mapping[Tensor, Tensor], grid: MeshGroups) -> None:
    """`successors` has each parameter as it was before sharding, and as it is now."""
    replaced = {old: new for old, new in successors.items() if old is not new}
    _SUCCESSORS.update(replaced)
    ours: dict[str, Any] = {BY_NORM: partial(_clip_by_norm, grid), BY_VALUE: _clip_by_value}
    register_clipping(
        [*replaced, *(param for param in replaced.values() if isinstance(param, DTensor))], ours, lambda: None
    )
    _checked.clear()
    _watch_all_optimizers()


@cache
def _watch_all_optimizers() -> None:
    def check(optimizer: Optimizer, *_: object) -> None:
        if optimizer in _checked:
            return
        if any(was_replaced(weight) for group in optimizer.param_groups for weight in group["params"]):
            raise RuntimeError(
                f"This {type(optimizer).__name__} holds the weights from before the model was sharded, so it would "
                "train nothing. Pass it to `setup` with the model, or build it afterwards."
            )
        _checked.add(optimizer)

    register_optimizer_step_pre_hook(check)


def rebind(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            new = group["params"][index] = _SUCCESSORS.get(old, old)
            if old in optimizer.state:
                values = optimizer.state.pop(old)
                if any(isinstance(value, Tensor) and value.is_meta for value in values.values()):
                    raise ValueError(
                        f"{type(optimizer).__name__} has state on the meta device. Build it after `setup`."
                    )
                moved = {name: _beside(new, value, name) for name, value in values.items()}
                optimizer.state[new] = cut_optimizer_state(moved, new)
    hook_optimizer_state(optimizer)


def _beside(weight: Tensor, value: Any, name: str) -> Any:
    return value.to(weight.device) if isinstance(value, Tensor) and name != "step" else value


def _gradients(weights: Sequence[Tensor]) -> list[Tensor]:
    current = (_SUCCESSORS.get(weight, weight) for weight in weights)
    return [param.grad for param in current if param.grad is not None]


@torch.no_grad()
def _clip_by_norm(
    grid: MeshGroups,
    weights: Sequence[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """torch's own takes either DTensors or ordinary ones. Of the ranks that have the same part, the first counts it."""
    gradients, order = _gradients(weights), float(norm_type)
    if not order > 0:
        raise ValueError(f"norm_type={norm_type} cannot be taken over shards. Pass a positive number or `inf`.")
    later_along = {axis.name for axis in grid.axes.values() if axis.index > 0}
    parts = [local(gradient) for gradient in gradients]
    counted = [part for part, grad in zip(parts, gradients, strict=True) if later_along <= splits_of(grad).keys()]
    norm = torch.nn.utils.get_total_norm([grad for grad in counted if grad.numel()], order, foreach=foreach)
    norm = norm.to(grid.device, torch.float64)
    if math.isinf(order):  # The maximum of gloo and NCCL may pass over a NaN.
        norms = [torch.empty_like(norm) for _ in range(dist.get_world_size())]
        dist.all_gather(norms, norm)
        total = torch.stack(norms).max()
    else:
        dist.all_reduce(powers := norm**order)
        total = powers ** (1 / order)
    total = total.to(torch.float64 if any(part.dtype is torch.float64 for part in parts) else torch.float32)
    if error_if_nonfinite:
        check_finite_norm(total)
    holders: Any = [SimpleNamespace(grad=part) for part in parts]
    torch.nn.utils.clip_grads_with_norm_(holders, max_norm, total, foreach)
    return total


@torch.no_grad()
def _clip_by_value(weights: Sequence[Tensor], clip_value: float, foreach: bool | None = None) -> None:
    for gradient in _gradients(weights):
        local(gradient).clamp_(-float(clip_value), float(clip_value))


class MeshScaler(torch.amp.GradScaler):
    """An overflow in one rank's shard makes all ranks skip the step."""

    def _unscale_grads_(self, optimizer: Any, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool) -> Any:
        with torch.no_grad():
            gradients = _gradients([weight for group in optimizer.param_groups for weight in group["params"]])
            parts = [local(gradient) for gradient in gradients]
            holders = [part.detach() for part in parts]
            for holder, part in zip(holders, parts, strict=True):
                holder.grad = part
        view: Any = SimpleNamespace(param_groups=[{"params": holders}])
        found = super()._unscale_grads_(view, inv_scale, found_inf, allow_fp16)
        for flag in found.values():
            dist.all_reduce(flag, dist.ReduceOp.MAX)
        return found
