"""Private names of DTensor and `fully_shard`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any
from weakref import ref

import torch

from fabric_compat.utils import patches
from fabric_compat.utils.types import Args, Kwargs

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def step_on_local_tensors(optimizer: Any, dtensor_class: type[DTensor]) -> None:
    """Make torch's Adam or AdamW compute with local tensors, which spares it DTensor's dispatch for each operator.

    Its state stays sharded, because that is created before the lists that it computes with are filled.
    """
    optimizer._init_group = partial(_list_local_tensors, ref(optimizer), dtensor_class)


def _list_local_tensors(
    owner: Callable[[], Any], dtensor_class: type[DTensor], group: object, *lists: list[Any]
) -> object:
    result = type(optimizer := owner())._init_group(optimizer, group, *lists)
    columns = [tensors for tensors in lists[:-1] if tensors]  # The last list has the step counts.
    for index, weight in enumerate(() if torch.compiler.is_compiling() else lists[0]):
        row = [tensors[index] for tensors in columns]
        if all(isinstance(tensor, dtensor_class) and tensor.placements == weight.placements for tensor in row):
            for tensors, tensor in zip(columns, row, strict=True):
                tensors[index] = tensor._local_tensor
    return result


def set_local_tensor(dtensor: DTensor, local: torch.Tensor) -> None:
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
