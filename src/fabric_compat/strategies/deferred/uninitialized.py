"""Tensors that have memory but no values yet, and that can be recognized as such."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fabric_compat.utils.classes import is_dtensor

_UNSET_BYTE = 0xA5


def make_uninitialized(like: Tensor, device: torch.device) -> Tensor:
    return mark_uninitialized(torch.empty(like.shape, dtype=like.dtype, device=device))


def mark_uninitialized(blank: Tensor) -> Tensor:
    """Fill a contiguous tensor with the value by which `is_uninitialized` recognizes it."""
    if blank.is_floating_point() or blank.is_complex():
        return blank.fill_(torch.nan)
    blank.view(-1).view(torch.uint8).fill_(_UNSET_BYTE)
    return blank


def is_uninitialized(tensor: Tensor) -> bool:
    part = tensor.detach().to_local() if is_dtensor(tensor) else tensor.detach()  # type: ignore[attr-defined]
    if part.is_floating_point() or part.is_complex():
        return bool(part.isnan().any())
    return part.numel() > 0 and bool((part.reshape(-1).view(torch.uint8) == _UNSET_BYTE).all())


def find_own_initializer(layer: nn.Module) -> Callable[[], object] | None:
    """Return the method by which torch's layers fill their weights. That of `MultiheadAttention` is private."""
    method = getattr(layer, "reset_parameters", None) or getattr(layer, "_reset_parameters", None)
    return method if callable(method) else None


def wrap_like(values: Tensor, old: Tensor) -> Tensor:
    """Return `values` as a parameter with the attributes of `old`, if that is a parameter."""
    if not isinstance(old, nn.Parameter):
        return values
    parameter = nn.Parameter(values, old.requires_grad)
    vars(parameter).update(vars(old))
    vars(parameter).pop("_is_hf_initialized", None)
    return parameter
