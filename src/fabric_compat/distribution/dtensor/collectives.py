"""Moving between whole and split tensors, with gradients. All ranks of an axis compute the same loss.

They come in two pairs, of which each is the other's backward pass.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Function

from fabric_compat.distribution.dtensor.groups import Axis


class Share(Function):
    """A whole tensor enters a computation of which each rank does a part."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: Axis) -> Tensor:
        ctx.splits_over = axis
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return summed(gradient, ctx.splits_over), None


class Sum(Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, axis: Axis) -> Tensor:
        ctx.joins_over = axis
        total = part.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=axis.group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return shared(gradient, ctx.joins_over), None


class Cut(Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: Axis, dim: int) -> Tensor:
        ctx.splits_over, ctx.dim, ctx.length = axis, dim, tensor.shape[dim]
        return tensor.narrow(dim, *axis.span(tensor.shape[dim])).contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gathered(gradient, ctx.splits_over, ctx.dim, ctx.length), None, None


class Gather(Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, axis: Axis, dim: int, length: int) -> Tensor:
        ctx.joins_over, ctx.dim = axis, dim
        if missing := math.ceil(length / axis.size) - part.shape[dim]:
            shape = list(part.shape)
            shape[dim] = missing
            part = torch.cat([part, part.new_zeros(shape)], dim)
        part = part.contiguous()
        parts = [torch.empty_like(part) for _ in range(axis.size)]
        dist.all_gather(parts, part, group=axis.group)
        whole = torch.cat(parts, dim)
        # A copy, because autograd would forbid changing a view in place.
        return whole if whole.shape[dim] == length else whole.narrow(dim, 0, length).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return cut(gradient, ctx.joins_over, ctx.dim), None, None, None


class Average(Function):
    """Along the data axis the losses differ, so a weight that was gathered there gets their mean gradient."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, axis: Axis) -> Tensor:
        ctx.axis = axis
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return summed(gradient, ctx.axis) / ctx.axis.size, None


def shared(tensor: Tensor, axis: Axis) -> Tensor:
    return Share.apply(tensor, axis) if tensor.requires_grad else tensor  # type: ignore[no-untyped-call]


def summed(part: Tensor, axis: Axis) -> Tensor:
    return Sum.apply(part, axis)  # type: ignore[no-any-return, no-untyped-call]


def cut(tensor: Tensor, axis: Axis, dim: int) -> Tensor:
    return Cut.apply(tensor, axis, dim)  # type: ignore[no-any-return, no-untyped-call]


def gathered(part: Tensor, axis: Axis, dim: int, length: int) -> Tensor:
    return Gather.apply(part, axis, dim, length)  # type: ignore[no-any-return, no-untyped-call]


def averaging(weight: Tensor, axis: Axis) -> Tensor:
    return Average.apply(weight, axis)  # type: ignore[no-any-return, no-untyped-call]
