"""Make sums and norms of sharded weights and gradients return the value of the full tensor.

Programs take them to log, clip or penalize. DTensor leaves such a result partial, so `item()` gives one rank's share,
and torch 2.9 adds a scalar to every share. Here the shares are combined at once, and a scalar becomes an ordinary
tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh as TorchMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.experimental import implicit_replication

from fabric_compat.comm.all_ranks import require_all_ranks
from fabric_compat.distribution.dtensor.groups import gather_full, is_uneven, shard_like
from fabric_compat.internals.torch_dtensor import intercept_sharded
from fabric_compat.utils.types import Args, Kwargs

# torch computes these on each shard.
_ON_SHARDS = (
    *("sum.default", "sum.dim_IntList", "mean.default", "mean.dim", "prod.default", "prod.dim_int", "dot.default"),
    *("max.default", "min.default", "amax.default", "amin.default", "any.default", "any.dim"),
    *("linalg_vector_norm.default", "_foreach_norm.Scalar", "_foreach_max.default"),
)
# Some releases of torch get these wrong on shards, or lack them.
_LOSSES = ("mse_loss", "smooth_l1_loss", "huber_loss")
_ON_FULL_TENSOR = (
    *("all.default", "all.dim", "_local_scalar_dense.default", "var.correction", "std.correction", "median.default"),
    *("argmax.default", "argmin.default", "count_nonzero.default", "nansum.default", "logsumexp.default"),
    *(f"{name}{suffix}.default" for name in _LOSSES for suffix in ("", "_backward")),
)
_axis_names: set[str] = set()
_open_steps = 0


def combine_reductions(axis_names: Iterable[str]) -> None:
    """Intercept the reductions, from now on, for tensors on meshes with these axes."""
    _axis_names.update(axis_names)
    for name in (*_ON_SHARDS, *_ON_FULL_TENSOR):
        intercept_sharded(DTensor, name, _reduce)


def is_on_our_mesh(tensor: DTensor) -> bool:
    return _axis_names.issuperset(tensor.device_mesh.mesh_dim_names or [""])


@contextmanager
def assume_all_ranks() -> Iterator[None]:
    """Mark work that all ranks are known to do, such as an optimizer step. It may mix DTensors and ordinary tensors."""
    global _open_steps
    _open_steps += 1
    try:
        # torch's context does not nest, and a step's closure holds a backward pass.
        with implicit_replication() if _open_steps == 1 else nullcontext():
            yield
    finally:
        _open_steps -= 1


def _reduce(name: str, operator: Callable[..., Tensor], *args: object, **kwargs: object) -> object:
    inputs = [
        argument for argument in (args[0] if isinstance(args[0], list) else args) if isinstance(argument, DTensor)
    ]
    if not inputs or not all(map(is_on_our_mesh, inputs)):
        return operator(*args, **kwargs)
    if not _open_steps and not all(placement.is_replicate() for tensor in inputs for placement in tensor.placements):
        require_all_ranks("A sum or a norm of a split weight or gradient", because="each has a part of it", advice="")
    # An empty shard has no maximum, and torch 2.9 weights uneven shards equally in a mean.
    if name in _ON_FULL_TENSOR or is_uneven(args[0]):
        return _apply_to_full_tensor(operator, inputs[0].device_mesh, args, kwargs)
    # An empty list of dimensions means all of them to ATen, but none to DTensor.
    args = tuple(list(range(inputs[0].ndim)) if isinstance(arg, list) and not arg else arg for arg in args)
    with assume_all_ranks():
        result = operator(*args, **kwargs)
    return (
        [_combine_partials(output) for output in result]
        if isinstance(result, list | tuple)
        else _combine_partials(result)
    )


@torch.no_grad()
def _apply_to_full_tensor(operator: Callable[..., Tensor], mesh: TorchMesh, args: Args, kwargs: Kwargs) -> object:
    result = operator(*map(gather_full, args), **kwargs)
    return DTensor.from_local(result, mesh, [Replicate()] * mesh.ndim) if getattr(result, "ndim", 0) else result


@torch.no_grad()
def _combine_partials(result: object) -> object:
    if not isinstance(result, DTensor):
        return result
    if result.ndim == 0:
        return gather_full(result)
    return result.redistribute(
        placements=[Replicate() if placement.is_partial() else placement for placement in result.placements]
    )


def keep_gradient_sharded(weight: DTensor) -> None:
    """Shard the gradient of a term such as `weight.sum()`, which would otherwise arrive full."""
    was_trained = weight.requires_grad  # A frozen weight takes no hook, but may be thawed later.
    weight.requires_grad_(True).register_hook(partial(_shard_gradient_like, ref(weight)))  # type: ignore[no-untyped-call]
    weight.requires_grad_(was_trained)


def _shard_gradient_like(owner: Callable[[], Any], gradient: Tensor) -> Tensor:
    weight = owner()
    if not isinstance(gradient, DTensor):
        return shard_like(gradient, weight)
    if gradient.placements == weight.placements and gradient.stride() == weight.stride():
        return gradient
    part = gradient.redistribute(placements=weight.placements).to_local().contiguous()
    return DTensor.from_local(part, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride())
