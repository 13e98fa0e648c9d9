"""Make assignments to a sharded weight work as they do for an ordinary one."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fabric_compat.comm.all_ranks import require_all_ranks
from fabric_compat.distribution.dtensor.data_sharding import DataSharding
from fabric_compat.distribution.dtensor.groups import gather_full, shard_like, to_local
from fabric_compat.distribution.dtensor.reductions import is_on_our_mesh
from fabric_compat.internals.torch_dtensor import intercept_sharded, set_local_tensor
from fabric_compat.utils import patches

_models: WeakSet[DataSharding] = WeakSet()


def allow_assignments(data_sharding: DataSharding | None) -> None:
    """Make `weight.data = value` and `copy_` between sharded and whole tensors work, from now on."""
    if data_sharding is not None:
        _models.add(data_sharding)
    _patch_dtensor()


@cache
def _patch_dtensor() -> None:
    patches.DTENSOR_ASSIGNMENTS.set_attribute(DTensor, "data", property(_STOCK_DATA.__get__, _set_data))
    intercept_sharded(DTensor, "copy_.default", _copy)


_STOCK_DATA = inspect.getattr_static(Tensor, "data")


def _set_data(target: DTensor, value: Tensor) -> None:
    """Give `target` the memory of `value`. torch's own setter leaves a `DTensor`'s local tensor as it was."""
    if not is_on_our_mesh(target):
        _STOCK_DATA.__set__(target, value)
        return
    if (value.shape, value.dtype) != (target.shape, target.dtype):
        raise TypeError(
            f"A sharded weight of {target.dtype} and shape {tuple(target.shape)} cannot become one of {value.dtype} "
            f"and shape {tuple(value.shape)}. Change it before `setup`, or use `weight.data.copy_(...)`."
        )
    with torch.no_grad():
        if not isinstance(value, DTensor) or value.placements != target.placements:
            value = shard_like(gather_full(value), target)
        set_local_tensor(target, value.to_local().detach().to(target.device).contiguous())
        for model in _models:
            model.refresh(target)


def _copy(name: str, operator: Callable[..., Tensor], target: Tensor, source: Tensor, *rest: object) -> Tensor:
    if isinstance(target, DTensor) and not isinstance(source, DTensor) and is_on_our_mesh(target) and source.ndim:
        with torch.no_grad():
            target.to_local().copy_(shard_like(source.expand(target.shape), target).to_local())
        return target
    if isinstance(source, DTensor) and not isinstance(target, DTensor) and is_on_our_mesh(source):
        require_all_ranks("Copying a split weight to a whole tensor", because="each has a part of it", advice="")
        source = gather_full(source)
    return operator(target, source, *rest)


@contextmanager
def gather_temporarily(data_sharding: DataSharding | None, module: nn.Module) -> Iterator[None]:
    """Give a module whole weights for the block, and keep this rank's shard of what they are afterwards."""
    if data_sharding is not None:
        data_sharding.reshard()
    places: list[tuple[nn.Module, str, object]]
    places = [(layer, name, weight) for layer in module.modules() for name, weight in layer._parameters.items()]
    sharded = [(layer, name, weight) for layer, name, weight in places if isinstance(weight, DTensor)]
    if sharded:
        require_all_ranks("Merging an adapter", because="the weights are sharded", advice="")
    for layer, name, weight in sharded:
        layer._parameters[name] = nn.Parameter(gather_full(weight), weight.requires_grad)
    try:
        yield
        for layer, name, weight in sharded:
            to_local(weight.detach()).copy_(shard_like(layer.get_parameter(name), weight).to_local())
    finally:
        for layer, name, weight in sharded:
            vars(layer)["_parameters"][name] = weight
