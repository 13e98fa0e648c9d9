"""FSDP as in Fabric 1.9. It also runs on the CPU, and `state_dict()` returns the full state."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import filterfalse
from typing import Any

import torch
from lightning.fabric.strategies import FSDPStrategy as StockFSDP
from lightning.fabric.strategies import Strategy
from torch import Tensor
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    ShardingStrategy,
)
from torch.distributed.fsdp.wrap import enable_wrap
from torch.nn import Module
from torch.optim import Optimizer

from fabric_compat.comm.all_ranks import require_all_ranks
from fabric_compat.comm.forward_counter import count_forwards
from fabric_compat.comm.rank_monitor import start_heartbeat
from fabric_compat.internals.fabric_launchers import _SubprocessScriptLauncher
from fabric_compat.internals.torch_fsdp import _is_fsdp_flattened
from fabric_compat.strategies.base import MODEL_LOADING, MODEL_STATE, OPTIMIZER_STATE, ShardedStrategy
from fabric_compat.strategies.clipping import BY_NORM, clip_by_norm, register_clipping
from fabric_compat.strategies.deferred.materializing import materialize_layer
from fabric_compat.strategies.deferred.recipes import forget_recipes
from fabric_compat.strategies.deferred.recording import record_construction
from fabric_compat.strategies.fsdp_state import gather_optimizer_state, make_full_state_settings, shard_optimizer_state
from fabric_compat.strategies.hugging_face import refuse_merging, save_through_wrapper, wrap_adapter_methods
from fabric_compat.strategies.parameters import list_parameters
from fabric_compat.utils.types import Kwargs, StateDict


class _Root(FullyShardedDataParallel):
    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        require_all_ranks(MODEL_STATE)
        return super().state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        require_all_ranks(MODEL_LOADING)
        result = super().load_state_dict(*args, **kwargs)
        if self.sharding_strategy is ShardingStrategy.NO_SHARD and self.cpu_offload.offload_params:
            # Before the first forward pass, torch loads into memory that it then replaces by an earlier, pinned copy.
            with FullyShardedDataParallel.summon_full_params(self, writeback=True):
                pass
        return result


class FSDPStrategy(ShardedStrategy, StockFSDP):
    checkpoint_io = Strategy.checkpoint_io
    wrapper_holds_weights = True
    copies_models = False
    materializes_models = True
    _models: tuple[Module, ...] = ()

    def _configure_launcher(self) -> None:
        assert self.cluster_environment is not None
        self._launcher = _SubprocessScriptLauncher(self.cluster_environment, self.num_processes, self.num_nodes)

    def setup_environment(self) -> None:
        super().setup_environment()
        if self.root_device.type == "cpu" and self.precision.precision == "bf16-mixed":
            # Fabric's plugin autocasts for CUDA, wherever the model is.
            vars(self.precision)["forward_context"] = partial(torch.autocast, "cpu", torch.bfloat16)
        start_heartbeat()

    def _get_wrap_options(self) -> Kwargs:
        return {
            "cpu_offload": None if self.root_device.type == "cpu" else self.cpu_offload,
            "mixed_precision": self.mixed_precision_config,
            "sharding_strategy": self.sharding_strategy,
            "device_id": self.root_device,
            "param_init_fn": partial(materialize_layer, device=self.root_device, is_strict=False),
            **self._fsdp_kwargs,
        }

    def module_sharded_context(self) -> AbstractContextManager[object]:
        return _enable_wrap_once(self._get_wrap_options())

    def module_init_context(self, empty_init: bool | None = None) -> AbstractContextManager[object]:
        if not empty_init or "param_init_fn" in self._fsdp_kwargs:
            return super().module_init_context(empty_init)
        stack = ExitStack()
        stack.enter_context(super().module_init_context(False))
        stack.enter_context(record_construction(self.root_device))
        return stack

    def setup_module(self, module: Module) -> Module:
        # Fabric 2 does not wrap the root if a layer is already wrapped, and the root's gradients are then not averaged.
        if not isinstance(module, FullyShardedDataParallel):
            options = self._get_wrap_options()
            if any(isinstance(layer, FullyShardedDataParallel) for layer in module.modules()):
                options.pop("auto_wrap_policy", None)
            module = _Root(module, **options)
        policy = self._fsdp_kwargs.pop("auto_wrap_policy", None)
        module = super().setup_module(module)
        self._fsdp_kwargs.update({} if policy is None else {"auto_wrap_policy": policy})
        FullyShardedDataParallel.set_state_dict_type(module, *make_full_state_settings(self.root_device.type))
        self._models += (module,)
        count_forwards(module)
        forget_recipes(module)
        save_through_wrapper(module.get_submodule("_fsdp_wrapped_module"), module)
        wrap_adapter_methods(module, refuse_merging)
        if self.sharding_strategy is not ShardingStrategy.NO_SHARD:
            group: Any = module.process_group
            clip = partial(clip_by_norm, total_norm=partial(_compute_total_norm, group, self.root_device))
            register_clipping(module.parameters(), {BY_NORM: clip}, self.on_clipping_by_hand)
        return module

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        if any(optimizer.state.values()):
            raise ValueError("FSDP cannot shard state that an optimizer already has. Load it after `setup`.")
        return super().setup_optimizer(optimizer)

    def setup_module_and_optimizers(self, module: Module, optimizers: list[Optimizer], scheduler: Any = None) -> Any:
        module, optimizers, scheduler = super().setup_module_and_optimizers(module, optimizers, scheduler)
        return module, [self.setup_optimizer(optimizer) for optimizer in optimizers], scheduler

    def find_model(self, optimizer: Optimizer) -> Module:
        weights = set(map(id, list_parameters(optimizer)))
        for model in self._models:
            if weights <= set(map(id, model.parameters())):
                return model
        raise ValueError("Under FSDP an optimizer's state can be saved only if its parameters are those of one model.")

    def get_optimizer_state(self, optimizer: Optimizer) -> StateDict:
        require_all_ranks(OPTIMIZER_STATE)
        return gather_optimizer_state(self.find_model(optimizer), optimizer)

    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, object]) -> None:
        require_all_ranks("`optimizer.load_state_dict()`")
        model = self.find_model(optimizer)
        optimizer.load_state_dict(shard_optimizer_state(model, optimizer, state))


def _compute_total_norm(
    group: torch.distributed.ProcessGroup,
    device: torch.device,
    weights: Sequence[Tensor],
    norm_type: float,
    foreach: bool | None,
) -> Tensor:
    """Return the norm of the full gradients. torch's own function would clip each rank's shards by their own norm."""

    def compute_norm(params: Iterator[Tensor]) -> Tensor:
        gradients = [param.grad for param in params if param.grad is not None and param.grad.numel()]
        return torch.nn.utils.get_total_norm(gradients, norm_type, foreach=foreach).to(device, torch.float32)

    norms = [torch.zeros((), device=device) for _ in range(group.size())]
    torch.distributed.all_gather(norms, compute_norm(filter(_is_fsdp_flattened, weights)), group)
    norms.append(compute_norm(filterfalse(_is_fsdp_flattened, weights)))
    total: Tensor = torch.linalg.vector_norm(torch.stack(norms), float(norm_type))
    return total


_is_wrapping = False


@contextmanager
def _enable_wrap_once(options: dict[str, object]) -> Iterator[None]:
    """Enter torch's `enable_wrap`, unless `run` already has. torch does not allow it to nest."""
    global _is_wrapping
    if _is_wrapping:
        yield
        return
    _is_wrapping = True
    try:
        with enable_wrap(wrapper_cls=FullyShardedDataParallel, **options):
            yield
    finally:
        _is_wrapping = False
