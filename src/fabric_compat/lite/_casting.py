"""The casts around a model's `forward`, chosen once when it is set up."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from lightning.fabric.plugins import DoublePrecision, MixedPrecision, Precision
from torch import Tensor

from fabric_compat.engines._private import backward_guard
from fabric_compat.engines._tensors import map_tensors
from fabric_compat.releases import Release

Convert = Callable[[Any], Any]


def _cast(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype is dtype or not tensor.is_floating_point() else tensor.to(dtype)


def _to_default_dtype(tensor: Tensor) -> Tensor:
    return _cast(torch.get_default_dtype(), tensor)


def _guard(tensor: Tensor) -> Tensor:
    if tensor.requires_grad:
        tensor.register_hook(partial(backward_guard, True))  # type: ignore[no-untyped-call]
    return tensor


@dataclasses.dataclass(frozen=True)
class Casts:
    inputs: Convert | None
    context: Callable[[], AbstractContextManager[Any]] | None
    outputs: tuple[Convert, ...]


def choose_casts(precision: Precision, release: Release) -> Casts:
    def replaces(*names: str) -> bool:
        return any(getattr(type(precision), name) is not getattr(Precision, name) for name in names)

    dtype = _input_dtype(precision, release)
    inputs: Convert | None = None
    outputs: list[Convert] = []
    if dtype is not None:
        inputs = partial(map_tensors, partial(_cast, dtype))
    elif replaces("convert_input"):
        # An old subclass expects one tensor at a time, and a new one copes with that.
        old_style = release.casts_at_full_precision
        inputs = partial(map_tensors, precision.convert_input) if old_style else precision.convert_input
    if type(precision) not in (DoublePrecision, MixedPrecision) and replaces("convert_output"):
        outputs.append(precision.convert_output)
    if dtype is not None or release.casts_at_full_precision:
        outputs.append(partial(map_tensors, _to_default_dtype))
    if not release.allows_plain_backward and replaces("pre_backward", "backward", "post_backward"):
        outputs.append(partial(map_tensors, _guard))
    return Casts(inputs, precision.forward_context if replaces("forward_context") else None, tuple(outputs))


def _input_dtype(precision: Precision, release: Release) -> torch.dtype | None:
    """The dtype of the inputs, where we know what the precision's own conversion would do."""
    if type(precision) is DoublePrecision:
        return torch.float64
    if type(precision) is MixedPrecision:
        return torch.bfloat16 if precision.precision == "bf16-mixed" else torch.float16
    converts_nothing = type(precision).convert_input.__qualname__ == "Precision.convert_input"
    return torch.float32 if converts_nothing and release.casts_at_full_precision else None
