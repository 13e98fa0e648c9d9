"""FSDP as Fabric 1.9 had it, on the CPU too, with whole state from `state_dict()`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import filterfalse
from typing import Any

import torch
from lightning.fabric.strategies import FSDPStrategy as StockFSDP
from lightning.fabric.strategies import Strategy
from torch import Tensor
from torch.distributed.fsdp import (
    FullOptimStateDictConfig,
    FullStateDictConfig,
    FullyShardedDataParallel,
    ShardingStrategy,
    StateDictType,
)
from torch.distributed.fsdp.wrap import enable_wrap
from torch.nn import Module
from torch.optim import Optimizer

from fabric_compat.comm.forward_counter import count_forwards
from fabric_compat.comm.rank_monitor import require_all_ranks, start_heartbeat
from fabric_compat.internals.fabric_launchers import _SubprocessScriptLauncher
from fabric_compat.internals.torch_fsdp import _is_fsdp_flattened
from fabric_compat.strategies.base import MODEL_LOADING, MODEL_STATE, OPTIMIZER_STATE, ShardedStrategy
from fabric_compat.strategies.clipping import BY_NORM, check_finite_norm, register_clipping


class _Root(FullyShardedDataParallel):
    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        require_all_ranks(MODEL_STATE)
        return super().state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        require_all_ranks(MODEL_LOADING)
        return super().load_state_dict(*args, **kwargs)


class FSDPStrategy(ShardedStrategy, StockFSDP):
    checkpoint_io = Strategy.checkpoint_io
    wrapper_holds_weights = True
    copies_models = False
    _models: tuple[Module, ...] = ()

    def _configure_launcher(self) -> None:
        assert self.cluster_environment is not None
        self._launcher = _SubprocessScriptLauncher(self.cluster_environment, self.num_processes, self.num_nodes)

    def setup_environment(self) -> None:
        super().setup_environment()
        if self.root_device.type == "cpu" and self.precision.precision == "bf16-mixed":
            # Fabric's autocasts on CUDA, wherever the model is.
            vars(self.precision)["forward_context"] = partial(torch.autocast, "cpu", torch.bfloat16)
        start_heartbeat()

    def _wrapping(self) -> dict[str, Any]:
        return {
            "cpu_offload": None if self.root_device.type == "cpu" else self.cpu_offload,
            "mixed_precision": self.mixed_precision_config,
            "sharding_strategy": self.sharding_strategy,
            "device_id": self.root_device,
            **self._fsdp_kwargs,
        }

    def module_sharded_context(self) -> AbstractContextManager[Any]:
        return _wrapping_enabled(self._wrapping())

    def setup_module(self, module: Module) -> Module:
        # Fabric 2 leaves the root bare if a layer is already wrapped, and the root's own gradients then stay local.
        if not isinstance(module, FullyShardedDataParallel):
            options = self._wrapping()
            if any(isinstance(module, FullyShardedDataParallel) for module in module.modules()):
                options.pop("auto_wrap_policy", None)
            module = _Root(module, **options)
        policy = self._fsdp_kwargs.pop("auto_wrap_policy", None)
        module = super().setup_module(module)
        self._fsdp_kwargs.update({} if policy is None else {"auto_wrap_policy": policy})
        offload = self.root_device.type != "cpu"  # From the CPU to the CPU, torch crashes.
        weights, optimizer = FullStateDictConfig(offload), FullOptimStateDictConfig(offload, rank0_only=False)
        FullyShardedDataParallel.set_state_dict_type(module, StateDictType.FULL_STATE_DICT, weights, optimizer)
        self._models += (module,)
        count_forwards(module)
        if self.sharding_strategy is not ShardingStrategy.NO_SHARD:
            clip = partial(_clip_by_norm, module.process_group, self.root_device)
            register_clipping(module.parameters(), {BY_NORM: clip}, self.on_clipping_by_hand)
        return module

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        if any(optimizer.state.values()):
            raise ValueError("FSDP cannot shard state that an optimizer already has. Load it after `setup`.")
        return super().setup_optimizer(optimizer)

    def setup_module_and_optimizers(self, module: Module, optimizers: list[Optimizer], scheduler: Any = None) -> Any:
        module, optimizers, scheduler = super().setup_module_and_optimizers(module, optimizers, scheduler)
        return module, [self.setup_optimizer(optimizer) for optimizer in optimizers], scheduler

    def _model_of(self, optimizer: Optimizer) -> Module:
        weights = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        for model in self._models:
            if weights <= set(map(id, model.parameters())):
                return model
        raise ValueError("Under FSDP an optimizer's state can be saved only if its parameters are those of one model.")

    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        require_all_ranks(OPTIMIZER_STATE)
        return FullyShardedDataParallel.optim_state_dict(self._model_of(optimizer), optimizer)

    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        require_all_ranks("`optimizer.load_state_dict()`")
        model = self._model_of(optimizer)
        optimizer.load_state_dict(FullyShardedDataParallel.optim_state_dict_to_load(model, optimizer, state))


@torch.no_grad()
def _clip_by_norm(
    group: Any,
    device: torch.device,
    weights: Sequence[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """torch's own would clip each rank's shards by their own norm."""

    def norm_of(some: Iterator[Tensor]) -> Tensor:
        gradients = [grad.grad for grad in some if grad.grad is not None and grad.grad.numel()]
        return torch.nn.utils.get_total_norm(gradients, norm_type, foreach=foreach).to(device, torch.float32)

    norms = [torch.zeros((), device=device) for _ in range(group.size())]
    torch.distributed.all_gather(norms, norm_of(filter(_is_fsdp_flattened, weights)), group)
    norms.append(norm_of(filterfalse(_is_fsdp_flattened, weights)))
    total: Tensor = torch.linalg.vector_norm(torch.stack(norms), float(norm_type))
    if error_if_nonfinite:
        check_finite_norm(total)
    torch.nn.utils.clip_grads_with_norm_(weights, max_norm, total, foreach)
    return total


_is_wrapping = False


@contextmanager
def _wrapping_enabled(options: dict[str, Any]) -> Iterator[None]:
    """torch refuses to enter its context twice, and `run` is already inside it."""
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
