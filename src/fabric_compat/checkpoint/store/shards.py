"""Save and load sharded tensors, with the planners of `torch.distributed.checkpoint`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

Offsets = tuple[int, ...]


def is_sharded(value: object) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def list_own_pieces(key: str, tensor: Any) -> Iterator[tuple[Offsets, Tensor]]:
    """Yield the shards that this rank saves. A replicated shard is saved by the first rank that holds it."""
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner

    if any(placement.is_partial() for placement in tensor.placements):
        raise TypeError(f"Cannot serialize {key}: it is a partial sum. Store its `full_tensor()`.")
    place = tensor.device_mesh.get_coordinate()
    if place is None or any(
        at for at, placement in zip(place, tensor.placements, strict=True) if placement.is_replicate()
    ):
        return
    planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner({key: tensor})
    for item in planner.create_local_plan().items:
        piece = planner.resolve_data(item)
        assert item.tensor_data is not None
        assert isinstance(piece, Tensor)
        yield tuple(item.tensor_data.chunk.offsets), piece


def fill(target: Tensor, shapes: Mapping[Offsets, Offsets], read: Callable[[Offsets], Tensor]) -> Tensor:
    """Copy the saved pieces into `target`, which may be full or sharded in any way. Only the needed pieces are read."""
    from torch.distributed.checkpoint import metadata
    from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner

    chunks = [metadata.ChunkStorageMetadata(torch.Size(at), torch.Size(shape)) for at, shape in shapes.items()]
    saved = metadata.TensorStorageMetadata(metadata.TensorProperties(target.dtype), target.shape, chunks)
    planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner({"tensor": target}, metadata.Metadata({"tensor": saved}))
    for item in planner.create_local_plan().items:
        piece = read(tuple(item.storage_index.offset or ()))
        part = tuple(slice(start, start + size) for start, size in zip(item.storage_offsets, item.lengths, strict=True))
        planner.resolve_tensor(item).copy_(piece[part])
    return target
