"""The casts around a model's `forward`, chosen once when the model is set up."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from lightning.fabric.plugins import DoublePrecision, MixedPrecision, Precision
from torch import Tensor

from fabric_compat.config.releases import Release
from fabric_compat.strategies.base import AUTOCAST_DTYPES
from fabric_compat.utils.tree import ATOMS, map_tensors

Convert = Callable[[Any], Any]

# `to` takes longer to tell its many signatures apart than to convert a small tensor.
_CASTS: dict[torch.dtype, Convert] = {
    torch.float16: Tensor.half,
    torch.bfloat16: Tensor.bfloat16,
    torch.float32: Tensor.float,
    torch.float64: Tensor.double,
}


def cast_floats(dtype: torch.dtype, value: Any) -> Any:
    """Cast the floating-point tensors in `value`. This runs in every step, so it avoids the calls of `map_tensors`."""
    kind = type(value)
    if kind is Tensor:
        return value if value.dtype is dtype or not value.is_floating_point() else _CASTS[dtype](value)
    if kind is dict:
        result, items = value.copy(), value.items()
    elif kind is tuple or kind is list:
        result, items = list(value), enumerate(value)
    else:
        return map_tensors(partial(_cast, dtype), value)
    for key, item in items:
        if type(item) is Tensor:
            if item.dtype is not dtype and item.is_floating_point():
                result[key] = _CASTS[dtype](item)
        elif type(item) not in ATOMS:
            result[key] = cast_floats(dtype, item)
    return tuple(result) if kind is tuple else result


def _cast(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype is dtype or not tensor.is_floating_point() else tensor.to(dtype)


@dataclasses.dataclass(frozen=True, slots=True)
class Casts:
    """The casts in the order in which they apply. A field that is `None` or `False` is skipped."""

    input_dtype: torch.dtype | None
    convert_inputs: Convert | None
    context: Callable[[], AbstractContextManager[object]] | None
    convert_output: Convert | None
    restores_default_dtype: bool
    guards_backward: bool


def choose_casts(precision: Precision, release: Release) -> Casts:
    def overrides(*names: str) -> bool:
        return any(getattr(type(precision), name) is not getattr(Precision, name) for name in names)

    dtype = _find_input_dtype(precision, release)
    inputs: Convert | None = None
    if dtype is None and overrides("convert_input"):
        # An old subclass expects one tensor at a time, and a new one accepts that too.
        old_style = release.casts_at_full_precision
        inputs = partial(map_tensors, precision.convert_input) if old_style else precision.convert_input
    has_own_output = type(precision) not in (DoublePrecision, MixedPrecision) and overrides("convert_output")
    is_guarded = not release.allows_plain_backward and overrides("pre_backward", "backward", "post_backward")
    return Casts(
        input_dtype=dtype,
        convert_inputs=inputs,
        context=precision.forward_context if overrides("forward_context") else None,
        convert_output=precision.convert_output if has_own_output else None,
        restores_default_dtype=dtype is not None or release.casts_at_full_precision,
        guards_backward=is_guarded,
    )


def _find_input_dtype(precision: Precision, release: Release) -> torch.dtype | None:
    """Return the dtype to which the precision plugin casts inputs, or `None` if its own method has to be called."""
    if type(precision) is DoublePrecision:
        return torch.float64
    if type(precision) is MixedPrecision:
        return AUTOCAST_DTYPES[precision.precision]
    converts_nothing = type(precision).convert_input.__qualname__ == "Precision.convert_input"
    return torch.float32 if converts_nothing and release.casts_at_full_precision else None
