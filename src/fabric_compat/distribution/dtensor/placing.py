"""Put rank 0's weights on the mesh one module at a time, so that no rank ever holds the full model."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

from fabric_compat.comm.collectives import all_gather_objects
from fabric_compat.distribution._mesh import Axes
from fabric_compat.distribution.dtensor.groups import MeshGroups, shard_tensor, to_placements
from fabric_compat.distribution.dtensor.initialising import initialise, is_uninitialized, make_uninitialized_like
from fabric_compat.distribution.dtensor.randomness import use_rank_zero_generators
from fabric_compat.distribution.planning.plan import ShardingPlan
from fabric_compat.utils.classes import has_base_named

if TYPE_CHECKING:
    from torch.distributed.fsdp import FSDPModule


# A layer of an `nn.Sequential` with at least this many values is an FSDP unit of its own.
LARGE_LAYER = 2**22
_CONTAINERS = (nn.ModuleList, nn.ModuleDict)


@dataclass(eq=False)
class _Slot:
    """One tensor, and the places where modules keep it."""

    name: str
    holders: list[tuple[nn.Module, str]]
    axes: Axes
    was_meta: bool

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
    # The modules to which FSDP was applied, and those of them that lie in no other.
    units: tuple[object, ...]
    roots: tuple[FSDPModule, ...]
    # What was on the meta device and has no initialiser.
    unset: tuple[str, ...]


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return chain(model.named_parameters(), model.named_buffers())


def _find_meta_on_rank_zero(model: nn.Module, plan: ShardingPlan) -> set[str]:
    """Return the names of rank 0's meta tensors, after checking that all ranks have the same model and rules."""
    outline = [
        (name, tuple(tensor.shape), tensor.dtype, tensor.requires_grad) for name, tensor in _named_tensors(model)
    ]
    digest = zlib.crc32(repr((outline, plan.weights, plan.split_outputs)).encode())
    meta = {name for name, tensor in _named_tensors(model) if tensor.is_meta and dist.get_rank() == 0}
    found = all_gather_objects((digest, meta))
    if others := [rank for rank, (theirs, _) in enumerate(found) if theirs != found[0][0]]:
        raise ValueError(
            f"Rank {others[0]} has another {type(model).__name__} or other rules than rank 0. The names, shapes, "
            "dtypes and layouts have to be the same on all ranks."
        )
    return set(found[0][1])


def _find_roots(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the modules that can be roots of FSDP. A `ModuleList` or `ModuleDict` has no `forward` to hook."""
    if isinstance(module, _CONTAINERS) and type(module).forward is nn.Module.forward:
        yield from (root for child in module.children() for root in _find_roots(child))
    else:
        yield module


def _find_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost repeated blocks. Inner ones, such as experts, may not run on every rank."""
    for child in module.children():
        has_parts = any(isinstance(layer, (*_CONTAINERS, nn.Sequential)) for layer in child.modules())
        is_large = next(child.children(), None) is not None or sum(map(torch.numel, child.parameters())) >= LARGE_LAYER
        if isinstance(module, nn.ModuleList):
            yield from _find_roots(child)
        elif isinstance(module, nn.Sequential) and is_large and not has_parts:
            yield child
        else:
            yield from _find_blocks(child)


class _Placer:
    def __init__(self, model: nn.Module, plan: ShardingPlan, groups: MeshGroups, meta: Collection[str]) -> None:
        self.groups = groups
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
        self.roots = list(_find_roots(model))
        self.blocks = {block for root in self.roots for block in _find_blocks(root)}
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
        for slot in own:
            if slot.tensor.is_meta:
                slot.put(make_uninitialized_like(slot.tensor, self.groups.device))
        # An initialiser would overwrite weights that already have their values.
        has_values = any(isinstance(other.tensor, nn.Parameter) and not other.was_meta for other in within)
        if any(other.was_meta for other in within) and not has_values:
            initialise(module, ancestors)
        for slot in own:
            self.visits[slot] += 1
            if self.visits[slot] == len(slot.holders):
                self.place(slot)
        if module in self.blocks or module in self.roots:
            self.shard_over_data(module, within)

    def place(self, slot: _Slot) -> None:
        groups, tensor = self.groups, slot.tensor
        full = tensor.detach().to(groups.device)
        sent = full.clone(memory_format=torch.contiguous_format) if any(slot.axes) else full.contiguous()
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
        fully_shard(
            module,
            mesh=self.groups.mesh[data],
            shard_placement_fn=lambda weight: Shard(dims[id(weight)]),
            ignored_params=ignored,
        )
        self.units.append(module)


def _move_metrics(model: nn.Module, device: torch.device) -> None:
    """Move the layers that keep tensors outside their parameters and buffers, as metrics do, and move them in `to`."""
    for layer in model.modules():
        if type(layer)._apply is nn.Module._apply:
            continue
        is_small = has_base_named(type(layer), "torchmetrics", "Metric") or next(layer.parameters(), None) is None
        has_values = not any(tensor.is_meta for _, tensor in _named_tensors(layer))
        if is_small and has_values:
            layer.to(device)


def place_model(model: nn.Module, plan: ShardingPlan, groups: MeshGroups) -> PlacedModel:
    meta = _find_meta_on_rank_zero(model, plan)
    _move_metrics(model, groups.device)
    placer = _Placer(model, plan, groups, meta)
    for slot in placer.slots:
        holders = {module for module, _ in slot.holders}
        if groups.data.name in slot.axes and not any(holders <= set(root.modules()) for root in placer.roots):
            raise ValueError(
                f"{slot.name} is tied between members of a {type(model).__name__}, so it cannot be split over the "
                "data axis. Leave that axis out of its layout, or put the members in a module with a `forward`."
            )
    with use_rank_zero_generators(groups.device) if meta else nullcontext():
        placer.visit(model)
    unset = tuple(slot.name for slot in placer.slots if slot.was_meta and is_uninitialized(slot.tensor))
    return PlacedModel(
        tuple(placer.units), tuple(cast("FSDPModule", unit) for unit in placer.units if unit in placer.roots), unset
    )
