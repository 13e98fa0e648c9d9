"""Private names of DTensor and `fully_shard`."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

from fabric_compat.utils import patches
from fabric_compat.utils.types import Args, Kwargs


def initialize_fsdp_root(root: Any) -> None:
    """Initialize `root` as the root of FSDP. Otherwise FSDP takes the first module that is called for the root."""
    root._get_fsdp_state()._lazy_init()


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
