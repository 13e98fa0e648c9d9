"""One rank's part of a tensor, in a form that all strategies share, so that it is saved without gathering."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from fabric_compat.comm.collectives import all_gather_to_cpu
from fabric_compat.utils.classes import is_dtensor
from fabric_compat.utils.types import StateDict

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

Offsets = tuple[int, ...]
Window = tuple[slice, ...]
OptimizerState = Mapping[int | str, StateDict]


class Box(NamedTuple):
    """A rectangular part of a tensor."""

    offsets: Offsets
    shape: tuple[int, ...]


def split_range(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """Yield, in order, the few boxes that make up the values from `start` to `stop` of a flattened tensor."""
    if start >= stop:
        return
    if not shape:
        yield Box((), ())
        return
    row = math.prod(shape[1:])
    first, last = -(-start // row), stop // row

    def split_row(index: int) -> Iterator[Box]:
        inner = split_range(shape[1:], max(start - index * row, 0), min(stop - index * row, row))
        return (Box((index, *box.offsets), (1, *box.shape)) for box in inner)

    yield from split_row(first - 1)
    if first < last:
        yield Box((first, *(0 for _ in shape[1:])), (last - first, *shape[1:]))
    if first <= last:
        yield from split_row(last)


@cache
def _make_empty_values(dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device="cpu")


# Not frozen, because `apply_to_collection` rebuilds the dataclasses that it passes.
@dataclass
class Shard:
    """This rank's part of a tensor of `shape`: all of it, or the flattened values from `start` on, or none."""

    shape: tuple[int, ...]
    values: Tensor
    start: int = 0
    # Whether a lower rank holds the same values.
    is_replica: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    def make_empty(self) -> Shard:
        return Shard(self.shape, _make_empty_values(self.dtype))

    def list_pieces(self) -> Iterator[tuple[Offsets, Tensor]]:
        """Yield views of the values, each with its place in the full tensor."""
        if self.values.shape == self.shape:
            yield (0,) * len(self.shape), self.values
            return
        boxes = list(split_range(self.shape, self.start, self.start + self.values.numel()))
        parts = self.values.split_with_sizes([math.prod(box.shape) for box in boxes])
        yield from ((box.offsets, part.view(box.shape)) for box, part in zip(boxes, parts, strict=True))


@dataclass(frozen=True)
class UnreadTensor:
    """A tensor in a checkpoint, which is read straight into its destination."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read_into: Callable[[Tensor | Shard], None]


def add_outlines_of_other_ranks(own: OptimizerState, sent: OptimizerState) -> dict[int | str, StateDict]:
    """Complete an optimizer's `state` with the parameters that only other ranks step. Call this on all ranks.

    Each rank describes the entries in `sent` to the others. Plain values are copied, and each `Shard` is an empty one.
    """
    outlines = all_gather_to_cpu(apply_to_collection(sent, Shard, Shard.make_empty))
    return merge_optimizer_states((*reversed(outlines), own))


def merge_optimizer_states(parts: Iterable[Mapping[int | str, StateDict]]) -> dict[int | str, StateDict]:
    """Join the `state` of several ranks' optimizers, with the parameters' indices first. A later part wins."""
    full = {key: state for part in parts for key, state in part.items()}
    return {key: full[key] for key in sorted(full, key=lambda key: (isinstance(key, str), key))}


def make_full_window(shape: Sequence[int]) -> Window:
    return tuple(slice(0, size) for size in shape)


def find_window(key: str, tensor: Any) -> Window:
    """Return this rank's slice of a tensor. It is empty on a rank outside the mesh of a `DTensor`."""
    if not is_dtensor(tensor):
        return make_full_window(tensor.shape)
    from torch.distributed.tensor import Shard as ShardPlacement

    mesh, window = tensor.device_mesh, list(make_full_window(tensor.shape))
    sharded_axes = [
        (axis, placement) for axis, placement in enumerate(tensor.placements) if not placement.is_replicate()
    ]
    # FSDP2 on top of tensor parallelism cuts last, although its axis comes first. It marks that with a split factor.
    last = [
        (axis, placement)
        for axis, placement in sharded_axes
        if getattr(placement, "split_factor", 0) == _count_later_shards(tensor, axis)
    ]
    first = [(axis, placement) for axis, placement in sharded_axes if type(placement) is ShardPlacement]
    if len(last) > 1 or len(first) + len(last) != len(sharded_axes):
        raise ValueError(f"{key} is placed as {tensor.placements}. Only Shard and Replicate can be loaded in slices.")
    if (coordinate := mesh.get_coordinate()) is None:
        return (slice(0, 0),)
    for axis, placement in (*first, *last):
        outer, at = window[placement.dim], coordinate[axis]
        # As `torch.chunk` cuts, which leaves the last ranks less or nothing.
        step = -(-(outer.stop - outer.start) // mesh.shape[axis])
        window[placement.dim] = slice(*(min(outer.start + step * edge, outer.stop) for edge in (at, at + 1)))
    if [span.stop - span.start for span in window] != list(tensor.to_local().shape):
        raise ValueError(f"{key} is not cut as `distribute_tensor` cuts. Load the weights before sharding the model.")
    return tuple(window)


def _count_later_shards(tensor: DTensor, axis: int) -> int:
    """Return into how many shards the later mesh axes divide the dimension that this axis shards."""
    dims = [getattr(placement, "dim", None) for placement in tensor.placements]
    return math.prod(tensor.device_mesh.shape[at] for at in range(axis + 1, len(dims)) if dims[at] == dims[axis])
