"""The collectives of a model whose weights are sharded over the data axis, each as a turn of the lockstep."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from fabric_compat.distribution.dtensor.collectives import gather_from_region
from fabric_compat.distribution.dtensor.groups import MeshGroups, get_shard_dims, to_local
from fabric_compat.distribution.dtensor.lockstep import get_lockstep
from fabric_compat.internals.torch_autograd import is_in_backward
from fabric_compat.internals.torch_fully_shard import (
    WeightGroup,
    call_before_backward,
    gather_before_gradient_of,
    has_own_weights,
    initialize_root,
)


class DataSharding:
    """Watches the FSDP units of one model, and gathers the weights that are used outside their unit.

    Args:
        model: The model, after `fully_shard`.
        groups: Its mesh.
        full_precision: The weights that are gathered in their own dtype under mixed precision.
    """

    def __init__(self, model: nn.Module, groups: MeshGroups, full_precision: Collection[Tensor]) -> None:
        self.groups, self.lockstep, self.syncs = groups, get_lockstep(), True
        self.lockstep.begin_model()
        # Called whenever a gradient reaches a unit.
        self.on_backward: Callable[[], None] = lambda: None
        self.names: Mapping[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
        self.numbers = {weight: self.lockstep.draw_number() for weight in self.names}
        modules = [module for module in model.modules() if isinstance(module, FSDPModule)]
        inner = {layer for module in modules for child in module.children() for layer in child.modules()}
        self.roots = [module for module in modules if module not in inner]
        self._units = {module: _Unit(module, self) for module in modules if has_own_weights(module)}
        self._weights = {weight: _Weight(weight, unit) for unit in self._units.values() for weight in unit.weights}
        for module in modules:
            call_before_backward(module, partial(self._before_backward, self._units.get(module)))
        for unit in self._units.values():
            unit.keep_full_precision(full_precision)

    def initialize(self) -> None:
        for root in self.roots:
            initialize_root(root)

    def set_sync(self, syncs: bool) -> None:
        self.syncs = syncs
        for root in self.roots:
            root.set_requires_gradient_sync(syncs)

    def begin_backward(self) -> None:
        if is_in_backward():
            self.lockstep.begin_backward(syncs=self.syncs)
            self.lockstep.call_before_end(self._finish_backward)

    def _finish_backward(self) -> None:
        """Finish what FSDP has missed: a unit that ran again after its reduction, or whose root took no part."""
        for unit in () if torch.is_grad_enabled() else self._units.values():
            unit.is_held = False
            unit.finish_backward()

    def _before_backward(self, unit: _Unit | None) -> None:
        self.begin_backward()
        self.on_backward()
        if unit is not None and torch.is_grad_enabled():
            unit.hold()

    def check_no_weight_rebound(self) -> None:
        for root in self.roots:
            if root in self._units and (weight := self._units[root].find_rebound_weight()) is not None:
                raise RuntimeError(
                    f"`.data` of {self.names[weight]} was assigned while the weight was gathered for a backward pass, "
                    "so the value would be lost. Run a forward pass that has no backward pass under `torch.no_grad()`."
                )

    def reshard(self, *, even_if_held: bool = True) -> None:
        """Free the weights that are kept gathered for a backward pass. Without one, they would go stale."""
        self.check_no_weight_rebound()
        for module, unit in self._units.items():
            if module in self.roots or unit.is_held:
                unit.is_held = unit.is_held and not even_if_held
                module.reshard()

    def refresh(self, weight: Tensor) -> None:
        """Tell FSDP, if it manages the weight, that the weight has a new local tensor."""
        if weight in self._weights:
            self._weights[weight].unit.refresh(weight)

    def gather(self, weight: Tensor, part: Tensor) -> Tensor:
        """Gather `part`, the local tensor of `weight`, over the data axis. Its gradient is averaged."""
        return _GatherWeight.apply(part, self._weights[weight])  # type: ignore[no-any-return, no-untyped-call]


class _Unit(WeightGroup):
    def __init__(self, module: nn.Module, owner: DataSharding) -> None:
        layers = [layer for layer in module.modules() if not _is_stock(layer)]
        super().__init__(module, keeps_writes=bool(layers))
        if layers:
            module.register_forward_hook(partial(_watch_stored_tensors, layers))
        self.owner, self.position = owner, owner.lockstep.draw_number()
        self._gather = owner.lockstep.add_turn(self._join_gather, self.position)
        # A backward pass gathers the previous unit before it reduces this one. A unit draws three numbers.
        self._reduction = owner.lockstep.add_turn(self._join_reduction, self.position - 4)
        self._watched: set[Tensor] = set()

    def before_gather(self) -> None:
        self.owner.begin_backward()  # Activation checkpointing may run a unit before any gradient has reached one.
        self.owner.lockstep.take(self._gather)

    def before_reduction(self) -> None:
        self.owner.lockstep.take(self._reduction)
        self._note_gradients()

    def _note_gradients(self) -> None:
        weights = self.weights
        numbers = map(self.owner.numbers.__getitem__, weights)
        self.owner.lockstep.note_gradients(zip(numbers, weights, self.complete_gradients(), strict=True))

    def _join_gather(self) -> None:
        self.owner.initialize()
        self.join_gather()

    def _join_reduction(self) -> None:
        self._note_gradients()
        self.join_reduction()
        self.owner.lockstep.call_after_end(self.wait_for_reduction)

    def hold(self) -> None:
        """Keep the weights gathered, because a backward pass with `create_graph=True` puts them in a second graph."""
        self.is_held = True
        for weight in self.gathered_weights:
            if weight.requires_grad and weight not in self._watched:
                self._watched.add(weight)
                weight.register_post_accumulate_grad_hook(self._on_gradient)  # type: ignore[no-untyped-call]

    def _on_gradient(self, _: Tensor) -> None:
        """The second graph reaches the weights without passing the unit's outputs, where FSDP has its hooks."""
        self.owner.begin_backward()


