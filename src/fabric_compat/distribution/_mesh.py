"""Meshes and layouts, as plain data that needs no process group."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from fabric_compat.distribution._job import name_devices
from fabric_compat.utils.suggest import suggest_choice

Axes = tuple[str | None, ...]


class DeviceMesh:
    """The ranks of a job, arranged along named axes.

    Args:
        shape: The number of ranks along each axis.
        axis_names: A name for each axis.
        devices: Names such as `"gpu:3"`, whose number is the global rank. By default the ranks are in order, so that
            neighbours share the last axis.

    Raises:
        ValueError: If the three arguments do not agree in size, or two axes have the same name.

    Example:
        >>> from fabric_compat.distribution import DeviceMesh
        >>> DeviceMesh((2, 4), ["data", "model"]).devices.size
        8
    """

    def __init__(self, shape: Sequence[int], axis_names: Sequence[str], devices: object = None) -> None:
        given = f"Got shape={shape!r} and axis_names={axis_names!r}."
        if (isinstance(axis_names, str) and axis_names) or isinstance(shape, Integral):
            raise TypeError(f'Shape and axis_names are sequences, as in `DeviceMesh((4,), ["data"])`. {given}')
        if shape is None or axis_names is None or len(shape) == 0 or len(axis_names) == 0:
            raise ValueError(f"Shape and axis_names cannot be empty. {given}")
        if len(shape) != len(axis_names):
            raise ValueError(f"Shape and axis_names should have same size. {given}")
        if not all(isinstance(size, Integral) and size > 0 for size in shape):
            raise ValueError(f"Each size in a mesh's shape is a whole number of 1 or more. {given}")
        if len(set(axis_names)) < len(axis_names) or not all(isinstance(name, str) for name in axis_names):
            raise ValueError(f"Each axis needs a name of its own. {given}")
        listed = np.array(name_devices(math.prod(shape)) if devices is None else devices)
        if listed.size != math.prod(shape):
            raise ValueError(
                f"Shape does not match the number of devices: {tuple(shape)} has {math.prod(shape)} places "
                f"for {listed.size} devices."
            )
        self._shape = tuple(map(int, shape))
        self._axis_names = list(axis_names)
        self._devices: NDArray[np.generic] = listed.reshape(self._shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of ranks along each axis."""
        return self._shape

    @property
    def axis_names(self) -> list[str]:
        """The name of each axis."""
        return list(self._axis_names)

    @property
    def devices(self) -> NDArray[np.generic]:
        """The devices, in an array of the mesh's shape."""
        return self._devices

    def __repr__(self) -> str:
        return f"DeviceMesh({self._shape}, {self._axis_names})"


def get_axis_sizes(mesh: DeviceMesh) -> dict[str, int]:
    return dict(zip(mesh.axis_names, mesh.shape, strict=True))


def list_ranks(mesh: DeviceMesh) -> NDArray[np.int64]:
    """Return the global ranks, in an array of the mesh's shape."""
    numbers = [re.search(r"\d+$", str(device)) for device in mesh.devices.flat]
    ranks = np.array([int(number[0]) if number else -1 for number in numbers]).reshape(mesh.shape)
    # torch orders the members of a group by rank, whatever the mesh says.
    rises = all((np.diff(ranks, axis=axis) > 0).all() for axis in range(ranks.ndim))
    if sorted(ranks.flat) != list(range(ranks.size)) or not rises:
        raise ValueError(
            f"The devices of {mesh} are {mesh.devices.tolist()}, but they have to be numbered as the ranks 0 to "
            f"{ranks.size - 1}, rising along each axis. Leave `devices` out, and choose GPUs with `Lite(devices=...)`."
        )
    return ranks


def check_process_count(mesh: DeviceMesh, processes: int) -> None:
    if (places := mesh.devices.size) != processes:
        raise ValueError(
            f"{mesh} has {places} places, but the job has {processes} process(es). Make `devices` times `num_nodes` "
            f"{places}, or choose a shape whose product is {processes}."
        )


def check_axis(name: object, mesh: DeviceMesh, what: str) -> None:
    if name not in mesh.axis_names:
        raise ValueError(f"{what}: {name!r} is no axis of {mesh}. {suggest_choice(name, mesh.axis_names)}")


class TensorLayout:
    """Says how a tensor is sharded over a mesh.

    Args:
        axes: For each dimension of the tensor as torch stores it, the mesh axis that shards it, or `None`.
        device_mesh: The mesh. It may also be assigned later, or left to a `LayoutMap`.

    Raises:
        ValueError: If the mesh lacks one of the axes.
    """

    def __init__(self, axes: Sequence[str | None], device_mesh: DeviceMesh | None = None) -> None:
        if isinstance(axes, str):
            raise TypeError(f"A layout has one entry for each dimension. Write ({axes!r},), not {axes!r}.")
        self._axes = tuple(axes)
        self._device_mesh: DeviceMesh | None = None
        if device_mesh is not None:
            self.device_mesh = device_mesh

    @property
    def axes(self) -> Axes:
        """An axis or `None` for each dimension."""
        return self._axes

    @property
    def device_mesh(self) -> DeviceMesh | None:
        """The mesh that has those axes. It can be assigned once."""
        return self._device_mesh

    @device_mesh.setter
    def device_mesh(self, mesh: DeviceMesh) -> None:
        if self._device_mesh is not None:
            raise ValueError(f"Cannot override device mesh value: {self} is on {self._device_mesh}. Make a new layout.")
        for axis in self._axes:
            if axis is not None:
                check_axis(axis, mesh, f"Invalid axis names for Layout {self._axes}")
        self._device_mesh = mesh

    def __repr__(self) -> str:
        return f"TensorLayout({self._axes})"
