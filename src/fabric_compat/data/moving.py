"""Move a batch to the device as Fabric does, with a fast path for plain containers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor

_LEFT_ALONE = frozenset({int, float, bool, str, type(None)})


def map_plain(on_tensor: Callable[[Tensor], object], on_other: Callable[[object], object], value: Any) -> object:
    """Map over plain lists, tuples and dicts. Any other object goes to `on_other`, since it may have its own `to`."""
    kind = type(value)
    if kind is Tensor:
        return on_tensor(value)
    if kind is dict:
        result, items = value.copy(), value.items()
    elif kind is list or kind is tuple:
        result, items = list(value), enumerate(value)
    else:
        return value if kind in _LEFT_ALONE else on_other(value)
    for key, item in items:
        result[key] = on_tensor(item) if type(item) is Tensor else map_plain(on_tensor, on_other, item)
    return tuple(result) if kind is tuple else result


def make_tensor_mover(device: torch.device) -> Callable[[Tensor], Tensor]:
    if device == torch.device("cpu"):
        return Tensor.cpu
    non_blocking = device.type not in ("cpu", "mps")
    return lambda tensor: tensor.to(device, non_blocking=non_blocking)


def make_object_mover(device: torch.device) -> Callable[[object], object]:
    return lambda value: move_data_to_device(value, device)
