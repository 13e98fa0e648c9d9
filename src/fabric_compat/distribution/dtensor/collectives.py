"""Differentiable collectives for tensor parallelism, named as in Megatron-LM.

A region is a computation of which each rank of an axis does one part, and all those ranks compute the same loss. Copy
and reduce are each other's backward pass, and so are scatter and gather.
"""

from __future__ import annotations

import math
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Function

from fabric_compat.distribution.dtensor.groups import Axis


class _Context(Protocol):
    """What a forward pass leaves on its autograd node. `full_inputs.py` finds the ends of a region by the first two."""

    splits_over: Axis
    joins_over: Axis
    axis: Axis
    dim: int
    length: int


class CopyToRegion(Function):
    """Passes a full tensor on unchanged, and sums its gradient over the ranks."""

    @staticmethod
    def forward(ctx: _Context, tensor: Tensor, axis: Axis) -> Tensor:
        ctx.splits_over = axis
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor, None]:
        return reduce_from_region(gradient, ctx.splits_over), None


class ReduceFromRegion(Function):
    """Sums the partial results of all ranks."""

    @staticmethod
    def forward(ctx: _Context, shard: Tensor, axis: Axis) -> Tensor:
        ctx.joins_over = axis
        total = shard.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=axis.group)
        return total

    @staticmethod
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor, None]:
        return copy_to_region(gradient, ctx.joins_over), None


class ScatterToRegion(Function):
    """Keeps this rank's slice of a full tensor."""

    @staticmethod
    def forward(ctx: _Context, tensor: Tensor, axis: Axis, dim: int) -> Tensor:
        ctx.splits_over, ctx.dim, ctx.length = axis, dim, tensor.shape[dim]
        return tensor.narrow(dim, *axis.span(tensor.shape[dim])).contiguous()

    @staticmethod
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gather_from_region(gradient, ctx.splits_over, ctx.dim, ctx.length), None, None


class GatherFromRegion(Function):
    """Concatenates the shards of all ranks, which may be uneven."""

    @staticmethod
    def forward(ctx: _Context, shard: Tensor, axis: Axis, dim: int, length: int) -> Tensor:
        ctx.joins_over, ctx.dim = axis, dim
        if missing := math.ceil(length / axis.size) - shard.shape[dim]:
            shape = list(shard.shape)
            shape[dim] = missing
            shard = torch.cat([shard, shard.new_zeros(shape)], dim)
        shard = shard.contiguous()
        shards = [torch.empty_like(shard) for _ in range(axis.size)]
        dist.all_gather(shards, shard, group=axis.group)
        full = torch.cat(shards, dim)
        # A copy, because autograd would forbid changing a view in place.
        return full if full.shape[dim] == length else full.narrow(dim, 0, length).clone()

    @staticmethod
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return scatter_to_region(gradient, ctx.joins_over, ctx.dim), None, None, None


def copy_to_region(tensor: Tensor, axis: Axis) -> Tensor:
    return CopyToRegion.apply(tensor, axis) if tensor.requires_grad else tensor  # type: ignore[no-untyped-call]


def reduce_from_region(shard: Tensor, axis: Axis) -> Tensor:
    return ReduceFromRegion.apply(shard, axis)  # type: ignore[no-any-return, no-untyped-call]


def scatter_to_region(tensor: Tensor, axis: Axis, dim: int) -> Tensor:
    return ScatterToRegion.apply(tensor, axis, dim)  # type: ignore[no-any-return, no-untyped-call]


def gather_from_region(shard: Tensor, axis: Axis, dim: int, length: int) -> Tensor:
    return GatherFromRegion.apply(shard, axis, dim, length)  # type: ignore[no-any-return, no-untyped-call]
