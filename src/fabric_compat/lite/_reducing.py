"""Take the mean over ranks as 1.x did. Fabric writes the mean back into the tensor, which truncates integers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from lightning.fabric.utilities.apply_func import convert_to_tensors
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from fabric_compat.comm.data_axis import get_data_axis
from fabric_compat.utils.overriding import find_stock_class

if TYPE_CHECKING:
    from lightning.fabric.strategies import Strategy


def resolve_group(strategy: Strategy, group: object) -> object:
    """Return the process group that `"data"` stands for. Any other group is returned as it is."""
    if not isinstance(group, str):
        return group
    if group != "data":
        raise ValueError(f'{group=} is no process group. Pass "data" for one rank of each data shard, or a group.')
    return get_data_axis(strategy).group


def _is_mean(reduce_op: object) -> bool:
    return isinstance(reduce_op, str) and reduce_op.lower() in ("mean", "avg")


def reduce_leaving_sum(strategy: object, *args: object, **kwargs: object) -> object:
    """Reduce with the stock method. A mean is returned as a new tensor, and the argument is left holding the sum."""
    stock = partial(find_stock_class(type(strategy)).all_reduce, strategy)
    # One device, `dp` and XLA have no process group, and Fabric still reduces for them as 1.x did.
    if not (hasattr(strategy, "process_group_backend") and dist.is_initialized()):
        return stock(*args, **kwargs)
    return _divide_sum(stock, *args, **kwargs)


def _divide_sum(stock: Callable[..., Tensor], tensor: object, group: Any = None, reduce_op: object = "mean") -> object:
    if not (isinstance(tensor, Tensor) and _is_mean(reduce_op)):
        return stock(tensor, group, reduce_op)
    return stock(tensor, group, "sum") / dist.get_world_size(group)


def reduce_in_place(reduce: Callable[..., object], tensor: Tensor, *args: object, **kwargs: object) -> object:
    """Write the result of `reduce` into the tensor, as Fabric does. The mean of integers is returned as floats."""
    result = reduce(tensor, *args, **kwargs)
    if result is tensor or not (dist.is_initialized() and isinstance(result, Tensor) and result.shape == tensor.shape):
        return result
    tensor.copy_(result)
    return tensor if tensor.dtype == result.dtype else result


def all_reduce(strategy: Strategy, data: object, group: object, reduce_op: object) -> object:
    """Reduce each tensor or number in `data` in place."""
    reduce = partial(reduce_in_place, strategy.all_reduce, group=group or dist.group.WORLD, reduce_op=reduce_op)
    return apply_to_collection(convert_to_tensors(data, device=strategy.root_device), Tensor, reduce)
