"""Which part of the data a process works on. On a mesh, several processes share one part."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist


@dataclass(frozen=True)
class DataAxis:
    index: int
    size: int
    # This process and one of each other part, in the order of their indices. `None` stands for all processes.
    group: Any = None
    # On a mesh, the index of every rank.
    indices: tuple[int, ...] = ()


_of_mesh: tuple[Any, DataAxis] | None = None


def set_mesh_data_axis(axis: DataAxis | None) -> None:
    """The strategy that starts says whether it has a mesh."""
    global _of_mesh
    _of_mesh = None if axis is None else (dist.group.WORLD, axis)


def get_data_axis(strategy: object = None) -> DataAxis:
    """That of `strategy`, or without one, that of the strategy that this process started last."""
    if not dist.is_initialized() or (strategy is not None and getattr(strategy, "world_size", 1) == 1):
        return DataAxis(0, 1)
    if isinstance(own := getattr(strategy, "data_axis", None), DataAxis):
        return own
    if strategy is None and _of_mesh is not None and _of_mesh[0] is dist.group.WORLD:
        return _of_mesh[1]
    return DataAxis(dist.get_rank(), dist.get_world_size())


def get_data_shards() -> list[int] | None:
    """The part of each rank, or `None` if each has its own."""
    axis = get_data_axis()
    return list(axis.indices) if len(axis.indices) > axis.size else None
