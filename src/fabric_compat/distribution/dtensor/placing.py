"""Put rank 0's weights on the mesh one module at a time, so that no rank ever holds the full model."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from fabric_compat.comm.collectives import all_gather_objects
from fabric_compat.distribution._mesh import Axes
from fabric_compat.distribution.dtensor.groups import MeshGroups, shard_tensor, to_local, to_placements
from fabric_compat.distribution.dtensor.initialising import initialise
from fabric_compat.distribution.dtensor.randomness import use_rank_zero_generators
from fabric_compat.distribution.planning.blocks import find_roots
from fabric_compat.distribution.planning.plan import ShardingPlan
from fabric_compat.internals.torch_autograd import hide_base, is_view_with_graph
from fabric_compat.strategies.deferred.recipes import UNKNOWN, Reader, Recipe, find_recipe, forget_recipes, replay
from fabric_compat.strategies.deferred.uninitialized import is_uninitialized, make_uninitialized, wrap_like
from fabric_compat.strategies.shards import find_window
from fabric_compat.utils.classes import has_base_named
from fabric_compat.utils.tree import find_tensors, map_tensors


@dataclass(eq=False)
class _Slot:
    """One tensor, and the places where modules keep it."""

    name: str
    holders: list[tuple[nn.Module, str]]
    axes: Axes
    was_meta: bool
    # How the constructor made its values, if it is on the meta device and that was recorded.
    recipe: Recipe | None = None

    @property
    def needs_initializer(self) -> bool:
        return self.was_meta and self.recipe is None

    @property
    def reader(self) -> Reader | None:
        return None if self.recipe is None else self.recipe.reader

    @property
    def tensor(self) -> Tensor:
        module, name = self.holders[0]
        found = module._parameters[name] if name in module._parameters else module._buffers[name]
        assert found is not None
        return found

    def put(self, tensor: Tensor) -> None:
        for module, name in self.holders:
            setattr(module, name, tensor)


@dataclass(frozen=True)
class PlacedModel:
    # The modules to which FSDP was applied.
    units: tuple[nn.Module, ...]
    # What was on the meta device and has no initialiser.
    unset: tuple[str, ...]


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return chain(model.named_parameters(), model.named_buffers())


def _find_meta_on_rank_zero(model: nn.Module, plan: ShardingPlan) -> set[str]:
    """Return the names of rank 0's meta tensors, after checking that all ranks have the same model and rules."""
    outline = [
        (name, tuple(tensor.shape), tensor.dtype, tensor.requires_grad) for name, tensor in _named_tensors(model)
    ]
    digest = zlib.crc32(repr((outline, plan.weights, plan.split_outputs, plan.blocks)).encode())
    meta = {name for name, tensor in _named_tensors(model) if tensor.is_meta and dist.get_rank() == 0}
    found = all_gather_objects((digest, meta))
    if others := [rank for rank, (theirs, _) in enumerate(found) if theirs != found[0][0]]:
        raise ValueError(
            f"Rank {others[0]} has another {type(model).__name__} or other rules than rank 0. The names, shapes, "
            "dtypes and layouts have to be the same on all ranks."
        )
    return set(found[0][1])


