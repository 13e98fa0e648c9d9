"""Sums and norms of split weights and gradients, as programs take them to log, clip or penalise.

torch leaves such a result in parts. Its `item()` is then that of one rank's part, and torch 2.9 adds a number to each
part. Here the parts are combined at once, and a single value becomes an ordinary tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.experimental import implicit_replication

from fabric_compat.comm.rank_monitor import require_all_ranks
from fabric_compat.distribution.dtensor.groups import is_uneven, sharded_like, whole
from fabric_compat.internals.torch_dtensor import intercept_sharded

# torch computes these on each part.
_BY_PARTS = (
    *("sum.default", "sum.dim_IntList", "mean.default", "mean.dim", "prod.default", "prod.dim_int", "dot.default"),
    *("max.default", "min.default", "amax.default", "amin.default", "any.default", "any.dim"),
    *("linalg_vector_norm.default", "_foreach_norm.Scalar", "_foreach_max.default"),
)
# Some release of torch gets these wrong on parts, or lacks them.
_LOSSES = ("mse_loss", "smooth_l1_loss", "huber_loss")
_ON_THE_WHOLE = (
    *("all.default", "all.dim", "_local_scalar_dense.default", "var.correction", "std.correction", "median.default"),
    *("argmax.default", "argmin.default", "count_nonzero.default", "nansum.default", "logsumexp.default"),
    *(f"{name}{suffix}.default" for name in _LOSSES for suffix in ("", "_backward")),
)
_axis_names: set[str] = set()
_open_steps = 0


def combine_reductions(axis_names: Iterable[str]) -> None:
    """From now on, for tensors on meshes with these axes."""
    _axis_names.update(axis_names)
    for name in (*_BY_PARTS, *_ON_THE_WHOLE):
        intercept_sharded(DTensor, name, _reduce)


@contextmanager
def stepping_together() -> Iterator[None]:
    """For work that all ranks are known to be in, such as an optimizer's step. It may mix split and whole tensors."""
    global _open_steps
    _open_steps += 1
    try:
        # torch's context does not nest, and a step's closure holds a backward pass.
        with implicit_replication() if _open_steps == 1 else nullcontext():
            yield
    finally:
        _open_steps -= 1


def _reduce(name: str, operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    inputs = [argument for argument in (args[0] if isinstance(args[0], list) else args) if isinstance(argument, DTensor)]
    if not inputs or not all(_axis_names.issuperset(tensor.device_mesh.mesh_dim_names or [""]) for tensor in inputs):
        return operator(*args, **kwargs)
    if not _open_steps and not all(placement.is_replicate() for tensor in inputs for placement in tensor.placements):
        require_all_ranks("A sum or a norm of a split weight or gradient", because="each has a part of it", advice="")
    # An empty part has no maximum, and torch 2.9 gives each part the same weight in a mean.
    if name in _ON_THE_WHOLE or is_uneven(args[0]):
        return _on_the_whole(operator, inputs[0].device_mesh, args, kwargs)
    # To ATen no dimensions mean all, and to DTensor none.
    args = tuple(list(range(inputs[0].ndim)) if isinstance(arg, list) and not arg else arg for arg in args)
    with stepping_together():
        result = operator(*args, **kwargs)
    return [_combined(output) for output in result] if isinstance(result, list | tuple) else _combined(result)


@torch.no_grad()
def _on_the_whole(operator: Callable[..., Any], mesh: Any, args: Any, kwargs: Any) -> Any:
    result = operator(*map(whole, args), **kwargs)
    return DTensor.from_local(result, mesh, [Replicate()] * mesh.ndim) if getattr(result, "ndim", 0) else result


@torch.no_grad()
def _combined(result: Any) -> Any:
    if not isinstance(result, DTensor):
        return result
    if result.ndim == 0:
        return whole(result)
    return result.redistribute(placements=[Replicate() if placement.is_partial() else placement for placement in result.placements])


def keep_gradient_split(weight: DTensor) -> None:
    """The gradient of a term such as `weight.sum()` arrives whole, or with strides for which torch makes it whole."""
    was_trained = weight.requires_grad  # A frozen weight takes no hook, but may be thawed later.
    weight.requires_grad_(True).register_hook(partial(_split_like, ref(weight)))  # type: ignore[no-untyped-call]
    weight.requires_grad_(was_trained)


def _split_like(owner: Callable[[], Any], gradient: Tensor) -> Tensor:
    weight = owner()
    if not isinstance(gradient, DTensor):
        return sharded_like(gradient, weight)
    if gradient.placements == weight.placements and gradient.stride() == weight.stride():
        return gradient
    part = gradient.redistribute(placements=weight.placements).to_local().contiguous()
    return DTensor.from_local(part, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride())
