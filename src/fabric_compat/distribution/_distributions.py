"""The distributions, and the one that is active."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np

from fabric_compat.distribution._job import list_devices, rank_and_size
from fabric_compat.distribution._layout_map import LayoutMap
from fabric_compat.distribution._mesh import DeviceMesh, TensorLayout, check_axis, ranks_of, sizes_of

if TYPE_CHECKING:
    from lightning.fabric.strategies import Strategy
    from torch.nn import Module

    from fabric_compat.distribution.planning.report import DryRun

_ACTIVE: ContextVar[Distribution | None] = ContextVar("distribution", default=None)


def distribution() -> Distribution | None:
    """The active distribution, which a `Lite` without a `strategy` takes."""
    return _ACTIVE.get()


def set_distribution(value: Distribution | None) -> None:
    """Make a distribution the active one, or none."""
    if not (value is None or isinstance(value, Distribution)):
        raise TypeError(f"`set_distribution` takes a `DataParallel`, a `ModelParallel` or None, not {value!r}.")
    _ACTIVE.set(value)


class Distribution:
    """How weights and batches are spread over a mesh. Pass one to `Lite` as its `strategy`."""

    def __init__(
        self, device_mesh: DeviceMesh, batch_dim_name: str | None = None, auto_shard_dataset: bool = True
    ) -> None:
        if not isinstance(device_mesh, DeviceMesh):
            raise ValueError(f"Expect `device_mesh` to be an instance of `DeviceMesh`, not {device_mesh!r}.")
        self._device_mesh = device_mesh
        self._batch_dim_name = device_mesh.axis_names[0] if batch_dim_name is None else batch_dim_name
        self._auto_shard_dataset = auto_shard_dataset
        check_axis(self._batch_dim_name, device_mesh, "Invalid batch_dim_name")

    @property
    def device_mesh(self) -> DeviceMesh:
        """The mesh."""
        return self._device_mesh

    @property
    def batch_dim_name(self) -> str:
        """The data axis: ranks along it get different batches, and their gradients are averaged."""
        return self._batch_dim_name

    @property
    def auto_shard_dataset(self) -> bool:
        """Whether `distribute_dataset` and `setup_dataloaders` split the data."""
        return self._auto_shard_dataset

    @property
    def process_id(self) -> int:
        """The global rank of this process."""
        return rank_and_size()[0]

    @property
    def num_processes(self) -> int:
        """The number of processes that have joined."""
        return rank_and_size()[1]

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Make this the active distribution within a block."""
        token = _ACTIVE.set(self)
        try:
            yield
        finally:
            _ACTIVE.reset(token)

    def get_data_layout(self, data_shape: Sequence[int | None]) -> TensorLayout:
        """The layout of a batch: its first dimension is split over the data axis."""
        return TensorLayout([self.batch_dim_name, *[None] * len(data_shape)][: len(data_shape)], self.device_mesh)

    def get_variable_layout(self, variable: Any, path: str | None = None) -> TensorLayout:
        """The layout of a parameter. Its own `_layout` attribute wins; without one or a rule, it is replicated."""
        own: TensorLayout | None = getattr(variable, "_layout", None)
        path = getattr(variable, "path", None) if path is None else path
        return own or self._layout_by_rule(path) or TensorLayout([None] * len(variable.shape), self.device_mesh)

    def get_tensor_layout(self, path: str) -> TensorLayout | None:
        """The layout of an activation, such as `"mlp.up_proj/output"`, if a rule gives one."""
        return self._layout_by_rule(path)

    def _layout_by_rule(self, path: str | None) -> TensorLayout | None:
        return None

    def distribute_dataset(self, dataset: Any) -> Any:
        """This process's part of a `DataLoader` or a dataset. The batch size stays that of one data shard."""
        if self.num_processes == 1 or not self.auto_shard_dataset:
            return dataset
        from fabric_compat.data.datasets import shard_data

        check_job(self.device_mesh, self.num_processes)
        return shard_data(dataset, shards_of(self)[self.process_id], sizes_of(self.device_mesh)[self.batch_dim_name])

    def as_strategy(self, **options: Any) -> Strategy:
        """A strategy for plain Fabric or `Lite`. `options` are `DDPStrategy`'s, such as `start_method` or `timeout`."""
        from fabric_compat.distribution.dtensor.strategy import MeshStrategy

        return MeshStrategy(self, **options)

    def dry_run(self, model: Module, *, optimizer_states: int = 2) -> DryRun:
        """Check the rules against a model, which may be on the meta device, and print what each rank would hold.

        `optimizer_states` is the number of values that the optimizer keeps for each trained one: 2 for Adam, 1 for SGD
        with momentum. The result has `weight_bytes`, `gradient_bytes`, `optimizer_bytes` and `total_bytes` per rank.
        """
        from fabric_compat.distribution.planning.plan import plan_for
        from fabric_compat.distribution.planning.report import dry_run_of

        print(report := dry_run_of(plan_for(model, self), self.device_mesh, optimizer_states))
        return report

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.device_mesh}, batch_dim_name={self.batch_dim_name!r})"


