"""Set up models, optimizers and loaders."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, cast

import torch
from lightning.fabric.plugins import DoublePrecision
from lightning.fabric.strategies import XLAStrategy
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from fabric_compat.data.datasets import DatasetShard, IterableDatasetShard, shard_data
from fabric_compat.data.samplers import check_num_replicas, find_epoch_samplers, find_sampler_to_shard
from fabric_compat.diagnostics.errors import convert_errors
from fabric_compat.diagnostics.notes import Note
from fabric_compat.diagnostics.warning import warn
from fabric_compat.internals.fabric_wrappers import (
    _FabricDataLoader,
    _FabricModule,
    _FabricOptimizer,
    _unwrap_compiled,
    _update_properties,
)
from fabric_compat.internals.torch_compile import is_compiled
from fabric_compat.lite._launch import spawns, start_here, work_outside_run
from fabric_compat.lite._loader import _LiteDataLoader, prepare_loader
from fabric_compat.lite._module import _LiteModule
from fabric_compat.lite._optimizer import wrap_optimizer
from fabric_compat.lite._speed_options import can_prefetch
from fabric_compat.lite._state import LiteState
from fabric_compat.lite._strategy_methods import set_up_with_strategy
from fabric_compat.strategies.averaged_model import allow_averaging
from fabric_compat.strategies.base import ShardedStrategy
from fabric_compat.strategies.deepspeed.strategy import DeepSpeedStrategy
from fabric_compat.utils.overriding import is_overridden


class LiteHooks(Protocol):
    """The members of `Lite` that setting up uses. Subclasses override them, so they are called on the object."""

    @property
    def device(self) -> torch.device: ...

    @property
    def global_rank(self) -> int: ...

    def to_device(self, obj: Module) -> Module: ...

    def _requires_distributed_sampler(self, dataloader: DataLoader[object]) -> bool: ...

    def _get_distributed_sampler(self, dataloader: DataLoader[object], **kwargs: int) -> DistributedSampler[object]: ...


def set_up_model(
    lite: LiteHooks, state: LiteState, model: Any, optimizers: Sequence[Optimizer], scheduler: object, move: bool
) -> list[object]:
    """Return the wrapped model, the wrapped optimizers and the scheduler, if there is one."""
    with convert_errors(state.release):
        _check_model(model)
        _check_optimizers(optimizers)
        _require_ranks(state)
    strategy, release = state.strategy, state.release
    original, compiled_with = _unwrap_compiled(model) if release.reapplies_compile else (model, None)
    forward: Any = original
    if release.double_converts_model or state.overrides.precision or type(strategy.precision) is not DoublePrecision:
        forward = strategy.precision.convert_module(forward)
    if move and not (isinstance(strategy, ShardedStrategy) and strategy.moves_models):
        forward = lite.to_device(forward)
    forward, optimizers, scheduler = set_up_with_strategy(strategy, release, forward, list(optimizers), scheduler)
    if compiled_with is not None:
        forward = torch.compile(forward, **compiled_with)
    wrapper = _LiteModule(forward, strategy.precision, original, release)
    if state.switches.compile and not is_compiled(model):
        wrapper._lite_compile()
    _update_properties(wrapper, device=lite.device if move else next(wrapper.parameters(), torch.zeros(0)).device)
    wrapped = _wrap_optimizers(state, optimizers)
    if isinstance(strategy, ShardedStrategy):
        wrapper._lite_set_sharding(strategy)
        allow_averaging(forward)
    # With DeepSpeed and two counted models, Fabric's `backward` requires `model=`. A frozen model has no loss, so it is
    # not counted.
    if not isinstance(strategy, DeepSpeedStrategy) or strategy.trains(forward):
        state.fabric.count_model()
    _notify_model(lite, state, wrapper, wrapped)
    return [wrapper, *wrapped, *([] if scheduler is None else [scheduler])]


def set_up_optimizers(state: LiteState, optimizers: Sequence[Optimizer]) -> list[object]:
    with convert_errors(state.release):
        state.fabric.require_separate_optimizer_setup(optimizers)
    return _wrap_optimizers(state, [state.strategy.setup_optimizer(optimizer) for optimizer in optimizers])


def _wrap_optimizers(state: LiteState, optimizers: Sequence[Optimizer]) -> list[object]:
    return [wrap_optimizer(optimizer, state.strategy, state.release, state.hook_callbacks) for optimizer in optimizers]


def _check_model(model: object) -> None:
    if isinstance(model, _FabricModule):
        raise ValueError("This model is already set up. Pass a model to `setup` only once, and keep what it returns.")
    if not isinstance(model, Module):
        raise TypeError(f"`setup` takes a torch.nn.Module first, not {type(model).__name__}.")


def _check_optimizers(optimizers: Sequence[object]) -> None:
    for optimizer in optimizers:
        if isinstance(optimizer, _FabricOptimizer):
            raise ValueError("This optimizer is already set up. Pass an optimizer to `setup` only once.")
        if not hasattr(optimizer, "step"):
            raise TypeError(f"`setup` takes one model and then its optimizers, not {type(optimizer).__name__}.")


def _require_ranks(state: LiteState) -> None:
    state.fabric.require_launched()
    work_outside_run(state)
    if state.started or state.strategy.launcher is None or torch.distributed.is_initialized():
        return
    if spawns(state):
        raise RuntimeError(
            "`setup` was called outside `run`, but this strategy only has its processes inside `run`. "
            'Move the call there, or pass strategy="ddp".'
        )
    start_here(state, reseed=False)


def _notify_model(lite: LiteHooks, state: LiteState, wrapper: _LiteModule, optimizers: list[object]) -> None:
    """Attach the `Lite` to a `LightningModule` and call `on_after_setup`, in the releases that did."""
    model = wrapper._original_module
    is_lightning_module = hasattr(model, "_fabric") and hasattr(model, "_fabric_optimizers")
    if is_lightning_module and state.release.attaches_lightning_module:
        vars(model).update(_fabric=lite, _fabric_optimizers=optimizers)
    if state.release.calls_fabric_hooks:
        if is_lightning_module and model not in state.fabric.callbacks:
            state.fabric.callbacks.append(model)
        state.fabric.call("on_after_setup", fabric=lite, module=wrapper)


def set_up_loaders(
    lite: LiteHooks, state: LiteState, loaders: Sequence[DataLoader[object]], distribute: bool, move: bool, split: bool
) -> list[_LiteDataLoader]:
    with convert_errors(state.release):
        state.fabric.require_launched()
        mesh_axis = getattr(state.strategy, "data_axis", None)
        if split and not distribute:
            raise ValueError(
                "split_iterable=True splits the data, which use_distributed_sampler=False forbids. Pass one."
            )
        if not loaders and state.release.requires_a_loader:
            raise ValueError("`setup_dataloaders` needs at least one loader.")
        for loader in loaders:
            _check_loader(loader)
            if mesh_axis is not None and isinstance(
                own := find_sampler_to_shard(loader, state.release), DistributedSampler
            ):
                check_num_replicas(own, mesh_axis.index, mesh_axis.size)
        samplers = [_choose_sampler(lite, state, loader) if distribute else None for loader in loaders]
    device = lite.device if move and not isinstance(state.strategy, XLAStrategy) else None
    wrapped = []
    shard = getattr(state.strategy, "distributed_sampler_kwargs", None) if distribute else None
    for loader, sampler in zip(loaders, samplers, strict=True):
        is_whole_stream = isinstance(loader.dataset, IterableDataset) and not isinstance(
            loader.dataset, IterableDatasetShard
        )
        if is_whole_stream and split and shard is not None:
            loader = cast("DataLoader[object]", shard_data(loader, shard["rank"], shard["num_replicas"]))
        # The workers of one data shard have to draw the same random numbers.
        loader = prepare_loader(
            loader, sampler, state.release, lite.global_rank if mesh_axis is None else mesh_axis.index
        )
        with_epochs = find_epoch_samplers(loader, state.release)
        prefetch = state.switches.prefetch and can_prefetch(loader, lite.device, move)
        wrapped.append(
            _LiteDataLoader(state.strategy.process_dataloader(loader), device, with_epochs, prefetch=prefetch)
        )
        wrapped[-1]._lite_looks_for_repeats = is_whole_stream and not split and shard is not None
    return wrapped


def _check_loader(loader: object) -> None:
    if isinstance(loader, _FabricDataLoader):
        raise ValueError("This loader is already set up. Pass a loader to `setup_dataloaders` only once.")
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"`setup_dataloaders` takes torch DataLoaders, not {type(loader).__name__}. "
            "Pass several as separate arguments, and move batches of other iterables with `to_device`."
        )


def list_data_shards(state: LiteState) -> tuple[int, ...] | None:
    """Return the data shard of each rank of a mesh, or `None` if every rank is one."""
    shards: tuple[int, ...] | None = getattr(state.strategy, "data_shards", None)
    return None if state.hides_ranks else shards


def needs_distributed_sampler(state: LiteState, loader: DataLoader[object]) -> bool:
    return (
        getattr(state.strategy, "distributed_sampler_kwargs", None) is not None
        and not isinstance(find_sampler_to_shard(loader, state.release), DistributedSampler)
        and not isinstance(loader.dataset, (IterableDataset, DatasetShard))
    )


def _choose_sampler(lite: LiteHooks, state: LiteState, loader: DataLoader[object]) -> object:
    if not lite._requires_distributed_sampler(loader):
        return None
    shard = dict(state.strategy.distributed_sampler_kwargs)  # type: ignore[attr-defined]
    if shard["num_replicas"] > 1 and (state.hides_ranks or (spawns(state) and not state.started)):
        if is_overridden(type(lite), "run"):
            warn(Note("FC303", "setup_dataloaders(...) before run()", "`setup_dataloaders` inside `run`"))
        else:
            warn(Note("FC303", "setup_dataloaders(...) before launch()", "`launch` before `setup_dataloaders`"))
        shard["rank"] = lite.global_rank
    return lite._get_distributed_sampler(loader, **shard)
