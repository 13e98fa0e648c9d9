"""The casts around a model's `forward`, chosen once when it is set up."""

from __future__ import annotations

import copy
import dataclasses
from collections import OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

import torch
from lightning.fabric.plugins import DoublePrecision, MixedPrecision, Precision
from torch import Tensor

from fabric_compat.engines._private import backward_guard
from fabric_compat.releases import Release

Convert = Callable[[Any], Any]
_ATOMS = frozenset({int, float, bool, str, bytes, type(None), range})
# A shallow copy of any other container may share its storage with the original.
_OWN_THEIR_ITEMS = (dict, list, deque, UserDict, UserList)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply `function` to each tensor in nested containers, which keep their types."""
    kind = type(value)
    if kind is Tensor:
        return function(value)
    if kind is tuple:
        return tuple([map_tensors(function, item) for item in value])
    if kind is dict:
        return {key: map_tensors(function, item) for key, item in value.items()}
    if kind is list:
        return [map_tensors(function, item) for item in value]
    if kind in _ATOMS:
        return value
    return function(value) if isinstance(value, Tensor) else _map_other(function, value)


def _map_other(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Rebuild a container of the user's own type, but only if it has to change: not every one can be rebuilt."""
    if isinstance(value, Mapping):
        old = dict(value.items())
    elif isinstance(value, Sequence) and not isinstance(value, (str, bytes)):
        old = dict(enumerate(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        old = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    else:
        return value
    changed = False

    def watched(tensor: Tensor) -> Any:
        nonlocal changed
        result = function(tensor)
        changed = changed or result is not tensor
        return result

    new = map_tensors(watched, old)
    return _rebuilt(value, new) if changed else value


def _rebuilt(value: Any, items: dict[Any, Any]) -> Any:
    kind: Any = type(value)
    # A constructor may take other arguments than the items, or be what ties the attributes to them.
    if isinstance(value, _OWN_THEIR_ITEMS) and getattr(value, "__dict__", None) is not value:
        with suppress(Exception):
            return _refilled(value, items)
    if isinstance(value, defaultdict):
        return kind(value.default_factory, items)
    if isinstance(value, Mapping):
        return kind(OrderedDict(items))
    if isinstance(value, Sequence):
        return kind(*items.values()) if hasattr(value, "_fields") else kind(list(items.values()))
    result = copy.copy(value)
    for name, item in items.items():
        object.__setattr__(result, name, item)
    return result


def _refilled(value: Any, items: dict[Any, Any]) -> Any:
    result = copy.copy(value)
    attributes = getattr(result, "__dict__", {})
    for key, item in items.items():
        if key in attributes and attributes[key] is value[key]:
            attributes[key] = item
        result[key] = item
    return result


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
