"""The strategy. The program keeps its own optimizer, and the calls on that are routed to the engine."""

from __future__ import annotations

import argparse
import os
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from lightning.fabric.plugins import DeepSpeedPrecision
from lightning.fabric.strategies import DDPStrategy
from lightning.fabric.strategies import DeepSpeedStrategy as StockDeepSpeed
from lightning.fabric.utilities.seed import reset_seed
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from fabric_compat.engines._clipping import BY_NORM, BY_VALUE, stand_in
from fabric_compat.engines._private import refuse_skipped_devices
from fabric_compat.engines._roll_call import attend, roll_call
from fabric_compat.engines._sharding import OPTIMIZER_STATE, ShardsState
from fabric_compat.engines.zero import _gradients, _weights
from fabric_compat.engines.zero._config import completed, for_frozen_model, read_config
from fabric_compat.engines.zero._masters import follow_weights
from fabric_compat.engines.zero._state import Layout, load_whole_state, whole_state


@dataclass
class _Trained:
    engine: Any
    layout: Layout
    # The sum of torch's counts of in-place changes to the weights. DeepSpeed's own changes do not count.
    version: int | None = None

    def follow_weights(self) -> None:
        version = sum(weight._version for _, weights in self.layout for weight in weights)
        if version != self.version and self.engine.optimizer is not self.engine.basic_optimizer:
            follow_weights(self.engine)
        self.version = version


class DeepSpeedStrategy(ShardsState, StockDeepSpeed):
    _trained: tuple[_Trained, ...] = ()

    def _load_config(self, config: Any) -> dict[str, Any] | None:
        config = os.environ.get(self.DEEPSPEED_ENV_VAR) if config is None else config
        return None if config is None else read_config(config)

    def setup_environment(self) -> None:
        if not isinstance(self.precision, DeepSpeedPrecision):
            raise TypeError(
                f"DeepSpeed does its own mixed precision and cannot use {type(self.precision).__name__}. "
                "Pass `precision=` instead."
            )
        DDPStrategy.setup_environment(self)  # Fabric's own refuses the CPU.

    def _setup_distributed(self) -> None:
        import deepspeed

        hardware, theirs = self.root_device.type, deepspeed.get_accelerator().device_name()
        if hardware != theirs:
            raise RuntimeError(f"DeepSpeed was imported for {theirs}, not {hardware}. Set DS_ACCELERATOR={hardware}.")
        if hardware == "cpu":
            # Only inference uses it, and compiling it takes minutes.
            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        else:
            refuse_skipped_devices(self.parallel_devices or [])
        reset_seed()
        DDPStrategy._setup_distributed(self)
        self._init_deepspeed_distributed()
        if not self._config_initialized:
            self.config = completed(self.config or {}, self.world_size)
            self._format_config()
            self._config_initialized = True
        if self.zero_stage_3:
            _weights.gather_for_state_dicts()
        attend()

    def _engine_for(self, module: Module, optimizer: Optimizer | None, config: Any) -> Any:
        import deepspeed

        trained = [weight for weight in module.parameters() if weight.requires_grad]
        arguments = argparse.Namespace(device_rank=self.root_device.index or 0)
        engine, *_ = deepspeed.initialize(
            arguments, module, optimizer, trained, config=config, dist_init_required=False
        )
        _weights.ENGINES.add(engine)
        return engine

    def setup_module(self, module: Module) -> Any:
        assert self.config is not None
        trains_itself = "optimizer" in self.config and any(weight.requires_grad for weight in module.parameters())
        config = self.config if trains_itself else for_frozen_model(self.config, is_stage_3=self.zero_stage_3)
        engine = self._engine_for(module, None, config)
        if not trains_itself:
            # A loss may pass through it, and stage 3 would then prepare an optimizer that is not there.
            engine._backward_prologue = lambda: None
        if trains_itself or not self._trained:
            self._deepspeed_engine = engine
        return engine

    def setup_module_and_optimizers(self, module: Module, optimizers: list[Optimizer], scheduler: Any = None) -> Any:
        """The scheduler stays with the program, which steps it as under any other strategy."""
        if len(optimizers) != 1:
            raise ValueError(f"DeepSpeed takes one optimizer for each model, not {len(optimizers)}.")
        (optimizer,) = optimizers
        if isinstance(optimizer, torch.optim.LBFGS):
            raise TypeError('DeepSpeed cannot step LBFGS. Pass strategy="ddp".')
        loaded = optimizer.state_dict() if any(optimizer.state.values()) else None
        layout = [(group, list(group["params"])) for group in optimizer.param_groups]
        optimizer.state.clear()
        self._deepspeed_engine = engine = self._engine_for(module, optimizer, self.config)
        self._set_deepspeed_activation_checkpointing()
        self._trained += (_Trained(engine, layout),)
        weights = self._weights_of(optimizer)
        _gradients.OWNERS.update(dict.fromkeys(weights, weakref.ref(engine)))
        ours: Any = {BY_NORM: _gradients.clip_by_norm, BY_VALUE: _gradients.clip_by_value}
        stand_in(weights, ours, self.on_clipping_by_hand)
        if loaded is not None:
            self.load_optimizer_state(optimizer, loaded)
        return engine, [optimizer], scheduler

    def _find(self, part: object) -> _Trained | None:
        return next(
            (each for each in self._trained if part is each.engine or part is each.engine.basic_optimizer), None
        )

    def trains(self, engine: Any) -> bool:
        return self._find(engine) is not None or engine.optimizer_name() is not None

    def _of(self, optimizer: object) -> _Trained:
        if (trained := self._find(optimizer)) is None:
            raise ValueError("Under DeepSpeed an optimizer has to be set up with its model: `setup(model, optimizer)`.")
        return trained

    def backward(self, tensor: Tensor, module: Module | None, *args: Any, **kwargs: Any) -> None:
        # A loss may pass through other models on its way, and some of their engines refuse what they did not start.
        others = [each for each in _weights.ENGINES if each is not module and not each._support_torch_style_backward]
        for engine in others:
            engine._running_engine_backward = True
        try:
            super().backward(tensor, module, *args, **kwargs)
        finally:
            for engine in others:
                engine._running_engine_backward = False

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        closure = kwargs.pop("closure", None)
        loss = None if closure is None else closure()
        trained = self._of(optimizer)
        trained.follow_weights()
        trained.engine.step(**kwargs)
        return loss

    def zero_gradients(self, owner: Optimizer | Module) -> bool:
        trained = self._find(owner)
        # While the engine accumulates, the program goes on calling `zero_grad` for every batch.
        if trained is not None and trained.engine.micro_steps % trained.engine.gradient_accumulation_steps() == 0:
            _gradients.discard(trained.engine)
        return trained is not None

    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        trained = self._of(optimizer)
        if trained.engine.zero_optimization():
            roll_call(OPTIMIZER_STATE)
        trained.follow_weights()
        return whole_state(trained.engine, trained.layout)

    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        trained = self._of(optimizer)
        load_whole_state(trained.engine, trained.layout, state)
        trained.version = None

    def _weights_of(self, optimizer: Optimizer) -> list[Tensor]:
        return [weight for _, weights in self._of(optimizer).layout for weight in weights]

    def clip_gradients_norm(
        self,
        module: Any,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        return _gradients.clip_by_norm(self._weights_of(optimizer), max_norm, norm_type, error_if_nonfinite)

    def clip_gradients_value(self, module: Any, optimizer: Optimizer, clip_val: float) -> None:
        _gradients.clip_by_value(self._weights_of(optimizer), clip_val)
