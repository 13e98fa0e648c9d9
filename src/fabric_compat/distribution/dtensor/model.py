"""A model on a mesh: the steps that put it there, and what happens around each call of it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fabric_compat.comm.forward_counter import begin_forward, end_forward
from fabric_compat.distribution.dtensor.averaging import Averager
from fabric_compat.distribution.dtensor.groups import MeshGroups, splits_of
from fabric_compat.distribution.dtensor.initialising import is_unset
from fabric_compat.distribution.dtensor.layers import (
    ForwardState,
    Split,
    compute_with_shards,
    holds_shards,
    is_ours,
    split_of,
)
from fabric_compat.distribution.dtensor.optimizers import follow_weights, was_replaced
from fabric_compat.distribution.dtensor.placing import Placed, place_model
from fabric_compat.distribution.dtensor.randomness import ConsistencyCheck, share_generators
from fabric_compat.distribution.dtensor.reductions import combine_reductions, keep_gradient_split
from fabric_compat.distribution.dtensor.state import hook_model_state
from fabric_compat.distribution.dtensor.trial import try_split_outputs
from fabric_compat.distribution.planning.plan import Plan
from fabric_compat.internals.torch_autograd import is_in_backward
from fabric_compat.internals.torch_dtensor import initialize_fsdp_root
from fabric_compat.internals.unwrap import ParallelWrapper
from fabric_compat.strategies.base import CANNOT_COPY


class MeshModel(ParallelWrapper):
    """Has the place and the `no_sync` of DDP's wrapper. The work is done by hooks, which see every way in."""

    def __init__(self, module: nn.Module, calls: Calls) -> None:
        super().__init__()
        self.module, self._calls = module, calls

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before = self._calls.syncs
        self._calls.set_sync(False)
        try:
            yield
        finally:
            self._calls.set_sync(before)


def refuse_second_setup(model: nn.Module) -> None:
    for name, weight in model.named_parameters():
        if isinstance(weight, DTensor) or was_replaced(weight):
            raise ValueError(
                f"{name} is already sharded. Set up each weight once: put models that share one into a single module."
            )


def shard_model(model: nn.Module, plan: Plan, grid: MeshGroups) -> Calls:
    before = dict(model.named_parameters())
    layouts = {name: grid.effective(weight.axes) for weight in plan.weights for name in weight.names}
    splits = {
        layer: split_of(layer, path, layouts.get(f"{path}.weight".lstrip("."), ()), grid)
        for path, layer in model.named_modules()
    }
    placed = place_model(model, plan, grid)
    follow_weights({before[name]: weight for name, weight in model.named_parameters()}, grid)
    activity = ForwardState(grid)
    for layer, split in splits.items():
        if any(isinstance(param, DTensor) for param in layer._parameters.values()):
            compute_with_shards(layer, split, activity)
        if split is not None and split.outputs is not None:
            split.may_stay_split = split.path in plan.split_outputs
    hook_model_state(model)
    combine_reductions(grid.axes)
    for weight in model.parameters():
        if isinstance(weight, DTensor):
            keep_gradient_split(weight)
    share_generators(grid)
    return Calls(model, placed, {layer: split for layer, split in splits.items() if split}, activity)


def _averager(model: nn.Module, grid: MeshGroups, *, overlaps: bool) -> Averager | None:
    if grid.data.size == 1:
        return None
    weights: list[Tensor] = [param for param in model.parameters() if grid.data.name not in splits_of(param)]
    statistics = [buffer for name, buffer in model.named_buffers() if name.endswith(("running_mean", "running_var"))]
    return Averager(weights, statistics, grid.data, overlaps=overlaps)


class Calls:
    def __init__(
        self, model: nn.Module, placed: Placed, splits: dict[nn.Module, Split], activity: ForwardState
    ) -> None:
        grid = activity.grid
        self.model, self.placed, self.splits, self.activity = model, placed, splits, activity
        # FSDP sends on the same group, and the order of the two has to be the same on every rank.
        self.averager = _averager(model, grid, overlaps=not placed.units)
        self.agreement = ConsistencyCheck(grid) if len(grid.partners) > 1 else None
        self.weights, self.is_sharded = list(model.parameters()), holds_shards(model)
        together = range(dist.get_world_size()) if placed.units else grid.partners
        self.peer = together[(together.index(dist.get_rank()) + 1) % len(together)]
        self.syncs, self.has_run, self.is_open = True, False, False
        self.trained: list[bool] = []
        self.untried = {module for module in model.modules() if self._may_stay_split(module)}
        for module in model.modules():
            if module is model or module in placed.units or (holds_shards(module) and not is_ours(module)):
                # FSDP's own hooks lie between these two, because they have to see the parameters themselves.
                module.register_forward_pre_hook(self._before, prepend=True, with_kwargs=True)
                module.register_forward_pre_hook(self._enter)
                module.register_forward_hook(self._leave, always_call=True)

    def __reduce__(self) -> Any:
        raise TypeError(CANNOT_COPY)

    def _may_stay_split(self, module: nn.Module) -> list[Split]:
        inside = (self.splits.get(layer) for layer in module.modules() if layer is not module)
        return [split for split in inside if split is not None and split.may_stay_split]

    def set_sync(self, syncs: bool) -> None:
        self.syncs = syncs
        if self.averager is not None:
            self.averager.is_enabled = syncs
        for root in self.placed.roots:
            root.set_requires_gradient_sync(syncs)

    def reshard(self) -> None:
        """FSDP keeps a root's weights gathered for a backward pass. If none comes, they would go stale."""
        for root in self.placed.roots:
            root.reshard()

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self.activity.depth == 0 and self.activity.watch is None:
            self._begin(module, (args, kwargs))

    def _enter(self, *_: object) -> None:
        self.activity.depth += 1

    def _leave(self, *_: object) -> None:
        activity = self.activity
        activity.depth = max(activity.depth - 1, 0)  # This is also called if an earlier hook has raised.
        if activity.depth == 0 and activity.watch is None and self.is_open:
            self._end()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _begin(self, module: nn.Module, arguments: Any) -> None:
        if is_in_backward():  # Activation checkpointing runs a part again.
            return
        if not self.has_run:
            self._start()
        if self.averager is not None:
            self.averager.forget_failed_backward()
        # Any rank may evaluate a model that is whole.
        if not (self.is_sharded or (module.training and torch.is_grad_enabled())):
            return
        self.is_open = True
        begin_forward(self.peer if self.is_sharded else None)
        if self.agreement is not None:
            self.agreement.before_forward(arguments)
        if module in self.untried:
            try_split_outputs(module, arguments, self._may_stay_split(module), self.activity)
            self.untried.discard(module)
        if self.splits and (trained := [weight.requires_grad for weight in self.weights]) != self.trained:
            self.trained = trained
            for split in self.splits.values():
                split.is_unaudited = True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _end(self) -> None:
        self.is_open = False
        end_forward()
        if not torch.is_grad_enabled():
            self.reshard()
        if self.agreement is not None:
            self.agreement.after_forward()

    def _start(self) -> None:
        tensors = dict(chain(self.model.named_parameters(), self.model.named_buffers()))
        if unset := [name for name in self.placed.unset if is_unset(tensors[name])]:
            raise RuntimeError(
                f"{', '.join(unset[:3])}{', ...' * (len(unset) > 3)} came from the meta device and got no values. Give "
                "the module a `reset_parameters` method, or load its weights after `setup`."
            )
        for root in self.placed.roots:
            initialize_fsdp_root(root)
        self.has_run = True
