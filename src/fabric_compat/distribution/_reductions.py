"""Sums and norms of split weights and gradients, as programs take them to log, clip or penalise.

torch leaves such a result in parts. Its `item()` is then that of one rank's part, and torch 2.9 adds a number to each
part. Here the parts are combined at once, and a single value becomes an ordinary tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.experimental import implicit_replication

from fabric_compat.engines._private import intercept_sharded
from fabric_compat.engines._roll_call import roll_call

_OPERATORS = (
    *("sum.default", "sum.dim_IntList", "mean.default", "mean.dim", "prod.default", "prod.dim_int", "dot.default"),
    *("max.default", "min.default", "amax.default", "amin.default", "any.default", "any.dim", "all.default", "all.dim"),
    *("linalg_vector_norm.default", "_foreach_norm.Scalar", "_foreach_max.default", "_local_scalar_dense.default"),
)
_axis_names: set[str] = set()
_open_steps = 0


def combine_reductions(axis_names: Iterable[str]) -> None:
    """From now on, for tensors on meshes with these axes."""
    _axis_names.update(axis_names)
    for name in _OPERATORS:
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


def _reduce(name: str, operator: Callable[..., Any], first: Any, *args: Any, **kwargs: Any) -> Any:
    inputs = [each for each in (first if isinstance(first, list) else [first]) if isinstance(each, DTensor)]
    if not inputs or not all(_axis_names.issuperset(each.device_mesh.mesh_dim_names or [""]) for each in inputs):
        return operator(first, *args, **kwargs)
    if not _open_steps and not all(placement.is_replicate() for each in inputs for placement in each.placements):
        roll_call("A sum or a norm of a split weight or gradient", because="each has a part of it", advice="")
    # torch 2.9 combines the parts of `all` as those of `any`.
    if name.startswith(("all.", "_local_scalar")):
        first = first.redistribute(placements=[Replicate()] * first.device_mesh.ndim)
    with stepping_together():
        result = operator(first, *args, **kwargs)
    return [_combined(each) for each in result] if isinstance(result, list | tuple) else _combined(result)


@torch.no_grad()
def _combined(result: Any) -> Any:
    if not isinstance(result, DTensor):
        return result
    if result.ndim == 0:
        return result.full_tensor()
    return result.redistribute(placements=[Replicate() if each.is_partial() else each for each in result.placements])
