"""The pieces of a tensor that this rank holds, and the parts that they have in common with saved pieces."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from fabric_compat.strategies.shards import Box, Offsets, Shard


def is_sharded(value: object) -> bool:
    """Return whether `value` is a DTensor or a `Shard`."""
    return isinstance(value, Shard) or (isinstance(value, Tensor) and hasattr(value, "device_mesh"))


def list_local_pieces(tensor: Tensor | Shard) -> Iterator[tuple[Offsets, Tensor]]:
    """Yield views of what this rank holds of a plain or sharded tensor, each with its place in the full tensor."""
    if isinstance(tensor, Shard):
        yield from tensor.list_pieces()
    elif is_sharded(tensor):
        yield from _list_pieces_of_dtensor(tensor.detach())
    else:
        yield (0,) * tensor.ndim, tensor.detach()


def _list_pieces_of_dtensor(tensor: Tensor) -> Iterator[tuple[Offsets, Tensor]]:
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner

    planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner({"tensor": tensor})
    for item in planner.create_local_plan().items:
        piece = planner.resolve_data(item)
        assert item.tensor_data is not None
        assert isinstance(piece, Tensor)
        yield tuple(item.tensor_data.chunk.offsets), piece


def list_pieces_to_save(key: str, tensor: Any) -> Iterator[tuple[Offsets, Tensor]]:
    """Yield this rank's pieces of a sharded tensor. A replicated piece is saved by the first rank that holds it."""
    if isinstance(tensor, Shard):
        is_first = not tensor.is_replica
    elif any(placement.is_partial() for placement in tensor.placements):
        raise TypeError(f"Cannot serialize {key}: it is a partial sum. Store its `full_tensor()`.")
    else:
        place = tensor.device_mesh.get_coordinate()
        is_first = place is not None and not any(
            at for at, placement in zip(place, tensor.placements, strict=True) if placement.is_replicate()
        )
    return list_local_pieces(tensor) if is_first else iter(())


def intersect(first: Box, second: Box) -> Box:
    """Return the common part, which has a length of 0 if there is none."""
    starts = tuple(map(max, first.offsets, second.offsets))
    stops = map(min, *(map(sum, zip(*box, strict=True)) for box in (first, second)))
    return Box(starts, tuple(max(stop - start, 0) for start, stop in zip(starts, stops, strict=True)))


def select(tensor: Tensor, offsets: Sequence[int], box: Box) -> Tensor:
    """Return a view of `box` in a piece that lies at `offsets`."""
    for dim, (origin, start, size) in enumerate(zip(offsets, *box, strict=True)):
        tensor = tensor if size == tensor.shape[dim] else tensor.narrow(dim, start - origin, size)
    return tensor
