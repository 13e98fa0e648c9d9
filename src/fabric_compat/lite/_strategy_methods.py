"""The methods of a strategy in their 1.x form, for programs that call or override them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import partial, partialmethod
from typing import TYPE_CHECKING, Any

from lightning.fabric.strategies import DataParallelStrategy, ParallelStrategy
from torch.nn import Module
from torch.optim import Optimizer

from fabric_compat.config.releases import Release
from fabric_compat.lite._reducing import reduce_in_place, reduce_leaving_sum
from fabric_compat.serialization import checkpoint_io
from fabric_compat.utils.classes import combine_classes
from fabric_compat.utils.overriding import find_stock_class, is_overridden
from fabric_compat.utils.types import StateDict

if TYPE_CHECKING:
    from lightning.fabric.strategies import Strategy


_SETUP = "setup_module_and_optimizers"


class _BelowOverrides:
    """A class between a program's strategy class and Fabric's, which receives the program's `super()` calls."""

    _lite_methods: dict[str, Callable[..., object]]

    def _lite_call(self, name: str, /, *args: object, **kwargs: object) -> object:
        return (self._lite_methods.get(name) or getattr(super(), name))(*args, **kwargs)

    all_reduce = partialmethod(_lite_call, "all_reduce")
    load_checkpoint = partialmethod(_lite_call, "load_checkpoint")
    load_module_state_dict = partialmethod(_lite_call, "load_module_state_dict")
    load_optimizer_state_dict = partialmethod(_lite_call, "load_optimizer_state_dict")
    module_sharded_context = partialmethod(_lite_call, "module_sharded_context")
    reduce = partialmethod(_lite_call, "reduce")
    remove_checkpoint = partialmethod(_lite_call, "remove_checkpoint")
    save_checkpoint = partialmethod(_lite_call, "save_checkpoint")
    setup_module_and_optimizers = partialmethod(_lite_call, _SETUP)


def add_old_methods(strategy: Any, release: Release) -> None:
    """Give the strategy the methods of its release, without hiding any that the program has overridden.

    The methods go on the instance, so that the class of a stock strategy stays Fabric's own.
    """
    for name, method in vars(strategy).pop("_lite_methods", {}).items():  # An earlier `Lite` used this strategy.
        if vars(strategy).get(name) is method:
            del vars(strategy)[name]
    methods = strategy._lite_methods = _choose_methods(strategy, release)
    overridden = [name for name in methods if is_overridden(type(strategy), name)]
    if overridden and not isinstance(strategy, _BelowOverrides):
        strategy.__class__ = combine_classes(strategy.__class__, _BelowOverrides, find_stock_class(type(strategy)))
    if not release.has_old_strategy_methods:
        return
    for name in methods.keys() - overridden:
        vars(strategy).setdefault(name, methods[name])
    if not hasattr(strategy, "is_distributed"):
        strategy.is_distributed = isinstance(strategy, ParallelStrategy) and not isinstance(
            strategy, DataParallelStrategy
        )


def _choose_methods(strategy: Strategy, release: Release) -> dict[str, Callable[..., object]]:
    methods: dict[str, Callable[..., object]] = {
        "save_checkpoint": partial(checkpoint_io.save_for_strategy, strategy),
        "load_checkpoint": partial(checkpoint_io.load_for_strategy, strategy),
    }
    if not release.has_old_strategy_methods:
        return methods
    reduce = partial(reduce_leaving_sum, strategy)
    methods |= {
        "reduce": reduce,
        "all_reduce": reduce if release.all_reduce_leaves_sum else partial(reduce_in_place, reduce),
        "remove_checkpoint": partial(_remove_checkpoint, strategy),
        "load_optimizer_state_dict": _load_optimizer_state_dict,
        "load_module_state_dict": partial(_load_module_state_dict, strategy),
    }
    if is_overridden(type(strategy), "all_reduce") and not is_overridden(type(strategy), "reduce"):
        methods["reduce"] = partial(_call_all_reduce, strategy)
    if _has_old_setup_override(strategy) or release.strategy_setup_returns_pair:
        methods[_SETUP] = partial(_setup_module_and_optimizers, strategy)
    if not hasattr(find_stock_class(type(strategy)), "module_sharded_context"):
        methods["module_sharded_context"] = nullcontext
    return methods


def _has_old_setup_override(strategy: Strategy) -> bool:
    if not is_overridden(type(strategy), _SETUP):
        return False
    parameters = inspect.signature(getattr(strategy, _SETUP)).parameters.values()
    return sum(parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) for parameter in parameters) < 3


def set_up_with_strategy(
    strategy: Any, release: Release, module: Module, optimizers: list[Optimizer], scheduler: object
) -> tuple[Module, list[Optimizer], object]:
    """Have the strategy set up a model and its optimizers. An override from 1.x knows nothing of a scheduler."""
    if _has_old_setup_override(strategy) and release.has_old_strategy_methods:
        if optimizers or release.always_sets_up_jointly:
            module, optimizers, *_ = strategy.setup_module_and_optimizers(module, optimizers)
            return module, optimizers, scheduler
    elif optimizers:
        module, optimizers, *rest = strategy.setup_module_and_optimizers(module, optimizers, scheduler)
        return module, optimizers, rest[0] if rest else scheduler
    return strategy.setup_module(module), [], scheduler


def _setup_module_and_optimizers(
    strategy: Strategy, module: Module, optimizers: list[Optimizer], *args: object, **kwargs: object
) -> object:
    """Return a pair, as 1.x did, to a caller that passes no scheduler and is not an override with today's signature."""
    stock = find_stock_class(type(strategy)).setup_module_and_optimizers
    if args or kwargs or (is_overridden(type(strategy), _SETUP) and not _has_old_setup_override(strategy)):
        return stock(strategy, module, optimizers, *args, **kwargs)
    return stock(strategy, module, optimizers)[:2] if optimizers else (strategy.setup_module(module), [])


def _call_all_reduce(strategy: Any, *args: object, **kwargs: object) -> object:
    return strategy.all_reduce(*args, **kwargs)


def _remove_checkpoint(strategy: Strategy, filepath: str) -> None:
    if strategy.is_global_zero:
        strategy.checkpoint_io.remove_checkpoint(filepath)


def _load_module_state_dict(strategy: Strategy, module: Module, *args: Any, **kwargs: Any) -> None:
    """In 1.x the second argument was `checkpoint`, which held the weights under the key "state_dict"."""
    if "checkpoint" in kwargs:
        args = (kwargs.pop("checkpoint"),)
    if args and isinstance(args[0].get("state_dict"), Mapping):
        args = (args[0]["state_dict"], *args[1:])
    find_stock_class(type(strategy)).load_module_state_dict(strategy, module, *args, **kwargs)


def _load_optimizer_state_dict(optimizers: Optimizer | Iterable[Optimizer], checkpoint: StateDict) -> None:
    listed = optimizers if isinstance(optimizers, Iterable) else [optimizers]
    for optimizer, state in zip(listed, checkpoint["optimizer_states"], strict=False):
        optimizer.load_state_dict(state)
