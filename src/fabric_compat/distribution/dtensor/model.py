"""Shard a model over a mesh, and run hooks around each of its forward passes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fabric_compat.comm.forward_counter import count_forward
from fabric_compat.distribution.dtensor.assigning import allow_assignments, gather_temporarily
from fabric_compat.distribution.dtensor.averaging import GradientAverager
from fabric_compat.distribution.dtensor.data_sharding import DataSharding
from fabric_compat.distribution.dtensor.groups import MeshGroups, get_shard_dims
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
from fabric_compat.distribution.dtensor.trial import audit_gradients, try_split_outputs
from fabric_compat.distribution.planning.layer_types import list_autocast_weights
from fabric_compat.distribution.planning.plan import ShardingPlan
from fabric_compat.internals.torch_autograd import is_in_backward
from fabric_compat.internals.torch_compile import add_call_hooks
from fabric_compat.internals.unwrap import ParallelWrapper
from fabric_compat.strategies.base import CANNOT_COPY
from fabric_compat.strategies.deferred.uninitialized import is_uninitialized
from fabric_compat.strategies.hugging_face import wrap_adapter_methods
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


def shard_model(
    model: nn.Module, plan: ShardingPlan, groups: MeshGroups, gather_dtype: torch.dtype | None
) -> ForwardHooks:
    """Replace the model's parameters by shards as the plan says, and install the hooks.

    With `gather_dtype`, the weights that autocast would round are gathered over the data axis in that dtype.
    """
    before = dict(model.named_parameters())
    layouts = {name: groups.effective(weight.axes) for weight in plan.weights for name in weight.names}
    splits = {
        layer: find_sharding(layer, path, layouts.get(f"{path}.weight".lstrip("."), ()), groups)
        for path, layer in model.named_modules()
    }
    castable = set() if gather_dtype is None else list_autocast_weights(model)
    placed = place_model(model, plan, groups, gather_dtype)
    track_replacements({before[name]: weight for name, weight in model.named_parameters()}, groups)
    rounded = {weight for name, weight in model.named_parameters() if before[name] in castable}
    data_sharding = DataSharding(model, groups, set(model.parameters()) - rounded) if placed.units else None
    forward_state = ForwardState(groups, data_sharding)
    for layer, split in splits.items():
        if any(isinstance(param, DTensor) for param in layer._parameters.values()):
            compute_with_shards(layer, split, forward_state, rounded)
        if split is not None and split.outputs is not None:
            split.may_stay_split = split.path in plan.split_outputs
    hook_model_state(model)
    combine_reductions(groups.axes)
    allow_assignments(data_sharding)
    wrap_adapter_methods(model, partial(gather_temporarily, data_sharding))
    for weight in model.parameters():
        if isinstance(weight, DTensor):
            keep_gradient_sharded(weight)
    share_generators(groups)
    return ForwardHooks(model, placed, {layer: split for layer, split in splits.items() if split}, forward_state)


def _make_averager(model: nn.Module, forward_state: ForwardState) -> GradientAverager | None:
    groups, data_sharding = forward_state.groups, forward_state.data_sharding
    if groups.batch.size == 1:
        return None
    weights: list[Tensor] = [param for param in model.parameters() if groups.data.name not in get_shard_dims(param)]
    statistics = [buffer for name, buffer in model.named_buffers() if name.endswith(("running_mean", "running_var"))]
    averager = GradientAverager(weights, statistics, groups.batch, data_sharding)
    if data_sharding is not None:
        data_sharding.on_backward = averager.average_statistics_at_end
    return averager


class ForwardHooks:
    """Keeps the ranks in step around the outermost call of a sharded model or of one of its layers."""

    def __init__(
        self, model: nn.Module, placed: PlacedModel, splits: dict[nn.Module, LayerSharding], forward_state: ForwardState
    ) -> None:
        groups = forward_state.groups
        self.model, self.placed, self.splits, self.forward_state = model, placed, splits, forward_state
        self.averager, self.data_sharding = _make_averager(model, forward_state), forward_state.data_sharding
        self.consistency_check = ConsistencyCheck(groups) if len(groups.partners) > 1 else None
        self.weights, self.is_sharded = list(model.parameters()), holds_shards(model)
        self.syncs, self.has_run, self.is_open, self.has_succeeded = True, False, False, False
        self.trained: list[bool] = []
        self.audited: set[nn.Module] = set()
        self.untried = {module for module in model.modules() if self._find_split_candidates(module)}
        entries = [
            module
            for module in model.modules()
            if module is model or module in placed.units or (holds_shards(module) and not has_sharded_forward(module))
        ]
        # FSDP's own hooks lie between the first two, because they have to see the parameters themselves.
        add_call_hooks(entries, first=self._before, before=self._enter, after=self._succeed, always=self._leave)

    def __reduce__(self) -> NoReturn:
        raise TypeError(CANNOT_COPY)

    def _find_split_candidates(self, module: nn.Module) -> list[LayerSharding]:
        inside = (self.splits.get(layer) for layer in module.modules() if layer is not module)
        return [split for split in inside if split is not None and split.may_stay_split]

    def set_sync(self, syncs: bool) -> None:
        self.syncs = syncs
        if self.averager is not None:
            self.averager.is_enabled = syncs
        if self.data_sharding is not None:
            self.data_sharding.set_sync(syncs)

    def reshard(self) -> None:
        if self.data_sharding is not None:
            self.data_sharding.reshard()

    def _before(self, module: nn.Module, args: object, kwargs: object) -> None:
        if self.forward_state.depth == 0 and self.forward_state.watch is None:
            self._begin(module, (args, kwargs))

    def _enter(self, *_: object) -> None:
        self.forward_state.depth += 1

    def _succeed(self, *_: object) -> None:
        if self.forward_state.depth == 1 and self.forward_state.watch is None:
            self.has_succeeded = True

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
        if self.data_sharding is not None:
            self.data_sharding.check_no_weight_rebound()
            self.data_sharding.lockstep.begin_forward()
        self.is_open, self.has_succeeded = True, False
        if self.is_sharded:
            count_forward()
        if self.consistency_check is not None:
            self.consistency_check.before_forward(arguments)
        if module in self.untried:
            try_split_outputs(module, arguments, self._find_split_candidates(module), self.forward_state)
            self.untried.discard(module)
        if self.splits and torch.is_grad_enabled():
            self._audit_if_changed(module, arguments)

    def _audit_if_changed(self, module: nn.Module, arguments: Args) -> None:
        """Check the gradients between split layers when they are first trained, and when a weight is thawed."""
        if (trained := [weight.requires_grad for weight in self.weights]) != self.trained:
            self.trained, self.audited = trained, set()
            for split in self.splits.values():
                split.is_unaudited = True
        if module not in self.audited:
            self.audited.add(module)
            if any(split.stays_split for split in self._find_split_candidates(module)):
                audit_gradients(module, arguments, self.forward_state)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _end(self) -> None:
        self.is_open = False
        if self.data_sharding is not None:
            self.data_sharding.lockstep.end_forward(has_failed=not self.has_succeeded)
            if not torch.is_grad_enabled():
                self.data_sharding.reshard(even_if_held=False)
        if self.consistency_check is not None:
            self.consistency_check.after_forward()

    def _before_first_forward(self) -> None:
        tensors = dict(chain(self.model.named_parameters(), self.model.named_buffers()))
        if unset := [name for name in self.placed.unset if is_uninitialized(tensors[name])]:
            raise RuntimeError(
                f"{', '.join(unset[:3])}{', ...' * (len(unset) > 3)} came from the meta device and got no values. "
                "Initialize the weights inside the block of `init_module`, or load them after `setup`."
            )
        if self.data_sharding is not None:
            self.data_sharding.initialize()
        self.has_run = True
