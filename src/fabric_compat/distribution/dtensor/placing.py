"""Putting rank 0's weights on the mesh, one module at a time, so that no rank ever holds the whole model."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

from fabric_compat.distribution._mesh import Axes
from fabric_compat.distribution.dtensor.groups import MeshGroups, placements_for, sharded
from fabric_compat.distribution.dtensor.initialising import initialise, is_unset, unset_like
from fabric_compat.distribution.dtensor.randomness import drawing_as_rank_zero
from fabric_compat.distribution.planning.plan import Plan

# A layer of an `nn.Sequential` is gathered by itself from this many values on.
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
class Placed:
    # The modules to which FSDP was applied, and those of them that lie in no other.
    units: tuple[Any, ...]
    roots: tuple[Any, ...]
    # What was on the meta device and has no initialiser.
    unset: tuple[str, ...]


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return chain(model.named_parameters(), model.named_buffers())


def _meta_on_rank_zero(model: nn.Module, plan: Plan) -> set[str]:
    """Also makes sure that all ranks have the same model and rules, before any of them waits for a tensor."""
    outline = [(name, tuple(tensor.shape), tensor.dtype, tensor.requires_grad) for name, tensor in _named_tensors(model)]
    digest = zlib.crc32(repr((outline, plan.weights, plan.split_outputs)).encode())
    meta = {name for name, tensor in _named_tensors(model) if tensor.is_meta and dist.get_rank() == 0}
    found: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(found, (digest, meta))
    if others := [rank for rank, (theirs, _) in enumerate(found) if theirs != found[0][0]]:
        raise ValueError(
            f"Rank {others[0]} has another {type(model).__name__} or other rules than rank 0. The names, shapes, "
            "dtypes and layouts have to be the same on all ranks."
        )
    return set(found[0][1])


def _roots(module: nn.Module) -> Iterator[nn.Module]:
    """A list or a dict of modules has no `forward` for FSDP to hook."""
    if isinstance(module, _CONTAINERS) and type(module).forward is nn.Module.forward:
        yield from (root for child in module.children() for root in _roots(child))
    else:
        yield module


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost repeated parts. Those further in, such as experts, may not run on every rank."""
    for child in module.children():
        has_parts = any(isinstance(module, (*_CONTAINERS, nn.Sequential)) for module in child.modules())
        is_large = next(child.children(), None) is not None or sum(map(torch.numel, child.parameters())) >= LARGE_LAYER
        if isinstance(module, nn.ModuleList):
            yield from _roots(child)
        elif isinstance(module, nn.Sequential) and is_large and not has_parts:
            yield child
        else:
            yield from _blocks(child)


class _Placing:
    def __init__(self, model: nn.Module, plan: Plan, grid: MeshGroups, meta: Collection[str]) -> None:
        self.grid = grid
        layouts = {weight.names[0]: grid.effective(weight.axes) for weight in plan.weights}
        slots = {id(tensor): _Slot(name, [], layouts.get(name, ()), name in meta) for name, tensor in _named_tensors(model)}
        self.slots = list(slots.values())
        self.own: dict[nn.Module, list[_Slot]] = {}
        for module in model.modules():
            for name, tensor in chain(module._parameters.items(), module._buffers.items()):
                if tensor is not None:
                    slots[id(tensor)].holders.append((module, name))
                    self.own.setdefault(module, []).append(slots[id(tensor)])
        self.roots = list(_roots(model))
        self.blocks = {block for root in self.roots for block in _blocks(root)}
        self.units: list[nn.Module] = []
        self.managed: set[_Slot] = set()
        self.visits: Counter[_Slot] = Counter()
        self.seen: set[nn.Module] = set()

    def slots_within(self, module: nn.Module) -> list[_Slot]:
        return list(dict.fromkeys(slot for module in module.modules() for slot in self.own.get(module, ())))

    def visit(self, module: nn.Module, ancestors: Sequence[nn.Module] = ()) -> None:
        self.seen.add(module)
        for child in module.children():
            if child not in self.seen:
                self.visit(child, (*ancestors, module))
        own, within = self.own.get(module, ()), self.slots_within(module)
        for slot in own:
            if slot.tensor.is_meta:
                slot.put(unset_like(slot.tensor, self.grid.device))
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
        grid, tensor = self.grid, slot.tensor
        whole = tensor.detach().to(grid.device)
        sent = whole.clone(memory_format=torch.contiguous_format) if any(slot.axes) else whole.contiguous()
        dist.broadcast(sent.view(-1).view(torch.uint8), 0)
        if not any(slot.axes):
            tensor.data = whole if sent is whole else whole.copy_(sent)
            return
        # FSDP adds the data axis to a mesh that lacks it. Then all DTensors are on one mesh, as optimizers need.
        names = tuple(axis.name for axis in grid.model_axes) if grid.data.name in slot.axes else tuple(grid.axes)
        # With one rank in a data shard, FSDP can give the model ordinary tensors, which are cheaper.
        if len(grid.partners) > 1:
            mesh = grid.mesh if len(names) == grid.mesh.ndim else grid.mesh[names]
            sent = sharded(sent, mesh, placements_for(slot.axes, mesh), grid.device)
        slot.put(nn.Parameter(sent, tensor.requires_grad))

    def shard_over_data(self, module: nn.Module, within: Sequence[_Slot]) -> None:
        data, inside = self.grid.data.name, set(module.modules())
        split = [slot for slot in within if data in slot.axes]
        own = [slot for slot in split if slot not in self.managed and all(holder in inside for holder, _ in slot.holders)]
        if not (own or (module in self.roots and not self.managed.isdisjoint(split))):
            return
        self.managed.update(own)
        dims = {id(slot.tensor): slot.axes.index(data) for slot in own}
        ignored = {other.tensor for other in within if other not in self.managed and isinstance(other.tensor, nn.Parameter)}
        fully_shard(
            module,
            mesh=self.grid.mesh[data],
            shard_placement_fn=lambda weight: Shard(dims[id(weight)]),
            ignored_params=ignored,
        )
        self.units.append(module)


def place_model(model: nn.Module, plan: Plan, grid: MeshGroups) -> Placed:
    meta = _meta_on_rank_zero(model, plan)
    placing = _Placing(model, plan, grid, meta)
    for slot in placing.slots:
        holders = {module for module, _ in slot.holders}
        if grid.data.name in slot.axes and not any(holders <= set(root.modules()) for root in placing.roots):
            raise ValueError(
                f"{slot.name} is tied between members of a {type(model).__name__}, so it cannot be split over the "
                "data axis. Leave that axis out of its layout, or put the members in a module with a `forward`."
            )
    with drawing_as_rank_zero(grid.device) if meta else nullcontext():
        placing.visit(model)
    unset = tuple(slot.name for slot in placing.slots if slot.was_meta and is_unset(slot.tensor))
    return Placed(tuple(placing.units), tuple(unit for unit in placing.units if unit in placing.roots), unset)