def shards_of(distribution: Distribution) -> tuple[int, ...]:
    """The data shard of each rank: its place along the data axis, wherever in the mesh that axis is."""
    mesh = distribution.device_mesh
    along = np.indices(mesh.shape)[mesh.axis_names.index(distribution.batch_dim_name)]
    return tuple(along.ravel()[ranks_of(mesh).ravel().argsort()].tolist())


def check_job(mesh: DeviceMesh, processes: int) -> None:
    if (places := mesh.devices.size) != processes:
        raise ValueError(
            f"{mesh} has {places} places, but the job has {processes} process(es). Make `devices` times `num_nodes` "
            f"{places}, or choose a shape whose product is {processes}."
        )


class DataParallel(Distribution):
    """Every rank has the whole model, as under DDP. With neither a mesh nor devices, it fits a job of any size."""

    def __init__(
        self, device_mesh: DeviceMesh | None = None, devices: Any = None, auto_shard_dataset: bool = True
    ) -> None:
        if device_mesh is not None and devices is not None:
            raise ValueError("`DataParallel` takes `device_mesh` or `devices`, not both.")
        self._fits_any_job = device_mesh is None and devices is None
        if device_mesh is None:
            devices = list_devices() if devices is None else devices
            device_mesh = DeviceMesh((np.size(devices),), ["batch"], devices)
        super().__init__(device_mesh, None, auto_shard_dataset)

    @property
    def device_mesh(self) -> DeviceMesh:
        """The mesh. Its first axis is the data axis."""
        if self._fits_any_job and self.num_processes not in (1, self._device_mesh.devices.size):
            self._device_mesh = DeviceMesh((self.num_processes,), ["batch"])
        return self._device_mesh

    def as_strategy(self, **options: Any) -> Strategy:
        """A `DDPStrategy` with these options."""
        from fabric_compat.distribution.dtensor.strategy import ReplicatedStrategy

        is_plain = self.device_mesh.shape[0] == self.device_mesh.devices.size
        return ReplicatedStrategy(self, **options) if is_plain else super().as_strategy(**options)


class ModelParallel(Distribution):
    """Weights are split as `layout_map` says, and the rest are replicated.

    `batch_dim_name` defaults to the mesh's first axis. A rule that matches nothing is an error unless
    `allow_unused_rules` is set, as it has to be where the rules are for several models.
    """

    def __init__(
        self,
        *,
        layout_map: LayoutMap | None = None,
        batch_dim_name: str | None = None,
        auto_shard_dataset: bool = True,
        allow_unused_rules: bool = False,
    ) -> None:
        if not isinstance(layout_map, LayoutMap) or layout_map.device_mesh is None:
            raise ValueError(f"You must specify a layout_map argument: `LayoutMap(mesh)`, not {layout_map!r}.")
        super().__init__(layout_map.device_mesh, batch_dim_name, auto_shard_dataset)
        self._layout_map, self._allow_unused_rules = layout_map, allow_unused_rules

    @property
    def layout_map(self) -> LayoutMap:
        """The rules."""
        return self._layout_map

    def _layout_by_rule(self, path: str | None) -> TensorLayout | None:
        if path is None:
            raise TypeError("A torch parameter does not know its name. Pass it as `path=`, from `named_parameters()`.")
        return self._layout_map[path]
