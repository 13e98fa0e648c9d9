"""Clip and discard gradients under ZeRO, which does not keep them in the parameters' `.grad`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, MutableMapping
from typing import cast

import torch
from torch import Tensor

from fabric_compat.strategies.clipping import check_finite_norm
from fabric_compat.strategies.deepspeed.engine import Engine
from fabric_compat.strategies.deepspeed.state import get_loss_scale

# A weak reference to the engine of each parameter.
ENGINE_OF_PARAMETER = cast(
    "MutableMapping[Tensor, Callable[[], Engine | None]]", torch.utils.weak.WeakIdKeyDictionary()
)
_OFFLOAD_SETS = (
    "_offload_accumulated_param_ids",
    "_offload_partition_only_param_ids",
    "_offload_unpublished_param_ids",
)


def discard_gradients(engine: Engine) -> None:
    """Forget gradients that no step has used, as DeepSpeed itself does after an overflow."""
    zero = engine.optimizer
    engine.zero_grad()
    if not getattr(zero, "_epilogue_ran_this_backward", False):
        return
    zero.zero_grad(set_to_none=True)
    zero._epilogue_ran_this_backward = False
    if engine.zero_use_cpu_optimizer():
        zero.reset_cpu_buffers()
    if hasattr(zero, "all_grad_tensors"):
        zero._release_preflattened_grad_buffers()
        for group in zero.averaged_gradients:
            zero.averaged_gradients[group] = zero.all_grad_tensors[group] = None
        for name in _OFFLOAD_SETS:
            setattr(zero, name, set())


def ensure_loss_scaling(engine: Engine, loss: Tensor, is_averaged_over_accumulation: bool) -> Tensor:
    """Return a loss whose backward pass starts with the loss scale.

    At stage 0 in fp16, DeepSpeed 0.20 divides the gradients by that scale but never multiplies the loss by it, so the
    weights hardly move. The first gradient is replaced, not multiplied, which is also right if DeepSpeed does scale it.
    """
    if engine.zero_optimization() or not engine.fp16_enabled() or not loss.requires_grad:
        return loss
    batches = engine.gradient_accumulation_steps() if is_averaged_over_accumulation else 1
    copy, first_gradient = loss.float().clone(), get_loss_scale(engine) / batches
    copy.register_hook(lambda gradient: torch.full_like(gradient, first_gradient))  # type: ignore[no-untyped-call]
    return copy


def _find_engine(weight: Tensor) -> Engine | None:
    owner = ENGINE_OF_PARAMETER.get(weight)
    return None if owner is None else owner()


def _get_full_grad(weight: Tensor) -> Tensor | None:
    """Return the full, unscaled gradient, or `None` while it is still being accumulated."""
    from deepspeed.utils import safe_get_full_grad

    engine = _find_engine(weight)
    if engine is None:
        return weight.grad
    gradient = safe_get_full_grad(weight) if engine.is_gradient_accumulation_boundary() else None
    return None if gradient is None else gradient.float() / get_loss_scale(engine)


def _set_full_grad(weight: Tensor, gradient: Tensor) -> None:
    from deepspeed.utils import safe_set_full_grad

    engine = _find_engine(weight)
    gradient = gradient if engine is None else gradient * get_loss_scale(engine)
    # Stage 3 expects the padding that it adds itself.
    if engine is not None and weight.grad is None and hasattr(weight, "ds_id"):
        gradient = torch.nn.functional.pad(gradient.flatten(), (0, engine.dp_world_size))
    safe_set_full_grad(weight, gradient)


def _map_grads(weights: Iterable[Tensor], function: Callable[[Tensor], Tensor]) -> None:
    for weight in weights:  # One at a time, because all of them together may not fit.
        if (gradient := _get_full_grad(weight)) is not None:
            _set_full_grad(weight, function(gradient))


@torch.no_grad()
def clip_by_norm(
    weights: Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    weights, order = [weight for weight in weights if weight.requires_grad], float(norm_type)
    norms = [torch.linalg.vector_norm(grad, order) for grad in map(_get_full_grad, weights) if grad is not None]
    if not norms:
        return torch.tensor(0.0)
    total: Tensor = torch.linalg.vector_norm(torch.stack(norms), order)
    # With a loss scale an overflow is routine, and the engine skips that step.
    if error_if_nonfinite and not any(weight.dtype is torch.float16 for weight in weights):
        check_finite_norm(total)
    if total.isfinite() and (factor := float(max_norm) / (total + 1e-6)) < 1:
        _map_grads(weights, lambda gradient: gradient * factor)
    return total


@torch.no_grad()
def clip_by_value(weights: Iterable[Tensor], clip_value: float, foreach: bool | None = None) -> None:
    def clip(gradient: Tensor) -> Tensor:
        return torch.where(gradient.isfinite(), gradient.clamp(-clip_value, clip_value), gradient)

    _map_grads((weight for weight in weights if weight.requires_grad), clip)
