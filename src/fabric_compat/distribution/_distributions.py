"""`DataParallel`, `FullyShard`, `ModelParallel`, their base class, and the active distribution."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np

from fabric_compat.distribution._job import get_rank_and_size, list_devices
from fabric_compat.distribution._layout_map import LayoutMap
from fabric_compat.distribution._mesh import (
    DeviceMesh,
    TensorLayout,
    check_axis,
    check_process_count,
)
from fabric_compat.distribution._protocol import Block, list_data_shards
from fabric_compat.utils.interfaces import MakesStrategy

if TYPE_CHECKING:
    from lightning.fabric.strategies import Strategy
    from numpy.typing import ArrayLike
    from torch.nn import Module

    from fabric_compat.distribution.planning.report import DryRun

_ACTIVE: ContextVar[Distribution | None] = ContextVar("distribution", default=None)


def distribution() -> Distribution | None:
    """Return the active distribution, or `None`. A `Lite` that gets no `strategy` uses it."""
    return _ACTIVE.get()


def set_distribution(value: Distribution | None) -> None:
    """Make `value` the active distribution. `None` switches distribution off.

    Raises:
        TypeError: If `value` is not a distribution.
    """
    if not (value is None or isinstance(value, Distribution)):
        raise TypeError(
            f"`set_distribution` takes a `DataParallel`, a `ModelParallel`, a `FullyShard` or None, not {value!r}."
        )
    _ACTIVE.set(value)


class Distribution(MakesStrategy):
    """Describes how weights and batches are spread over a mesh. Pass a subclass to `Lite` as its `strategy`.

    Args:
        device_mesh: The ranks of the job.
        batch_dim_name: The data axis. The default is the mesh's first axis.
        auto_shard_dataset: Whether `distribute_dataset` and `setup_dataloaders` split the data.

    Raises:
        ValueError: If `device_mesh` is not a `DeviceMesh`, or has no axis `batch_dim_name`.
    """

    _allow_unused_rules = False
    _fits_any_job = False
    _blocks: tuple[Block, ...] | None = None
    _replicated_axis: str | None = None
    _shards_every_weight = False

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
        """The mesh over which weights and batches are spread."""
        if self._fits_any_job and self.num_processes not in (1, self._device_mesh.devices.size):
            self._device_mesh = DeviceMesh((self.num_processes,), self._device_mesh.axis_names)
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
        return get_rank_and_size()[0]

    @property
    def num_processes(self) -> int:
        """The number of processes that have joined."""
        return get_rank_and_size()[1]

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Make this the active distribution within a block."""
        token = _ACTIVE.set(self)
        try:
            yield
        finally:
            _ACTIVE.reset(token)

    def get_data_layout(self, data_shape: Sequence[int | None]) -> TensorLayout:
        """Return the layout of a batch of this shape, whose first dimension is sharded over the data axis."""
        return TensorLayout([self.batch_dim_name, *[None] * len(data_shape)][: len(data_shape)], self.device_mesh)

    def get_variable_layout(self, variable: Any, path: str | None = None) -> TensorLayout:
        """Return the layout of a parameter: its own `_layout` attribute, else that of a rule, else a replicated one.

        Args:
            variable: The parameter.
            path: Its name in `named_parameters()`. `ModelParallel` needs it to find the rule.
        """
        own: TensorLayout | None = getattr(variable, "_layout", None)
        path = getattr(variable, "path", None) if path is None else path
        return own or self._find_layout(path) or TensorLayout([None] * len(variable.shape), self.device_mesh)

    def get_tensor_layout(self, path: str) -> TensorLayout | None:
        """Return the layout that a rule gives an activation such as `"mlp.up_proj/output"`, or `None`."""
        return self._find_layout(path)

    def _find_layout(self, path: str | None) -> TensorLayout | None:
        return None

    def _get_rules(self) -> dict[str, TensorLayout]:
        return {}

    def distribute_dataset(self, dataset: object) -> Any:
        """Return this process's shard of a `DataLoader` or a dataset. The batch size stays that of one data shard.

        Raises:
            ValueError: If the job has another number of processes than the mesh.
        """
        if self.num_processes == 1 or not self.auto_shard_dataset:
            return dataset
        from fabric_compat.data.datasets import shard_data

        check_process_count(self.device_mesh, self.num_processes)
        shards = list_data_shards(self)
        return shard_data(dataset, shards[self.process_id], max(shards) + 1)

    def as_strategy(self, **options: object) -> Strategy:
        """Return a strategy for plain Fabric or `Lite`.

        Args:
            options: Arguments of `DDPStrategy`, such as `start_method` or `timeout`.
        """
        from fabric_compat.distribution.dtensor.strategy import MeshStrategy

        return MeshStrategy(self, **options)

    def dry_run(self, model: Module, *, optimizer_states: int = 2) -> DryRun:
        """Check the rules against a model, and print what each rank would hold. No process is started.

        Args:
            model: The model, which may be on the meta device.
            optimizer_states: How many values the optimizer keeps for each trained value: 2 for Adam, 1 for SGD with
                momentum.

        Returns:
            An object with `weight_bytes`, `gradient_bytes`, `optimizer_bytes` and `total_bytes`, all per rank.

        Raises:
            ValueError: If a rule does not fit the model.
        """
        from fabric_compat.distribution.planning.plan import plan_sharding
        from fabric_compat.distribution.planning.report import make_dry_run

        print(report := make_dry_run(plan_sharding(model, self), self.device_mesh, optimizer_states))
        return report

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.device_mesh}, batch_dim_name={self.batch_dim_name!r})"


