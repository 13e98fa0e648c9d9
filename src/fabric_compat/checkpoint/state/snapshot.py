"""The program's state as a tree: taking a snapshot of it, and filling it from a checkpoint."""

from __future__ import annotations

import collections
import copy
import dataclasses
import enum
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fabric_compat.checkpoint.state.adapters import GeneratorPart, LoaderPart, MetricPart, Part, SchedulerPart, is_of
from fabric_compat.checkpoint.state.models import ModulePart, OptimizerPart
from fabric_compat.checkpoint.state.restore_plan import Reading, check_fields, check_shape
from fabric_compat.checkpoint.store.payload import Piece, Snapshot
from fabric_compat.checkpoint.store.shards import is_sharded, own_pieces
from fabric_compat.checkpoint.store.values import MAX_DEPTH, Stored, encoded
from fabric_compat.comm.data_axis import get_data_shards
from fabric_compat.data.resume.loaders import attach_tracker, is_loader
from fabric_compat.strategies.base import keep_shards
from fabric_compat.utils import rng

# Each rank keeps its own copy of a tensor up to this size, such as a running loss or the statistics of a batch norm.
SMALL_BYTES = 2**14


@dataclasses.dataclass(frozen=True)
class Branch:
    """A container whose fields have to match those that were saved."""

    target: Any
    place: str
    children: dict[Any, Node]
    # A list of bare tensors, which is replaced if it was saved with another length, as a history is.
    may_grow: bool = False


@dataclasses.dataclass(frozen=True)
class Leaf:
    """A tensor or an array, which is filled in place, or plain values, which are replaced."""

    target: Any
    place: str


Node = Branch | Leaf | Part


