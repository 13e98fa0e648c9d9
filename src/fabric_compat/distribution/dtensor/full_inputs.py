"""Handle full tensors that enter the region between two sharded layers, where each rank has a partial gradient.

The partial gradients of a small weight, such as that of a norm within each head, are summed. Anything else raises.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fabric_compat.distribution.dtensor.groups import Axis, get_shard_dims, to_local
from fabric_compat.utils.tensors import list_leaves, walk_graph

if TYPE_CHECKING:
    pass


@torch.compiler.disable  # type: ignore[untyped-decorator]
def sum_gradients_of_full_inputs(inputs: Tensor, axis: Axis, path: str, done: set[int]) -> None:
    def starts_region(node: object) -> bool:
        return getattr(node, "splits_over", None) is axis

    nodes = list(walk_graph([inputs.grad_fn], starts_region))
    full = [leaf for leaf in list_leaves(nodes) if axis.name not in get_shard_dims(leaf)]
    before = walk_graph(filter(starts_region, nodes) if full else (), lambda node: False)
    if (
        any(getattr(node, "joins_over", None) is axis for node in nodes)
        or any(leaf.ndim > 1 or not isinstance(leaf, nn.Parameter) for leaf in full)
        or not set(full).isdisjoint(list_leaves(before))
    ):
        raise ValueError(
            f"The input of {path} stays split over {axis.name!r}, but it also depends on a tensor that is whole, whose "
            "gradient would be wrong. Split every layer that leads there, or remove their `/output` rules."
        )
    for weight in full:
        if id(weight) not in done:
            done.add(id(weight))
            weight.register_hook(partial(_sum_over_ranks, axis))  # type: ignore[no-untyped-call]


@torch.no_grad()
def _sum_over_ranks(axis: Axis, gradient: Tensor) -> Tensor:
    total = gradient.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(to_local(total), group=axis.group)
    return total