class DataParallel(Distribution):
    """Gives every rank the full model and its own batches, as DDP does.

    Args:
        device_mesh: A mesh, whose first axis is the data axis.
        devices: The devices of a mesh with one axis. With neither argument, the distribution fits a job of any size.
        auto_shard_dataset: Whether `distribute_dataset` and `setup_dataloaders` split the data.

    Raises:
        ValueError: If both `device_mesh` and `devices` are given.
    """

    def __init__(
        self, device_mesh: DeviceMesh | None = None, devices: ArrayLike | None = None, auto_shard_dataset: bool = True
    ) -> None:
        if device_mesh is not None and devices is not None:
            raise ValueError("`DataParallel` takes `device_mesh` or `devices`, not both.")
        self._fits_any_job = device_mesh is None and devices is None
        if device_mesh is None:
            devices = list_devices() if devices is None else devices
            device_mesh = DeviceMesh((np.size(devices),), ["batch"], devices)
        super().__init__(device_mesh, None, auto_shard_dataset)

    def as_strategy(self, **options: object) -> Strategy:
        """Return a `DDPStrategy` with these options."""
        from fabric_compat.distribution.dtensor.strategy import ReplicatedStrategy

        is_plain = self.device_mesh.shape[0] == self.device_mesh.devices.size
        return ReplicatedStrategy(self, **options) if is_plain else super().as_strategy(**options)


