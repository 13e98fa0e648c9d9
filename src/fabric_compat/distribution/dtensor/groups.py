"""A mesh once its processes have joined: the groups along its axes, and tensors that are spread over it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh as TorchMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from fabric_compat.distribution._mesh import Axes, DeviceMesh, ranks_of


@dataclass(frozen=True, eq=False)
class Axis:
    name: str
    index: int
    size: int
    group: Any

    def span(self, length: int) -> tuple[int, int]:
        """The start and the length of this rank's part."""
        return span(length, self.index, self.size)


def span(length: int, index: int, count: int) -> tuple[int, int]:
    """DTensor gives each rank the same, rounded up, until nothing is left."""
    step = math.ceil(length / count)
    start = min(index * step, length)
    return start, min(step, length - start)


@dataclass(frozen=True, eq=False)
class MeshGroups:
    # Its data axis comes first, as FSDP wants it.
    mesh: TorchMesh
    axes: Mapping[str, Axis]
    data: Axis
    device: torch.device
    # The ranks of this data shard.
    partners: tuple[int, ...]

    @property
    def model_axes(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes.values() if axis is not self.data)

    def effective(self, axes: Axes) -> Axes:
        """An axis of one rank splits nothing."""
        return tuple(name if name is not None and self.axes[name].size > 1 else None for name in axes)


# For each job. A group has threads and sockets, which a sweep that makes a mesh for each trial would pile up.
_GROUPS: WeakKeyDictionary[Any, dict[object, Any]] = WeakKeyDictionary()


def _own_group(lines: Sequence[Sequence[int]], timeout: timedelta) -> Any:
    """Made here, because the groups of torch's own mesh would not have the job's timeout."""
    if len(lines) == 1:
        return dist.group.WORLD
    made = _GROUPS.setdefault(dist.group.WORLD, {})
    if (lines, timeout) not in made:
        made[lines, timeout] = dist.new_subgroups_by_enumeration(list(map(list, lines)), timeout)[0]  # type: ignore[no-untyped-call]
    return made[lines, timeout]


def join_grid(mesh: DeviceMesh, data_axis: str, device: torch.device, timeout: timedelta) -> MeshGroups:
    names = [data_axis, *(name for name in mesh.axis_names if name != data_axis)]
    ranks = ranks_of(mesh).transpose([mesh.axis_names.index(name) for name in names])
    place = np.argwhere(ranks == dist.get_rank())[0].tolist()
    axes = {}
    for at, (name, size) in enumerate(zip(names, ranks.shape, strict=True)):
        lines = tuple(map(tuple, np.moveaxis(ranks, at, -1).reshape(-1, size).tolist()))
        axes[name] = Axis(name, place[at], size, _own_group(lines, timeout))
    groups, layout = [axis.group for axis in axes.values()], torch.tensor(ranks.tolist(), device="cpu")
    joined = TorchMesh.from_group(groups, device.type, layout, mesh_dim_names=tuple(names))
    return MeshGroups(joined, axes, axes[data_axis], device, tuple(np.ravel(ranks[place[0]]).tolist()))


def placements_for(axes: Axes, mesh: TorchMesh) -> list[Placement]:
    """A layout has an axis for each dimension of the tensor. DTensor wants a dimension for each axis of the mesh."""
    return [Shard(axes.index(name)) if name in axes else Replicate() for name in mesh.mesh_dim_names or ()]


def sharded(whole: Tensor, mesh: TorchMesh, placements: Sequence[Placement], device: torch.device) -> DTensor:
    """A copy of this rank's part, of a tensor that every rank has. Nothing is sent."""
    part = whole.detach()
    for index, count, placement in zip(mesh.get_coordinate() or (), mesh.shape, placements, strict=True):
        if isinstance(placement, Shard):
            part = part.narrow(placement.dim, *span(part.shape[placement.dim], index, count))
    part = part.to(device, memory_format=torch.contiguous_format, copy=True)
    stride = torch.empty(whole.shape, device="meta").stride()
    return DTensor.from_local(part, mesh, placements, run_check=False, shape=whole.shape, stride=stride)


def sharded_like(whole: Tensor, like: DTensor) -> DTensor:
    return sharded(whole, like.device_mesh, like.placements, like.device)


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class _UnevenPart(torch.autograd.Function):
    """torch 2.9's `to_local` gives such a gradient the wrong strides, and autograd then makes it whole."""

    @staticmethod
    def forward(ctx: Any, weight: DTensor) -> Tensor:
        ctx.layout = weight.device_mesh, weight.placements, weight.shape, weight.stride()
        return (part := weight.to_local()).view_as(part)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> DTensor:
        mesh, placements, shape, stride = ctx.layout
        return DTensor.from_local(gradient.contiguous(), mesh, placements, shape=shape, stride=stride)


def trainable_local(weight: Tensor) -> Tensor:
    """`local`, for a weight whose gradient has to come back split as it is."""
    return _UnevenPart.apply(weight) if is_uneven(weight) else local(weight)  # type: ignore[no-untyped-call]


def is_uneven(value: object) -> bool:
    if not isinstance(value, DTensor):
        return False
    pairs = zip(value.device_mesh.shape, value.placements, strict=True)
    return any(isinstance(placement, Shard) and value.shape[placement.dim] % count for count, placement in pairs)


def whole(value: Any) -> Any:
    """A DTensor gathered, without its history. Anything else as it is."""
    return cast(DTensor, value.detach()).full_tensor() if isinstance(value, DTensor) else value


def splits_of(tensor: Tensor) -> dict[str, int]:
    """The dimension that each axis splits."""
    if not isinstance(tensor, DTensor):
        return {}
    pairs = zip(tensor.device_mesh.mesh_dim_names or (), tensor.placements, strict=True)
    return {name: placement.dim for name, placement in pairs if isinstance(placement, Shard)}
