"""Private names of DTensor and `fully_shard`."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch


def start_fsdp(root: Any) -> None:
    """FSDP takes the first module that is called for the root, unless it is told."""
    root._get_fsdp_state()._lazy_init()


def intercept_sharded(dtensor_class: Any, name: str, interceptor: Callable[..., Any]) -> None:
    """Have `interceptor(name, operator, ...)` answer for an ATen operator on DTensors. It may call that operator."""

    def handle(operator: Any, args: Any, kwargs: Any) -> Any:
        handlers = dtensor_class._op_dispatcher._custom_op_handlers
        del handlers[operator]
        try:
            return interceptor(name, operator, *args, **kwargs)
        finally:
            handlers[operator] = handle

    dtensor_class._op_dispatcher._custom_op_handlers[attrgetter(name)(torch.ops.aten)] = handle
