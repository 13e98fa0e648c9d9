"""What planning and the strategies read from a distribution. `Distribution` imports both, so they cannot import it."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from fabric_compat.distribution._mesh import DeviceMesh, TensorLayout, list_ranks

# A module class, the name of one, or a pattern for names from `named_modules()`.
Block = type | str


class DistributionLike(Protocol):
    _allow_unused_rules: bool
    _fits_any_job: bool
    _blocks: tuple[Block, ...] | None
    _replicated_axis: str | None
    _shards_every_weight: bool

    @property
    def device_mesh(self) -> DeviceMesh: ...
    @property
    def batch_dim_name(self) -> str: ...
    @property
    def auto_shard_dataset(self) -> bool: ...
    @property
    def num_processes(self) -> int: ...
    def get_variable_layout(self, variable: object, path: str | None = None) -> TensorLayout: ...
    def _get_rules(self) -> dict[str, TensorLayout]: ...


def list_data_shards(distribution: DistributionLike) -> tuple[int, ...]:
    """Return the data shard of each rank, which is the rank's index along the data axis."""
    mesh = distribution.device_mesh
    if distribution._replicated_axis is not None:
        return tuple(range(mesh.devices.size))
    along = np.indices(mesh.shape)[mesh.axis_names.index(distribution.batch_dim_name)]
    return tuple(along.ravel()[list_ranks(mesh).ravel().argsort()].tolist())
