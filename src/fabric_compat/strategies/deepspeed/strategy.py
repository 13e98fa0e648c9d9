"""The DeepSpeed strategy. The program keeps its own optimizer, whose calls are routed to the engine."""

from __future__ import annotations

import argparse
import os
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins import DeepSpeedPrecision
from lightning.fabric.strategies import DDPStrategy
from lightning.fabric.strategies import DeepSpeedStrategy as StockDeepSpeed
from lightning.fabric.utilities.seed import reset_seed
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from fabric_compat.comm.all_ranks import require_all_ranks
from fabric_compat.comm.forward_counter import count_forwards
from fabric_compat.comm.rank_monitor import start_heartbeat
from fabric_compat.internals.deepspeed import _validate_device_index_selection
from fabric_compat.strategies.base import OPTIMIZER_STATE, ShardedStrategy
from fabric_compat.strategies.clipping import BY_NORM, BY_VALUE, register_clipping
from fabric_compat.strategies.deepspeed import gradients, weights
from fabric_compat.strategies.deepspeed.binding import EngineBinding
from fabric_compat.strategies.deepspeed.config import fill_defaults, for_frozen_model, read_config, with_cast_buffers
from fabric_compat.strategies.deepspeed.engine import Engine
from fabric_compat.strategies.deepspeed.hardware import prepare_hardware
from fabric_compat.strategies.deepspeed.state import get_full_state, load_full_state, locate_state
from fabric_compat.strategies.hugging_face import refuse_merging, wrap_adapter_methods
from fabric_compat.strategies.shards import Shard
from fabric_compat.utils.types import StateDict


