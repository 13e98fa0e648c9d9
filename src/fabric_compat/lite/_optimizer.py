"""The wrapper that `setup` returns for an optimizer."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from lightning.fabric.plugins import Precision
from lightning.fabric.strategies import Strategy
from torch.optim import Optimizer

from fabric_compat.bridges.torch.zero_grad import leaving_zeros
from fabric_compat.config.releases import Release
from fabric_compat.diagnostics.notes import Note
from fabric_compat.diagnostics.warning import warn
from fabric_compat.internals.fabric_wrappers import _FabricOptimizer
from fabric_compat.internals.torch_optim import add_missing_hook_tables, hand_over_unscaled
from fabric_compat.lite._shortcuts import adds_nothing, passive_precision
from fabric_compat.strategies.base import ShardedStrategy
from fabric_compat.utils.classes import Reduction, make_subclass, reduce_as
from fabric_compat.utils.types import StateDict


@dataclass(slots=True)
class _OptimizerSetup:
    optimizer: Optimizer
    strategy: Strategy
    release: Release
    callbacks: Sequence[object]
    scaler: torch.amp.GradScaler | None
    passive_precision: Precision | None
    sharding: ShardedStrategy | None
    zeroes_like_torch: bool
    step: Callable[..., object]
    # Some of Apex's optimizers call the keyword `set_grads_to_None`.
    renames_set_to_none: bool = False
    warned_of_unscaling: bool = False


class _LiteOptimizer(_FabricOptimizer):
    """A subclass of the optimizer's own class.

    It shares the optimizer's `__dict__`, so changes to either reach both.
    """

    _lite: _OptimizerSetup

    @property
    def optimizer(self) -> Optimizer:
        return self._lite.optimizer

    _optimizer: Any = optimizer

    @property
    def _strategy(self) -> Strategy:  # type: ignore[override]
        return self._lite.strategy

    # A scheduler replaces `step` on the object that it is given. In the shared `__dict__`, that would cause endless
    # recursion.
    @property
    def step(self) -> Callable[..., Any]:
        return self._lite.step

    @step.setter
    def step(self, function: Callable[..., object]) -> None:
        self._lite.step = function

    def _lite_step(self, closure: Callable[[], object] | None = None, **kwargs: object) -> object:
        setup = self._lite
        if setup.scaler is not None:
            output = self._lite_scaled_step(closure, kwargs)
        elif closure is not None:
            output = setup.strategy.optimizer_step(setup.optimizer, closure=closure, **kwargs)
        elif kwargs or not adds_nothing(setup.strategy, setup.passive_precision):
            output = setup.strategy.optimizer_step(setup.optimizer, **kwargs)
        else:
            output = setup.optimizer.step()
        for callback in setup.callbacks:
            if callable(hook := getattr(callback, "on_after_optimizer_step", None)):
                hook(strategy=setup.strategy, optimizer=setup.optimizer)
        return output if setup.release.step_returns_closure_value else None

    def _lite_scaled_step(self, closure: Callable[[], object] | None, kwargs: dict[str, object]) -> object:
        setup = self._lite
        # A GradScaler takes no closure, so it runs first, as it did until 1.7.
        loss = None if closure is None else closure()
        unscaled = hand_over_unscaled(setup.scaler, self, setup.optimizer)
        if unscaled and setup.release.unscaled_twice and not setup.warned_of_unscaling:
            setup.warned_of_unscaling = True
            warn(Note("FC405", "scaler.unscale_(optimizer)", "`clip_gradients(model, optimizer, max_norm=...)`"))
        output = setup.strategy.optimizer_step(setup.optimizer, **kwargs)
        return output if closure is None else loss

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        setup = self._lite
        if setup.sharding is not None and setup.sharding.zero_gradients(setup.optimizer):
            return
        if setup.renames_set_to_none and "set_to_none" in kwargs:
            kwargs["set_grads_to_None"] = kwargs.pop("set_to_none")
        if args or kwargs or not setup.release.zero_grad_leaves_zeros:
            setup.optimizer.zero_grad(*args, **kwargs)
        elif setup.zeroes_like_torch:
            setup.optimizer.zero_grad(False)
        else:
            with leaving_zeros():
                setup.optimizer.zero_grad()

    def state_dict(self) -> StateDict:
        setup = self._lite
        if setup.release.consolidates_optimizer_state or setup.sharding is not None:
            return setup.strategy.get_optimizer_state(setup.optimizer)
        return setup.optimizer.state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        if self._lite.release.lost_optimizer_state:
            warn(Note("FC403", "optimizer.load_state_dict(...)", "a resumed run now continues where it stopped"))
        if self._lite.sharding is None:
            self._lite.optimizer.load_state_dict(state_dict)
        else:
            self._lite.sharding.load_optimizer_state(self._lite.optimizer, state_dict)

    def __getattr__(self, name: str) -> Any:
        if name == "_lite":
            raise AttributeError(name)
        return getattr(self._lite.optimizer, name)

    def __reduce_ex__(self, protocol: object) -> Reduction:
        """Pickle as the plain optimizer, because a strategy holds live processes."""
        inner = self._lite.optimizer
        if self._lite.sharding is not None:
            raise TypeError("A sharded optimizer cannot be pickled. Save `optimizer.state_dict()` instead.")
        return reduce_as(type(inner), inner.__getstate__())

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        setup = self._lite
        return wrap_optimizer(copy.deepcopy(setup.optimizer, memo), setup.strategy, setup.release, setup.callbacks)


@cache
def _make_wrapper_class(prefix: str, optimizer_class: type) -> type[_LiteOptimizer]:
    name, bases = prefix + optimizer_class.__name__, (_LiteOptimizer, optimizer_class)
    return make_subclass(name, bases, module=__name__, reduce=None, members={"__slots__": ("_lite",)})


def wrap_optimizer(optimizer: Optimizer, strategy: Strategy, release: Release, callbacks: Sequence[object]) -> Any:
    add_missing_hook_tables(optimizer)
    own_class: type = type(optimizer)
    wrapper = object.__new__(_make_wrapper_class(release.optimizer_class_prefix, own_class))
    object.__setattr__(wrapper, "__dict__", optimizer.__dict__)
    scaler = getattr(strategy.precision, "scaler", None)
    like_torch = getattr(type(optimizer), "zero_grad", None) is Optimizer.zero_grad
    sharding = strategy if isinstance(strategy, ShardedStrategy) else None
    passive, step = passive_precision(strategy), wrapper._lite_step
    setup = _OptimizerSetup(optimizer, strategy, release, callbacks, scaler, passive, sharding, like_torch, step)
    if not like_torch and inspect.ismethod(zero_grad := getattr(optimizer, "zero_grad", None)):
        setup.renames_set_to_none = "set_grads_to_None" in inspect.signature(zero_grad).parameters
    object.__setattr__(wrapper, "_lite", setup)
    return wrapper
