"""Private names of DTensor and `fully_shard`."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

from fabric_compat.utils import patches
from fabric_compat.utils.types import Args, Kwargs


def set_local_tensor(dtensor: Any, local: torch.Tensor) -> None:
    dtensor._local_tensor = local


def intercept_sharded(dtensor_class: Any, name: str, interceptor: Callable[..., object]) -> None:
    """Route an ATen operator on DTensors to `interceptor(name, operator, ...)`, which may call the operator."""

    def handle(operator: object, args: Args, kwargs: Kwargs) -> object:
        del handlers[operator]
        try:
            return interceptor(name, operator, *args, **kwargs)
        finally:
            handlers[operator] = handle

    handlers = dtensor_class._op_dispatcher._custom_op_handlers
    patches.DTENSOR_REDUCTIONS.set_item(handlers, attrgetter(name)(torch.ops.aten), handle)