class DeepSpeedStrategy(ShardedStrategy, StockDeepSpeed):
    copies_models = False
    owns_gradients = True
    _bindings: tuple[EngineBinding, ...] = ()

    def _load_config(self, config: Mapping[str, object] | str | os.PathLike[str] | None) -> dict[str, object] | None:
        config = os.environ.get(self.DEEPSPEED_ENV_VAR) if config is None else config
        return None if config is None else read_config(config)

    def setup_environment(self) -> None:
        if not isinstance(self.precision, DeepSpeedPrecision):
            raise TypeError(
                f"DeepSpeed does its own mixed precision and cannot use {type(self.precision).__name__}. "
                "Pass `precision=` instead."
            )
        DDPStrategy.setup_environment(self)  # Fabric's DeepSpeed strategy would reject the CPU.

    def _setup_distributed(self) -> None:
        prepare_hardware(self.root_device.type)
        if self.root_device.type != "cpu":
            _validate_device_index_selection(self.parallel_devices or [])
        reset_seed()
        DDPStrategy._setup_distributed(self)
        self._init_deepspeed_distributed()
        if not self._config_initialized:
            self.config = fill_defaults(self.config or {}, self.world_size)
            self._format_config()
            self.config = with_cast_buffers(self.config)
            self._config_initialized = True
        if self.zero_stage_3:
            weights.gather_for_state_dicts()
        start_heartbeat()

    def _create_engine(self, module: Module, optimizer: Optimizer | None, config: object) -> Any:
        import deepspeed

        trained = [weight for weight in module.parameters() if weight.requires_grad]
        arguments = argparse.Namespace(device_rank=self.root_device.index or 0)
        engine, *_ = deepspeed.initialize(
            arguments, module, optimizer, trained, config=config, dist_init_required=False
        )
        weights.ENGINES.add(engine)
        if self.zero_stage_3:
            count_forwards(module)
            wrap_adapter_methods(module, refuse_merging)
        return engine

    def setup_module(self, module: Module) -> Any:
        assert self.config is not None
        trains_itself = "optimizer" in self.config and any(weight.requires_grad for weight in module.parameters())
        config = self.config if trains_itself else for_frozen_model(self.config, is_stage_3=self.zero_stage_3)
        engine = self._create_engine(module, None, config)
        if not trains_itself:
            # If a loss depends on this model, stage 3 would prepare an optimizer that does not exist.
            engine._backward_prologue = lambda: None
        if trains_itself or not self._bindings:
            self._deepspeed_engine = engine
        return engine

    def setup_module_and_optimizers(self, module: Module, optimizers: list[Optimizer], scheduler: object = None) -> Any:
        """Create the engine. The program keeps its scheduler and steps it as under any other strategy."""
        if len(optimizers) != 1:
            raise ValueError(f"DeepSpeed takes one optimizer for each model, not {len(optimizers)}.")
        (optimizer,) = optimizers
        if isinstance(optimizer, torch.optim.LBFGS):
            raise TypeError('DeepSpeed cannot step LBFGS. Pass strategy="ddp".')
        loaded = optimizer.state_dict() if any(optimizer.state.values()) else None
        optimizer.state.clear()
        binding = EngineBinding(module, optimizer, lambda: self._create_engine(module, optimizer, self.config))
        self._deepspeed_engine = engine = binding.engine
        self._set_deepspeed_activation_checkpointing()
        self._bindings += (binding,)
        gradients.ENGINE_OF_PARAMETER.update(dict.fromkeys(binding.weights, weakref.ref(engine)))
        functions: Any = {BY_NORM: gradients.clip_by_norm, BY_VALUE: gradients.clip_by_value}
        register_clipping(binding.weights, functions, self.on_clipping_by_hand)
        if loaded is not None:
            self.load_optimizer_state(optimizer, loaded)
        return engine, [optimizer], scheduler

    def _find_binding(self, part: object) -> EngineBinding | None:
        return next(
            (binding for binding in self._bindings if part is binding.engine or part is binding.optimizer), None
        )

    def trains(self, engine: Engine) -> bool:
        """Return whether the engine has an optimizer, from the program or from the configuration."""
        return self._find_binding(engine) is not None or engine.optimizer_name() is not None

    def _get_binding(self, optimizer: object) -> EngineBinding:
        if (binding := self._find_binding(optimizer)) is None:
            raise ValueError("Under DeepSpeed an optimizer has to be set up with its model: `setup(model, optimizer)`.")
        return binding

    def backward(self, tensor: Tensor, module: Module | None, *args: Any, **kwargs: Any) -> None:
        owner: object = module
        if (own := next((engine for engine in weights.ENGINES if engine is owner), None)) is not None:
            tensor = gradients.ensure_loss_scaling(own, tensor, kwargs.get("scale_wrt_gas", True))
        # The loss may also depend on other models, and some engines reject a backward pass that they did not start.
        others = [
            engine for engine in weights.ENGINES if engine is not owner and not engine._support_torch_style_backward
        ]
        for engine in others:
            engine._running_engine_backward = True
        try:
            super().backward(tensor, module, *args, **kwargs)
        finally:
            for engine in others:
                engine._running_engine_backward = False

    def optimizer_step(self, optimizer: object, **kwargs: Any) -> object:
        closure = kwargs.pop("closure", None)
        loss = None if closure is None else closure()
        self._get_binding(optimizer).step(**kwargs)
        return loss

    def zero_gradients(self, owner: Optimizer | Module) -> bool:
        if (binding := self._find_binding(owner)) is not None:
            binding.zero_gradients()
        return binding is not None

    def get_optimizer_state(self, optimizer: Optimizer) -> StateDict:
        binding = self._get_binding(optimizer)
        if binding.engine.zero_optimization():
            require_all_ranks(OPTIMIZER_STATE)
        with binding.with_engine() as engine:
            binding.update_master_weights()
            return get_full_state(engine, binding.layout, gathers=True)

    def get_optimizer_shards(self, optimizer: Optimizer) -> StateDict:
        binding = self._get_binding(optimizer)
        with binding.with_engine() as engine:
            binding.update_master_weights()
            return get_full_state(engine, binding.layout, gathers=False)

    def locate_optimizer_state(self, optimizer: Optimizer) -> Mapping[Tensor, Shard]:
        with self._get_binding(optimizer).with_engine() as engine:
            return locate_state(engine)

    def reads_optimizer_state(self, optimizer: Optimizer) -> bool:
        return self._get_binding(optimizer).engine.optimizer is not optimizer

    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, object]) -> None:
        binding = self._get_binding(optimizer)
        with binding.with_engine() as engine:
            load_full_state(engine, binding.layout, state)
        binding.forget_weights()

    def _to_engine_object(self, value: object) -> object:
        """Return DeepSpeed's counterpart of a model or an optimizer that `setup` returned."""
        for binding in self._bindings:
            if getattr(value, "_forward_module", None) is binding.engine:
                return binding.engine
            if isinstance(value, Optimizer) and getattr(value, "optimizer", value) is binding.optimizer:
                return binding.engine.optimizer
        return value

    @contextmanager
    def _use_engine_objects(self, state: dict[str, object]) -> Iterator[dict[str, object]]:
        with ExitStack() as stack:
            for binding in self._bindings:
                stack.enter_context(binding.with_engine())
            yield {key: self._to_engine_object(value) for key, value in state.items()}

    def save_checkpoint(self, path: Any, state: dict[str, object], *args: Any, **kwargs: Any) -> None:
        with self._use_engine_objects(state) as theirs:
            super().save_checkpoint(path, theirs, *args, **kwargs)

    def load_checkpoint(self, path: str | Path, state: Any = None, *args: Any, **kwargs: Any) -> StateDict:
        if not isinstance(state, dict):
            return super().load_checkpoint(path, state, *args, **kwargs)
        with self._use_engine_objects(state) as theirs:
            rest = super().load_checkpoint(path, theirs, *args, **kwargs)
        state.update({key: value for key, value in theirs.items() if value is not self._to_engine_object(state[key])})
        return rest

    def clip_gradients_norm(
        self,
        module: Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        return gradients.clip_by_norm(self._get_binding(optimizer).weights, max_norm, norm_type, error_if_nonfinite)

    def clip_gradients_value(self, module: Module, optimizer: Optimizer, clip_val: float) -> None:
        gradients.clip_by_value(self._get_binding(optimizer).weights, clip_val)
