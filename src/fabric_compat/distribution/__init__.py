"""Shard a model over a mesh of ranks. The API follows that of `keras.distribution`."""

from fabric_compat.distribution._distributions import (
    DataParallel,
    Distribution,
    FullyShard,
    ModelParallel,
    distribution,
    set_distribution,
)
from fabric_compat.distribution._job import initialize, list_devices
from fabric_compat.distribution._layout_map import LayoutMap
from fabric_compat.distribution._mesh import DeviceMesh, TensorLayout

__all__ = [
    "DataParallel",
    "DeviceMesh",
    "Distribution",
    "FullyShard",
    "LayoutMap",
    "ModelParallel",
    "TensorLayout",
    "distribution",
    "initialize",
    "list_devices",
    "set_distribution",
]