def _is_dataclass(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _fields_of(value: Any) -> dict[Any, Any] | None:
    if _is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    return dict(value) if isinstance(value, Mapping) else None


def tree_of(state: Any, place: str, *, is_side: bool = False) -> Branch:
    if not (isinstance(state, Mapping) or _is_dataclass(state)):
        raise TypeError(f"Cannot serialize {place}, a {type(state).__name__}. Put it in a dict or a dataclass.")
    children = {key: _node(child, f"{place}[{key!r}]", is_side, 1) for key, child in (_fields_of(state) or {}).items()}
    for child in children.values() if is_side else ():
        if isinstance(child, Leaf) and not isinstance(child.target, (Tensor, np.ndarray, list, MutableMapping)):
            raise TypeError(
                f"Cannot serialize {child.place}, a {type(child.target).__name__}, since side state is rewound in place. "
                "Register a loader, not its iterator, and put plain values in the main state."
            )
    return Branch(state, place, children)


def _part_for(value: Any, place: str) -> Part | None:
    if is_of(value, "torchmetrics", "Metric") or is_of(value, "torchmetrics", "MetricCollection"):
        return MetricPart(value, place)
    if isinstance(value, Module):
        return ModulePart(value, place)
    if isinstance(value, Optimizer) or is_of(value, "fabric", "_FabricOptimizer"):
        return OptimizerPart(value, place)
    if isinstance(value, LRScheduler):
        return SchedulerPart(value, place)
    is_stateful = all(callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict"))
    return Part(value, place) if is_stateful else None


def _node(value: Any, place: str, is_side: bool, depth: int) -> Node:
    if is_loader(value):
        if not is_side:
            raise TypeError(f"Cannot serialize {place}, a loader. Register it: `Checkpoint(folder, {{name: loader}})`.")
        return LoaderPart(attach_tracker(value, place), place)
    if isinstance(value, rng.GENERATOR_TYPES):
        return GeneratorPart(value, place)
    if (part := _part_for(value, place)) is not None:
        return part
    fields = _fields_of(value) if depth <= MAX_DEPTH else None
    children = {key: _node(child, f"{place}[{key!r}]", is_side, depth + 1) for key, child in (fields or {}).items()}
    is_fixed = (
        _is_dataclass(value)
        or hasattr(value, "_fields")
        or not all(isinstance(child, Leaf) for child in children.values())
    )
    tensors = [value for value in (fields or {}).values() if isinstance(value, (Tensor, np.ndarray))]
    if fields is None or not (is_fixed or tensors):
        return Leaf(value, place)
    is_trained = any(isinstance(tensor, Tensor) and tensor.requires_grad and tensor.is_leaf for tensor in tensors)
    return Branch(value, place, children, not (is_fixed or is_trained or isinstance(value, Mapping)))


def metrics_inside(trees: Mapping[str, Branch]) -> Branch:
    """The metrics that are attributes of modules. They are stored apart, so that a module's keys stay its own."""
    modules = [part for tree in trees.values() for part in _parts(tree) if isinstance(part, ModulePart)]
    parts = {module.place: MetricPart(module.target, f"the metrics in {module.place}") for module in modules}
    holders: dict[Any, Node] = {place: adapter for place, adapter in parts.items() if adapter.metrics()}
    return Branch({place: parts[place].target for place in holders}, "metrics", holders)


def _parts(node: Node) -> Iterator[Part]:
    if isinstance(node, Branch):
        yield from (part for child in node.children.values() for part in _parts(child))
    elif isinstance(node, Part):
        yield node


def _for_each_part(trees: Mapping[str, Branch], function: Callable[[Part], Any]) -> dict[str, Any]:
    """A rank on which one part fails goes on to the others, in which the other ranks may be waiting for it."""
    parts = [part for tree in trees.values() for part in _parts(tree)]
    results, errors = {}, []
    for part in parts:
        try:
            if isinstance(part, OptimizerPart):
                part.find_root([part for part in parts if isinstance(part, ModulePart)])
            with keep_shards():
                results[part.place] = function(part)
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return results


def look_at(trees: Mapping[str, Branch]) -> None:
    _for_each_part(trees, lambda part: part.look())


def snapshot_of(trees: Mapping[str, Branch]) -> Snapshot:
    states = _for_each_part(trees, lambda part: part.saved())
    pieces: list[Piece] = []

    def encode(node: Node, is_per_rank: bool) -> Any:
        def keep(key: str, tensor: Tensor) -> None:
            if is_sharded(tensor):
                pieces.extend(Piece(key, piece, offsets) for offsets, piece in own_pieces(key, tensor))
            elif is_per_rank or getattr(node, "is_per_rank", False) or tensor.nbytes <= SMALL_BYTES:
                pieces.append(Piece(key, tensor))
            else:
                pieces.append(Piece(key, tensor, sharing="if equal" if isinstance(node, Leaf) else "if shaped alike"))

        if not isinstance(node, Branch):
            return encoded(states[node.place] if isinstance(node, Part) else node.target, node.place, keep)
        children = {key: encode(child, is_per_rank) for key, child in node.children.items()}
        if isinstance(node.target, (list, tuple)):
            items = list(children.values())
            return items if isinstance(node.target, list) else {"type": "tuple", "value": items}
        pairs = [[encoded(key, node.place, keep), child] for key, child in children.items()]
        return {"type": "dict", "value": pairs, "versions": None}

    tree = {name: encode(tree, name == "side") for name, tree in trees.items()}
    tree["random"] = encode(Leaf(rng.get_states(rng.get_process_generators()), "random"), True)
    if (shards := get_data_shards()) is not None:
        tree["data_shards"] = shards
    return Snapshot(tree, tuple(pieces))


def saved_fields(data: Any, reading: Reading) -> Any:
    """One level of a saved container, with the rest left as it is in the file."""
    if isinstance(data, list):
        return dict(enumerate(data))
    if not isinstance(data, dict) or data["type"] not in ("dict", "ordered", "counter", "tuple"):
        return None
    pairs = enumerate(data["value"]) if data["type"] == "tuple" else data["value"]
    return {reading.outline(key): value for key, value in pairs}


def filled(node: Node, data: Any, reading: Reading, claimed: set[int], *, is_side: bool = False) -> Any:
    """What will stand in the node's place once `reading` has made its changes."""
    if isinstance(node, Part):
        node.plan(data, reading)
        return node
    if isinstance(node, Leaf):
        return _filled_leaf(node, data, reading, claimed, is_side)
    saved = saved_fields(data, reading)
    if node.may_grow and len(saved or ()) != len(node.children):
        return _filled_leaf(Leaf(node.target, node.place), data, reading, claimed, is_side)
    check_fields(saved, node.children, node.place)
    values = {key: filled(child, saved[key], reading, claimed, is_side=is_side) for key, child in node.children.items()}
    old = _fields_of(node.target) or {}
    new = {key: old[key] if isinstance(value, Part) else value for key, value in values.items()}
    if isinstance(node.target, tuple):
        return type(node.target)(*new.values()) if hasattr(node.target, "_fields") else tuple(new.values())
    if not (_is_dataclass(node.target) or isinstance(node.target, (list, MutableMapping))):
        return new
    result = node.target if is_side else copy.copy(node.target)
    reading.then(lambda: _set_fields(result, new))
    return result


def _set_fields(target: Any, values: Mapping[Any, Any]) -> None:
    for key, value in values.items():
        if _is_dataclass(target):
            object.__setattr__(target, key, value)
        else:
            target[key] = value


def _filled_leaf(leaf: Leaf, data: Any, reading: Reading, claimed: set[int], is_side: bool) -> Any:
    target = leaf.target
    if not isinstance(target, (Tensor, np.ndarray)):
        value = reading.whole(data)
        if isinstance(target, enum.Enum):
            return type(target)(value)
        if isinstance(target, collections.defaultdict) and isinstance(value, Mapping) and not is_side:
            return collections.defaultdict(target.default_factory, value)
        if not (is_side and isinstance(target, (list, MutableMapping))):
            return value
        if not isinstance(value, list if isinstance(target, list) else Mapping):
            raise ValueError(f"{leaf.place} is a {type(target).__name__}, but was saved as a {type(value).__name__}.")
        reading.then(target.clear)
        reading.then(lambda: target.extend(value) if isinstance(target, list) else target.update(value))
        return target
    if not isinstance(stored := reading.outline(data), Stored):
        if target.ndim and not (isinstance(stored, np.ndarray) and stored.shape == target.shape):
            check_shape(stored, target.shape, leaf.place)
        return reading.whole(data)  # A number has taken the place of a tensor, or the array holds text.
    check_shape(stored, target.shape, leaf.place)
    value = reading.whole(data, {stored.key: target})
    is_trained = isinstance(target, Tensor) and target.requires_grad and target.is_leaf
    is_alike = value.dtype == target.dtype and id(target) not in claimed and _is_writable(target)
    claimed.add(id(target))
    if not (is_alike or is_trained or is_side):
        return value.to(target.device) if isinstance(value, Tensor) and isinstance(target, Tensor) else value
    reading.then(lambda: _overwrite(target, value))
    return target


def _is_writable(target: Any) -> bool:
    if isinstance(target, np.ndarray):
        return bool(target.flags.writeable)
    return target.layout is torch.strided and not (target.is_meta or target.is_inference() or 0 in target.stride())


def _overwrite(target: Any, value: Any) -> None:
    if isinstance(target, Tensor):
        target.detach().copy_(torch.as_tensor(value))
    else:
        target[...] = value
