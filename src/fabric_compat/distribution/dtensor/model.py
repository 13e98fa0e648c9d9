"""Shard a model over a mesh, and run hooks around each of its forward passes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fabric_compat.comm.forward_counter import count_forward
from fabric_compat.distribution.dtensor.averaging import GradientAverager
from fabric_compat.distribution.dtensor.groups import MeshGroups, get_shard_dims
from fabric_compat.distribution.dtensor.initialising import is_uninitialized
from fabric_compat.distribution.dtensor.layers import (
    ForwardState,
    LayerSharding,
    compute_with_shards,
    find_sharding,
    has_sharded_forward,
    holds_shards,
)
from fabric_compat.distribution.dtensor.optimizers import track_replacements
from fabric_compat.distribution.dtensor.placing import PlacedModel, place_model
from fabric_compat.distribution.dtensor.randomness import ConsistencyCheck, share_generators
from fabric_compat.distribution.dtensor.reductions import combine_reductions, keep_gradient_sharded
from fabric_compat.distribution.dtensor.state import hook_model_state
from fabric_compat.distribution.dtensor.trial import try_split_outputs
from fabric_compat.distribution.planning.plan import ShardingPlan
from fabric_compat.internals.torch_autograd import is_in_backward
from fabric_compat.internals.torch_dtensor import initialize_fsdp_root
from fabric_compat.internals.unwrap import ParallelWrapper
from fabric_compat.strategies.base import CANNOT_COPY
from fabric_compat.strategies.parameters import was_replaced
from fabric_compat.utils.types import Args


class MeshModel(ParallelWrapper):
    """The counterpart of DDP's wrapper, with its `no_sync`. Hooks do the work, so direct calls of layers work too."""

    def __init__(self, module: nn.Module, hooks: ForwardHooks) -> None:
        super().__init__()
        self.module, self._hooks = module, hooks

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.module(*args, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before = self._hooks.syncs
        self._hooks.set_sync(False)
        try:
            yield
        finally:
            self._hooks.set_sync(before)


def check_not_sharded(model: nn.Module) -> None:
    for name, weight in model.named_parameters():
        if isinstance(weight, DTensor) or was_replaced(weight):
            raise ValueError(
                f"{name} is already sharded. Set up each weight once: put models that share one into a single module."
            )


def shard_model(model: nn.Module, plan: ShardingPlan, groups: MeshGroups) -> ForwardHooks:
    """Replace the model's parameters by shards as the plan says, and install the hooks."""
    before = dict(model.named_parameters())
    layouts = {name: groups.effective(weight.axes) for weight in plan.weights for name in weight.names}
    splits = {
        layer: find_sharding(layer, path, layouts.get(f"{path}.weight".lstrip("."), ()), groups)
        for path, layer in model.named_modules()
    }
    placed = place_model(model, plan, groups)
    track_replacements({before[name]: weight for name, weight in model.named_parameters()}, groups)
    forward_state = ForwardState(groups)
    for layer, split in splits.items():
        if any(isinstance(param, DTensor) for param in layer._parameters.values()):
            compute_with_shards(layer, split, forward_state)
        if split is not None and split.outputs is not None:
            split.may_stay_split = split.path in plan.split_outputs
    hook_model_state(model)
    combine_reductions(groups.axes)
    for weight in model.parameters():
        if isinstance(weight, DTensor):
            keep_gradient_sharded(weight)
    share_generators(groups)
    return ForwardHooks(model, placed, {layer: split for layer, split in splits.items() if split}, forward_state)


def _make_averager(model: nn.Module, groups: MeshGroups, *, overlaps: bool) -> GradientAverager | None:
    if groups.data.size == 1:
        return None
    weights: list[Tensor] = [param for param in model.parameters() if groups.data.name not in get_shard_dims(param)]
    statistics = [buffer for name, buffer in model.named_buffers() if name.endswith(("running_mean", "running_var"))]
    return GradientAverager(weights, statistics, groups.data, overlaps=overlaps)


class ForwardHooks:
    """Keeps the ranks in step around the outermost call of a sharded model or of one of its layers."""

    def __init__(
        self, model: nn.Module, placed: PlacedModel, splits: dict[nn.Module, LayerSharding], forward_state: ForwardState
    ) -> None:
        groups = forward_state.groups
        self.model, self.placed, self.splits, self.forward_state = model, placed, splits, forward_state
        # FSDP sends on the same group, and the order of the two has to be the same on every rank.
        self.averager = _make_averager(model, groups, overlaps=not placed.units)
        self.consistency_check = ConsistencyCheck(groups) if len(groups.partners) > 1 else None
        self.weights, self.is_sharded = list(model.parameters()), holds_shards(model)
        self.syncs, self.has_run, self.is_open = True, False, False
        self.trained: list[bool] = []
        self.untried = {module for module in model.modules() if self._find_split_candidates(module)}
        for module in model.modules():
            if module is model or module in placed.units or (holds_shards(module) and not has_sharded_forward(module)):
                # FSDP's own hooks lie between these two, because they have to see the parameters themselves.
                module.register_forward_pre_hook(self._before, prepend=True, with_kwargs=True)
                module.register_forward_pre_hook(self._enter)
                module.register_forward_hook(self._leave, always_call=True)

    def __reduce__(self) -> NoReturn:
        raise TypeError(CANNOT_COPY)

    def _find_split_candidates(self, module: nn.Module) -> list[LayerSharding]:
        inside = (self.splits.get(layer) for layer in module.modules() if layer is not module)
        return [split for split in inside if split is not None and split.may_stay_split]

    def set_sync(self, syncs: bool) -> None:
        self.syncs = syncs
        if self.averager is not None:
            self.averager.is_enabled = syncs
        for root in self.placed.roots:
            root.set_requires_gradient_sync(syncs)

    def reshard(self) -> None:
        """Free the weights that FSDP keeps gathered for a backward pass. Without one, they would go stale."""
        for root in self.placed.roots:
            root.reshard()

    def _before(self, module: nn.Module, args: object, kwargs: object) -> None:
        if self.forward_state.depth == 0 and self.forward_state.watch is None:
            self._begin(module, (args, kwargs))

    def _enter(self, *_: object) -> None:
        self.forward_state.depth += 1

    def _leave(self, *_: object) -> None:
        forward_state = self.forward_state
        forward_state.depth = max(forward_state.depth - 1, 0)  # This is also called if an earlier hook has raised.
        if forward_state.depth == 0 and forward_state.watch is None and self.is_open:
            self._end()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _begin(self, module: nn.Module, arguments: Args) -> None:
        if is_in_backward():  # Activation checkpointing runs a part again.
            return
        if not self.has_run:
            self._before_first_forward()
        if self.averager is not None:
            self.averager.forget_failed_backward()
        # A model without shards can be evaluated on one rank alone.
        if not (self.is_sharded or (module.training and torch.is_grad_enabled())):
            return
        self.is_open = True
        if self.is_sharded:
            count_forward()
        if self.consistency_check is not None:
            self.consistency_check.before_forward(arguments)
        if module in self.untried:
            try_split_outputs(module, arguments, self._find_split_candidates(module), self.forward_state)
            self.untried.discard(module)
        if self.splits and (trained := [weight.requires_grad for weight in self.weights]) != self.trained:
            self.trained = trained
            for split in self.splits.values():
                split.is_unaudited = True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _end(self) -> None:
        self.is_open = False
        if not torch.is_grad_enabled():
            self.reshard()
        if self.consistency_check is not None:
            self.consistency_check.after_forward()

    def _before_first_forward(self) -> None:
        tensors = dict(chain(self.model.named_parameters(), self.model.named_buffers()))
        if unset := [name for name in self.placed.unset if is_uninitialized(tensors[name])]:
            raise RuntimeError(
                f"{', '.join(unset[:3])}{', ...' * (len(unset) > 3)} came from the meta device and got no values. Give "
                "the module a `reset_parameters` method, or load its weights after `setup`."
            )
        for root in self.placed.roots:
            initialize_fsdp_root(root)
        self.has_run = True
