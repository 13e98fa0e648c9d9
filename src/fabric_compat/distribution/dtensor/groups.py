"""The process groups along the axes of a mesh, and helpers that shard and gather tensors on it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh as TorchMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from fabric_compat.distribution._mesh import Axes, DeviceMesh, list_ranks


@dataclass(frozen=True, eq=False)
class Axis:
    name: str
    index: int
    size: int
    group: dist.ProcessGroup

    def span(self, length: int) -> tuple[int, int]:
        """Return the start and the length of this rank's shard of a dimension."""
        return span(length, self.index, self.size)


def span(length: int, index: int, count: int) -> tuple[int, int]:
    """Return the start and the length of one shard. As in DTensor, shards have equal sizes except at the end."""
    step = math.ceil(length / count)
    start = min(index * step, length)
    return start, min(step, length - start)


@dataclass(frozen=True, eq=False)
class MeshGroups:
    # The replicated axis and the data axis come first, as FSDP requires.
    mesh: TorchMesh
    axes: Mapping[str, Axis]
    data: Axis
    # Under hybrid sharding, the axis along which the batches differ but the shards are the same.
    replicas: Axis | None
    # The ranks that get different batches: those of the data axis, and of the replicated axis if there is one.
    batch: Axis
    device: torch.device
    # The ranks of this data shard.
    partners: tuple[int, ...]

    @property
    def model_axes(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes.values() if axis not in (self.data, self.replicas))

    def effective(self, axes: Axes) -> Axes:
        """Return the layout without the axes that have one rank, since those shard nothing."""
        return tuple(name if name is not None and self.axes[name].size > 1 else None for name in axes)


# The groups of each job are reused. Each has threads and sockets, which would pile up in a sweep that makes a mesh per
# trial.
_GROUPS: WeakKeyDictionary[object, dict[object, object]] = WeakKeyDictionary()


def _create_group(lines: Sequence[Sequence[int]], timeout: timedelta) -> Any:
    """Return this rank's group among `lines`. The groups of torch's own mesh would not have the job's timeout."""
    if len(lines) == 1:
        return dist.group.WORLD
    made = _GROUPS.setdefault(dist.group.WORLD, {})
    if (lines, timeout) not in made:
        made[lines, timeout] = dist.new_subgroups_by_enumeration(list(map(list, lines)), timeout)[0]  # type: ignore[no-untyped-call]
    return made[lines, timeout]


def create_mesh_groups(
    mesh: DeviceMesh, data_axis: str, replicated_axis: str | None, device: torch.device, timeout: timedelta
) -> MeshGroups:
    """Create the groups. A mesh with a replicated axis has no other axis besides the data axis."""
    first = [data_axis] if replicated_axis is None else [replicated_axis, data_axis]
    names = [*first, *(name for name in mesh.axis_names if name not in first)]
    ranks = list_ranks(mesh).transpose([mesh.axis_names.index(name) for name in names])
    place = np.argwhere(ranks == dist.get_rank())[0].tolist()
    axes = {}
    for position, (name, size) in enumerate(zip(names, ranks.shape, strict=True)):
        lines = tuple(map(tuple, np.moveaxis(ranks, position, -1).reshape(-1, size).tolist()))
        axes[name] = Axis(name, place[position], size, _create_group(lines, timeout))
    process_groups, layout = [axis.group for axis in axes.values()], torch.tensor(ranks.tolist(), device="cpu")
    joined = TorchMesh.from_group(process_groups, device.type, layout, mesh_dim_names=tuple(names))
    data = axes[data_axis]
    if replicated_axis is None:
        return MeshGroups(joined, axes, data, None, data, device, tuple(np.ravel(ranks[place[0]]).tolist()))
    everyone = Axis("", dist.get_rank(), ranks.size, _create_group([ranks.ravel().tolist()], timeout))
    return MeshGroups(joined, axes, data, axes[replicated_axis], everyone, device, (dist.get_rank(),))


def to_placements(axes: Axes, mesh: TorchMesh) -> list[Placement]:
    """Convert a layout, which has an axis per tensor dimension, to DTensor's placements, one per mesh axis."""
    return [Shard(axes.index(name)) if name in axes else Replicate() for name in mesh.mesh_dim_names or ()]


def shard_tensor(full: Tensor, mesh: TorchMesh, placements: Sequence[Placement], device: torch.device) -> DTensor:
    """Copy this rank's shard out of a tensor that every rank has. The ranks do not communicate."""
    part = full.detach()
    for index, count, placement in zip(mesh.get_coordinate() or (), mesh.shape, placements, strict=True):
        if isinstance(placement, Shard):
            part = part.narrow(placement.dim, *span(part.shape[placement.dim], index, count))
    part = part.to(device, memory_format=torch.contiguous_format, copy=True)
    stride = torch.empty(full.shape, device="meta").stride()
    return DTensor.from_local(part, mesh, placements, run_check=False, shape=full.shape, stride=stride)


def shard_like(full: Tensor, like: DTensor) -> DTensor:
    return shard_tensor(full, like.device_mesh, like.placements, like.device)


def to_local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class _LayoutContext(Protocol):
    layout: tuple[TorchMesh, Sequence[Placement], torch.Size, tuple[int, ...]]


class _UnevenToLocal(torch.autograd.Function):
    """`to_local` for uneven shards. In torch 2.9 their gradient gets wrong strides, and autograd then gathers it."""

    @staticmethod
    def forward(ctx: _LayoutContext, weight: DTensor) -> Tensor:
        ctx.layout = weight.device_mesh, weight.placements, weight.shape, weight.stride()
        return (part := weight.to_local()).view_as(part)

    @staticmethod
    def backward(ctx: _LayoutContext, gradient: Tensor) -> DTensor:
        mesh, placements, shape, stride = ctx.layout
        return DTensor.from_local(gradient.contiguous(), mesh, placements, shape=shape, stride=stride)


def to_trainable_local(weight: Tensor) -> Tensor:
    """Return the local shard of a weight, such that its gradient comes back with the weight's sharding."""
    return _UnevenToLocal.apply(weight) if is_uneven(weight) else to_local(weight)  # type: ignore[no-untyped-call]


def is_uneven(value: object) -> bool:
    if not isinstance(value, DTensor):
        return False
    pairs = zip(value.device_mesh.shape, value.placements, strict=True)
    return any(isinstance(placement, Shard) and value.shape[placement.dim] % count for count, placement in pairs)


def gather_full(value: object) -> Any:
    """Return the full, detached tensor of a DTensor. Any other value is returned as it is."""
    return cast(DTensor, value.detach()).full_tensor() if isinstance(value, DTensor) else value


def get_shard_dims(tensor: Tensor) -> dict[str, int]:
    """Return the tensor dimension that each mesh axis shards."""
    if not isinstance(tensor, DTensor):
        return {}
    pairs = zip(tensor.device_mesh.mesh_dim_names or (), tensor.placements, strict=True)
    return {name: placement.dim for name, placement in pairs if isinstance(placement, Shard)}