class FullyShard(Distribution):
    """Shards every weight of any model over the data axis, and gathers one block at a time, as FSDP does.

    Args:
        device_mesh: A mesh with one axis, or two with `replicated_axis`. Without it, a job of any size fits.
        blocks: The modules whose weights are gathered together, as classes, names of classes, or patterns such as
            `"layers.*"` for names from `named_modules()`. By default they are the blocks that a transformers model
            names, or else the members of each outermost `ModuleList`. All other weights are gathered with the model.
        replicated_axis: For hybrid sharding, the axis along which the shards are repeated. Every rank still gets its
            own batches.
        auto_shard_dataset: Whether `distribute_dataset` and `setup_dataloaders` split the data.

    Raises:
        ValueError: If the mesh has another axis besides the data axis and `replicated_axis`.

    Example:
        >>> from fabric_compat.distribution import DeviceMesh, FullyShard
        >>> FullyShard(DeviceMesh((4, 8), ["machine", "gpu"]), replicated_axis="machine").batch_dim_name
        'gpu'
    """

    _shards_every_weight = True

    def __init__(
        self,
        device_mesh: DeviceMesh | None = None,
        *,
        blocks: Sequence[Block] | None = None,
        replicated_axis: str | None = None,
        auto_shard_dataset: bool = True,
    ) -> None:
        self._fits_any_job = device_mesh is None
        mesh = DeviceMesh((len(list_devices()),), ["data"]) if device_mesh is None else device_mesh
        super().__init__(mesh, None, auto_shard_dataset)
        if device_mesh is not None and replicated_axis is not None:
            check_axis(replicated_axis, mesh, "Invalid replicated_axis")
        sharded = [name for name in mesh.axis_names if name != replicated_axis]
        if len(sharded) != 1 or (device_mesh is None and replicated_axis is not None):
            raise ValueError(
                f"`FullyShard` needs one axis to shard over, but got {device_mesh} and {replicated_axis=}. For hybrid "
                'sharding, write `FullyShard(DeviceMesh((2, 8), ["replica", "data"]), replicated_axis="replica")`. '
                "For a model axis, use `ModelParallel`."
            )
        self._batch_dim_name, self._replicated_axis, self._blocks = sharded[0], replicated_axis, _parse_blocks(blocks)


def _parse_blocks(blocks: object) -> tuple[Block, ...] | None:
    if blocks is None:
        return None
    if not isinstance(blocks, (list, tuple, set)) or not all(isinstance(block, (type, str)) for block in blocks):
        raise TypeError(f'blocks is a list of module classes or names, as in `blocks=["layers.*"]`, not {blocks!r}.')
    return tuple(blocks)


class ModelParallel(Distribution):
    """Shards the weights that `layout_map` names, and replicates the others.

    Args:
        layout_map: The rules, with their mesh.
        batch_dim_name: The data axis. The default is the mesh's first axis.
        auto_shard_dataset: Whether `distribute_dataset` and `setup_dataloaders` split the data.
        allow_unused_rules: Accept a rule that matches nothing. Set this if the rules are for several models.
        blocks: The modules whose weights are gathered together over the data axis, as for `FullyShard`.

    Raises:
        ValueError: If `layout_map` is missing or has no mesh.

    Example:
        >>> from fabric_compat.distribution import DeviceMesh, LayoutMap, ModelParallel
        >>> layouts = LayoutMap(DeviceMesh((2, 4), ["data", "model"]))
        >>> layouts["up_proj.weight"] = ("model", None)
        >>> ModelParallel(layout_map=layouts).batch_dim_name
        'data'
    """

    def __init__(
        self,
        *,
        layout_map: LayoutMap | None = None,
        batch_dim_name: str | None = None,
        auto_shard_dataset: bool = True,
        allow_unused_rules: bool = False,
        blocks: Sequence[Block] | None = None,
    ) -> None:
        if not isinstance(layout_map, LayoutMap) or layout_map.device_mesh is None:
            raise ValueError(f"You must specify a layout_map argument: `LayoutMap(mesh)`, not {layout_map!r}.")
        super().__init__(layout_map.device_mesh, batch_dim_name, auto_shard_dataset)
        self._layout_map, self._allow_unused_rules = layout_map, allow_unused_rules
        self._blocks = _parse_blocks(blocks)

    @property
    def layout_map(self) -> LayoutMap:
        """The rules that give weights their layouts."""
        return self._layout_map

    def _find_layout(self, path: str | None) -> TensorLayout | None:
        if path is None:
            raise TypeError("A torch parameter does not know its name. Pass it as `path=`, from `named_parameters()`.")
        return self._layout_map[path]

    def _get_rules(self) -> dict[str, TensorLayout]:
        return dict(self._layout_map.items())
