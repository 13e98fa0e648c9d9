"""Which shard of the data a rank works on. On a mesh, several ranks share one shard."""

from __future__ import annotations

from dataclasses import dataclass

import torch.distributed as dist


@dataclass(frozen=True)
class DataAxis:
    index: int
    size: int
    # This rank and one rank of each other shard, ordered by shard. `None` stands for all ranks.
    group: dist.ProcessGroup | None = None
    # On a mesh, the shard of every rank.
    indices: tuple[int, ...] = ()


_mesh_axis: tuple[dist.ProcessGroup | None, DataAxis] | None = None


def set_mesh_data_axis(axis: DataAxis | None) -> None:
    """Record the data axis of the strategy that is starting, or `None` if it has no mesh."""
    global _mesh_axis
    _mesh_axis = None if axis is None else (dist.group.WORLD, axis)


def get_data_axis(strategy: object = None) -> DataAxis:
    """Return the data axis of `strategy`, or by default that of the strategy that this process started last."""
    if not dist.is_initialized() or (strategy is not None and getattr(strategy, "world_size", 1) == 1):
        return DataAxis(0, 1)
    if isinstance(own := getattr(strategy, "data_axis", None), DataAxis):
        return own
    if strategy is None and _mesh_axis is not None and _mesh_axis[0] is dist.group.WORLD:
        return _mesh_axis[1]
    return DataAxis(dist.get_rank(), dist.get_world_size())


def get_data_shards() -> list[int] | None:
    """Return the data shard of each rank, or `None` if no two ranks share one."""
    axis = get_data_axis()
    return list(axis.indices) if len(axis.indices) > axis.size else None