class _Placer:
    def __init__(
        self,
        model: nn.Module,
        plan: ShardingPlan,
        groups: MeshGroups,
        meta: Collection[str],
        gather_dtype: torch.dtype | None,
    ) -> None:
        self.groups = groups
        # Gradients are reduced in full precision, and the inputs are left to autocast.
        self.policy = MixedPrecisionPolicy(gather_dtype, gather_dtype and torch.float32, cast_forward_inputs=False)
        layouts = {weight.names[0]: groups.effective(weight.axes) for weight in plan.weights}
        slots = {
            id(tensor): _Slot(name, [], layouts.get(name, ()), name in meta) for name, tensor in _named_tensors(model)
        }
        self.slots = list(slots.values())
        self.own: dict[nn.Module, list[_Slot]] = {}
        for module in model.modules():
            for name, tensor in chain(module._parameters.items(), module._buffers.items()):
                if tensor is not None:
                    slots[id(tensor)].holders.append((module, name))
                    self.own.setdefault(module, []).append(slots[id(tensor)])
        for slot in self.slots:
            slot.recipe = find_recipe(slot.holders) if slot.was_meta else None
        self.roots = list(find_roots(model))
        self.blocks = set(map(model.get_submodule, plan.blocks))
        self.units: list[nn.Module] = []
        self.managed: set[_Slot] = set()
        self.visits: Counter[_Slot] = Counter()
        self.seen: set[nn.Module] = set()

    def slots_within(self, module: nn.Module) -> list[_Slot]:
        return list(dict.fromkeys(slot for layer in module.modules() for slot in self.own.get(layer, ())))

    def visit(self, module: nn.Module, ancestors: Sequence[nn.Module] = ()) -> None:
        self.seen.add(module)
        for child in module.children():
            if child not in self.seen:
                self.visit(child, (*ancestors, module))
        own, within = self.own.get(module, ()), self.slots_within(module)
        self.materialize([slot for slot in own if slot.tensor.is_meta])
        # An initialiser would overwrite weights that already have their values.
        has_values = any(isinstance(other.tensor, nn.Parameter) and not other.needs_initializer for other in within)
        if any(other.needs_initializer for other in within) and not has_values:
            initialise(module, ancestors)
        for slot in own:
            self.visits[slot] += 1
            if self.visits[slot] == len(slot.holders):
                self.place(slot)
        if module in self.blocks or module in self.roots:
            self.shard_over_data(module, within)

    def materialize(self, slots: Sequence[_Slot]) -> None:
        device = self.groups.device
        replayed = {slot: slot.recipe for slot in slots if slot.recipe and slot.reader is None}
        replayed = {slot: recipe for slot, recipe in replayed.items() if recipe is not UNKNOWN}
        values = dict(zip(replayed, replay(list(replayed.values()), device), strict=True))
        for slot in slots:
            old = slot.tensor
            if slot in values and is_uninitialized(values[slot]):
                slot.recipe = None  # The constructor has left it empty, perhaps for `reset_parameters`.
            if slot.reader is not None:
                values[slot] = torch.empty_like(old, device=device)
            slot.put(wrap_like(values[slot].to(old.dtype) if slot in values else make_uninitialized(old, device), old))

    def read_slices(self) -> None:
        """Fill this rank's slice of each weight that comes from a file."""
        for slot in self.slots:
            if slot.reader is not None and (part := to_local(slot.tensor.detach())).numel():
                part.copy_(slot.reader(find_window(slot.name, slot.tensor)))

    def place(self, slot: _Slot) -> None:
        groups, tensor = self.groups, slot.tensor
        full = tensor.detach().to(groups.device)
        is_copied = any(slot.axes) and not slot.was_meta
        sent = full.clone(memory_format=torch.contiguous_format) if is_copied else full.contiguous()
        if slot.reader is None:
            dist.broadcast(sent.view(-1).view(torch.uint8), 0)
        if not any(slot.axes):
            tensor.data = full if sent is full else full.copy_(sent)
            return
        # FSDP adds the data axis to a mesh that lacks it. Then all DTensors are on one mesh, as optimizers need.
        names = tuple(axis.name for axis in groups.model_axes) if groups.data.name in slot.axes else tuple(groups.axes)
        # With one rank in a data shard, FSDP can give the model ordinary tensors, which are cheaper.
        if len(groups.partners) > 1:
            mesh = groups.mesh if len(names) == groups.mesh.ndim else groups.mesh[names]
            sent = shard_tensor(sent, mesh, to_placements(slot.axes, mesh), groups.device)
        slot.put(nn.Parameter(sent, tensor.requires_grad))

    def shard_over_data(self, module: nn.Module, within: Sequence[_Slot]) -> None:
        data, inside = self.groups.data.name, set(module.modules())
        split = [slot for slot in within if data in slot.axes]
        own = [
            slot for slot in split if slot not in self.managed and all(holder in inside for holder, _ in slot.holders)
        ]
        if not (own or (module in self.roots and not self.managed.isdisjoint(split))):
            return
        self.managed.update(own)
        dims = {id(slot.tensor): slot.axes.index(data) for slot in own}
        ignored = {
            other.tensor for other in within if other not in self.managed and isinstance(other.tensor, nn.Parameter)
        }
        module.register_forward_hook(_detach_from_bases)
        fully_shard(
            module,
            mesh=self.groups.mesh[data] if self.groups.replicas is None else self.groups.mesh,
            mp_policy=self.policy,
            shard_placement_fn=lambda weight: Shard(dims[id(weight)]),
            ignored_params=ignored,
        )
        self.units.append(module)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _detach_from_bases(module: nn.Module, args: object, output: object) -> object:
    """Make no output a view. Changing a view in place drops the hook by which FSDP gathers for the backward pass."""
    if torch.is_grad_enabled() and any(map(is_view_with_graph, find_tensors(output))):
        return map_tensors(lambda tensor: hide_base(tensor) if is_view_with_graph(tensor) else tensor, output)
    return None


def _move_metrics(model: nn.Module, device: torch.device) -> None:
    """Move the layers that keep tensors outside their parameters and buffers, as metrics do, and move them in `to`."""
    for layer in model.modules():
        if type(layer)._apply is nn.Module._apply:
            continue
        is_small = has_base_named(type(layer), "torchmetrics", "Metric") or next(layer.parameters(), None) is None
        has_values = not any(tensor.is_meta for _, tensor in _named_tensors(layer))
        if is_small and has_values:
            layer.to(device)


def place_model(
    model: nn.Module, plan: ShardingPlan, groups: MeshGroups, gather_dtype: torch.dtype | None
) -> PlacedModel:
    meta = _find_meta_on_rank_zero(model, plan)
    _move_metrics(model, groups.device)
    placer = _Placer(model, plan, groups, meta, gather_dtype)
    for slot in placer.slots:
        holders = {module for module, _ in slot.holders}
        if groups.data.name in slot.axes and not any(holders <= set(root.modules()) for root in placer.roots):
            raise ValueError(
                f"{slot.name} is tied between members of a {type(model).__name__}, so it cannot be split over the "
                "data axis. Leave that axis out of its layout, or put the members in a module with a `forward`."
            )
    with use_rank_zero_generators(groups.device) if meta else nullcontext():
        placer.visit(model)
    placer.read_slices()
    forget_recipes(model)
    unset = (slot for slot in placer.slots if slot.was_meta and slot.reader is None and is_uninitialized(slot.tensor))
    return PlacedModel(tuple(placer.units), tuple(slot.name for slot in unset))
