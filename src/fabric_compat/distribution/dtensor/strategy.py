"""The Fabric strategies that distributions turn into."""

from __future__ import annotations

from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import torch
from lightning.fabric.strategies import DDPStrategy
from torch.nn import Module
from torch.optim import Optimizer

from fabric_compat.comm.data_axis import DataAxis, set_mesh_data_axis
from fabric_compat.comm.rank_monitor import start_heartbeat
from fabric_compat.distribution._mesh import check_process_count, list_ranks
from fabric_compat.distribution._protocol import DistributionLike, list_data_shards
from fabric_compat.distribution.dtensor.groups import MeshGroups, create_mesh_groups
from fabric_compat.distribution.dtensor.model import ForwardHooks, MeshModel, check_not_sharded, shard_model
from fabric_compat.distribution.dtensor.optimizers import MeshScaler, rebind
from fabric_compat.distribution.dtensor.randomness import share_generators
from fabric_compat.distribution.dtensor.reductions import assume_all_ranks
from fabric_compat.distribution.planning.plan import plan_sharding
from fabric_compat.internals.fabric_launchers import _IS_INTERACTIVE
from fabric_compat.internals.fabric_strategies import _BackwardSyncControl, get_collective_timeout
from fabric_compat.strategies.averaged_model import allow_averaging
from fabric_compat.strategies.base import AUTOCAST_DTYPES, ShardedStrategy
from fabric_compat.strategies.deferred.recording import record_construction
from fabric_compat.utils.classes import combine_classes
from fabric_compat.utils.interfaces import NeedsProcessCount
from fabric_compat.utils.types import StateDict

if TYPE_CHECKING:
    from lightning.fabric.utilities.types import Optimizable


class _DistributionStrategy(NeedsProcessCount, DDPStrategy):
    def __init__(self, distribution: DistributionLike, **options: Any) -> None:
        super().__init__(**{"start_method": "fork" if _IS_INTERACTIVE else "popen", **options})
        self.distribution = distribution

    @property
    def required_processes(self) -> int | None:
        if self.distribution._fits_any_job and self.distribution.num_processes == 1:
            return None
        return int(self.distribution.device_mesh.devices.size)

    def _configure_launcher(self) -> None:
        """Check the size of the job. Fabric's constructor calls this last, and only then is the size known."""
        if self.required_processes is not None:
            check_process_count(self.distribution.device_mesh, self.num_nodes * self.num_processes)
        super()._configure_launcher()

    @property
    def distributed_sampler_kwargs(self) -> Any:
        return super().distributed_sampler_kwargs if self.distribution.auto_shard_dataset else None


class ReplicatedStrategy(_DistributionStrategy):
    def setup_module(self, module: Module) -> Any:
        for name, weight in module.named_parameters():
            if any(self.distribution.get_variable_layout(weight, path=name).axes):
                raise ValueError(f"{name} has a layout of its own, but DDP splits nothing. Use `ModelParallel`.")
        return super().setup_module(module)


class _SyncControl(_BackwardSyncControl):
    def no_backward_sync(self, module: Any, enabled: bool) -> AbstractContextManager[object]:
        return module.no_sync() if enabled else nullcontext()


class MeshStrategy(ShardedStrategy, _DistributionStrategy):
    """Uses DDP's ways of launching and communicating, but not its wrapper."""

    copies_models = False
    moves_models = True
    materializes_models = True
    _groups: MeshGroups | None = None

    def __init__(self, distribution: DistributionLike, **options: Any) -> None:
        super().__init__(distribution, **options)
        if self._ddp_kwargs:
            raise TypeError(f"{', '.join(self._ddp_kwargs)} would go to torch's DDP, which a mesh does not use.")
        list_ranks(distribution.device_mesh)
        self._backward_sync_control = _SyncControl()
        self._used_rules: set[object] = set()

    @property
    def groups(self) -> MeshGroups:
        if self._groups is None:
            raise RuntimeError("The processes of the mesh have not started. Make this call inside `run`.")
        return self._groups

    @cached_property
    def data_axis(self) -> DataAxis:
        axis = self.groups.batch
        return DataAxis(axis.index, axis.size, axis.group, list_data_shards(self.distribution))

    @property
    def data_shards(self) -> tuple[int, ...]:
        """The data shard of each rank. It is known before the ranks have joined."""
        return tuple(range(self.world_size)) if self.distribution._fits_any_job else list_data_shards(self.distribution)

    @property
    def distributed_sampler_kwargs(self) -> Any:
        shards = self.data_shards
        arguments = {"num_replicas": max(shards) + 1, "rank": shards[self.global_rank]}
        return arguments if self.distribution.auto_shard_dataset else None

    def setup_environment(self) -> None:
        super().setup_environment()
        if self._groups is None:
            mesh, data_axis = self.distribution.device_mesh, self.distribution.batch_dim_name
            replicated_axis, timeout = self.distribution._replicated_axis, get_collective_timeout(self)
            check_process_count(mesh, torch.distributed.get_world_size())
            self._groups = create_mesh_groups(mesh, data_axis, replicated_axis, self.root_device, timeout)
            self._models: WeakSet[ForwardHooks] = WeakSet()
        share_generators(self._groups)
        set_mesh_data_axis(self.data_axis)
        start_heartbeat()

    def module_init_context(self, empty_init: bool | None = None) -> AbstractContextManager[object]:
        if not empty_init:
            return super().module_init_context(empty_init)
        stack = ExitStack()
        stack.enter_context(self.precision.module_init_context())
        stack.enter_context(record_construction(self.root_device))
        return stack

    def module_to_device(self, module: Module) -> None:
        if not any(param.is_meta for param in module.parameters()):
            super().module_to_device(module)

    def setup_module(self, module: Module) -> Any:
        check_not_sharded(module)
        plan = plan_sharding(module, self.distribution, self._used_rules)
        self._used_rules |= plan.used_rules
        dtype = AUTOCAST_DTYPES.get(self.precision.precision) if self.distribution._shards_every_weight else None
        self._models.add(hooks := shard_model(module, plan, self.groups, dtype))
        allow_averaging(module)
        return MeshModel(module, hooks)

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        if isinstance(optimizer, torch.optim.LBFGS) and any(model.is_sharded for model in self._models):
            raise TypeError("LBFGS joins all weights into one vector, which shards cannot be. Use `DataParallel`.")
        rebind(optimizer)
        scaler: object = getattr(self.precision, "scaler", None)
        if isinstance(scaler, torch.amp.GradScaler) and not isinstance(scaler, MeshScaler):
            own: type = type(scaler)
            scaler.__class__ = MeshScaler if own is torch.amp.GradScaler else combine_classes(MeshScaler, own)
        return optimizer

    def backward(self, tensor: torch.Tensor, module: Module | None, *args: Any, **kwargs: Any) -> None:
        with assume_all_ranks():
            super().backward(tensor, module, *args, **kwargs)

    def optimizer_step(self, optimizer: Optimizable, **kwargs: object) -> object:
        for model in self._models:
            model.reshard()
        with assume_all_ranks():
            return super().optimizer_step(optimizer, **kwargs)

    def get_module_state_dict(self, module: Module) -> dict[str, object]:
        return super().get_module_state_dict(module.module if isinstance(module, MeshModel) else module)

    def load_module_state_dict(self, module: Module, state_dict: StateDict, strict: bool = True) -> None:
        super().load_module_state_dict(module.module if isinstance(module, MeshModel) else module, state_dict, strict)