def _is_stock(layer: nn.Module) -> bool:
    """Return whether the layer's `forward` is a library's that neither writes to weights nor stores a loss."""
    forward = inspect.getattr_static(type(layer), "forward")  # The class of a scripted module has no plain method.
    return str(forward.__module__).startswith(("torch.", "transformers.", "peft.", "fabric_compat."))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _watch_stored_tensors(layers: Sequence[nn.Module], unit: nn.Module, *_: object) -> None:
    """Gather the unit for the gradient of an auxiliary loss that one of its layers keeps as an attribute."""
    for layer in layers if torch.is_grad_enabled() and not is_in_backward() else ():
        for value in vars(layer).values():
            if type(value) is Tensor and value.grad_fn is not None:
                gather_before_gradient_of(unit, value)


class _Weight:
    """The collectives for a weight that is used while its unit is not gathered."""

    def __init__(self, weight: Tensor, unit: _Unit) -> None:
        self.weight, self.unit, self.owner = weight, unit, unit.owner
        self.dim = get_shard_dims(weight)[self.owner.groups.data.name]
        self.gather_turn = self.owner.lockstep.add_turn(self._join_gather, unit.position)
        self.reduction_turn = self.owner.lockstep.add_turn(self._join_reduction, unit.position)

    def gather(self, part: Tensor) -> Tensor:
        return gather_from_region(part, self.owner.groups.data, self.dim, self.weight.shape[self.dim])

    def reduce(self, gradient: Tensor, *, is_real: bool) -> Tensor:
        """Average `gradient` in place, and return this rank's shard of it."""
        groups = self.owner.groups
        self.owner.lockstep.note_gradients([(self.owner.numbers[self.weight], self.weight, is_real)])
        dist.all_reduce(gradient, group=groups.batch.group)
        return gradient.narrow(self.dim, *groups.data.span(gradient.shape[self.dim])) / groups.batch.size

    def _join_gather(self) -> None:
        self.gather(to_local(self.weight))

    def _join_reduction(self) -> None:
        weight, part = self.weight, to_local(self.weight)
        shape = [*part.shape[: self.dim], weight.shape[self.dim], *part.shape[self.dim + 1 :]]
        own = self.reduce(part.new_zeros(shape), is_real=False)
        if weight.grad is not None:
            to_local(weight.grad).add_(own)
            return
        assert isinstance(weight, DTensor)
        layout = weight.device_mesh, weight.placements
        weight.grad = DTensor.from_local(own.contiguous(), *layout, shape=weight.shape, stride=weight.stride())


class _Context(Protocol):
    source: _Weight


class _GatherWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, part: Tensor, source: _Weight) -> Tensor:
        ctx.source = source
        source.owner.begin_backward()
        source.owner.lockstep.take(source.gather_turn)
        return source.gather(part)

    @staticmethod
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor, None]:
        source = ctx.source
        source.owner.begin_backward()
        source.owner.lockstep.take(source.reduction_turn)
        return source.reduce(gradient.clone(memory_format=torch.contiguous_format), is_real=True), None
