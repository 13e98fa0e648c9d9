"""Build a tree of the program's state, take a snapshot of it, and fill it from a checkpoint."""

from __future__ import annotations

import collections
import copy
import dataclasses
import enum
from collections.abc import Callable, Iterator, Mapping, MutableMapping, MutableSequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fabric_compat.checkpoint.state.adapters import (
    GeneratorAdapter,
    LoaderAdapter,
    MetricAdapter,
    StateAdapter,
    is_stateful,
)
from fabric_compat.checkpoint.state.freezing import describe_freezing
from fabric_compat.checkpoint.state.models import ModuleAdapter, OptimizerAdapter
from fabric_compat.checkpoint.state.restore_plan import RestorePlan, check_fields, check_shape, read_fields
from fabric_compat.checkpoint.state.schedulers import SchedulerAdapter
from fabric_compat.checkpoint.store.payload import Piece, Snapshot
from fabric_compat.checkpoint.store.shards import is_sharded, list_own_pieces
from fabric_compat.checkpoint.store.values import MAX_DEPTH, TensorRef, encode_value
from fabric_compat.comm.data_axis import get_data_shards
from fabric_compat.data.resume.loaders import attach_tracker, needs_tracking
from fabric_compat.strategies.base import keep_shards
from fabric_compat.utils import rng
from fabric_compat.utils.classes import has_base_named
from fabric_compat.utils.devices import flush_xla
from fabric_compat.utils.tree import children as get_children
from fabric_compat.utils.tree import is_dataclass_instance, rebuild_sequence, set_children

if TYPE_CHECKING:
    from numpy.typing import NDArray


# Each rank keeps its own copy of a tensor up to this size, such as a running loss or the statistics of a batch norm.
SMALL_BYTES = 2**14


@dataclasses.dataclass(frozen=True)
class Branch:
    """A container whose fields have to match those that were saved."""

    target: Any
    place: str
    children: dict[Any, Node]
    # True for a list of tensors whose saved length may differ, such as a loss history. It is then replaced.
    may_grow: bool = False


@dataclasses.dataclass(frozen=True)
class Leaf:
    """A tensor or an array, which is filled in place, or plain values, which are replaced."""

    target: Any
    place: str


Node = Branch | Leaf | StateAdapter


def build_tree(state: object, place: str, *, is_side_state: bool = False) -> Branch:
    if not (isinstance(state, Mapping) or is_dataclass_instance(state)):
        raise TypeError(f"Cannot serialize {place}, a {type(state).__name__}. Put it in a dict or a dataclass.")
    children = {
        key: _build_node(child, f"{place}[{key!r}]", is_side_state, 1)
        for key, child in (get_children(state, prefer_fields=True) or {}).items()
    }
    for child in children.values() if is_side_state else ():
        if isinstance(child, Leaf) and not isinstance(child.target, (Tensor, np.ndarray, list, MutableMapping)):
            raise TypeError(
                f"Cannot serialize {child.place}, a {type(child.target).__name__}, "
                "since side state is rewound in place. "
                "Register a loader, not its iterator, and put plain values in the main state."
            )
    return Branch(state, place, children)


def _make_adapter(value: object, place: str) -> StateAdapter | None:
    if has_base_named(type(value), "torchmetrics", "Metric") or has_base_named(
        type(value), "torchmetrics", "MetricCollection"
    ):
        return MetricAdapter(value, place)
    if isinstance(value, Module):
        return ModuleAdapter(value, place)
    if isinstance(value, Optimizer) or has_base_named(type(value), "fabric", "_FabricOptimizer"):
        return OptimizerAdapter(value, place)
    if isinstance(value, LRScheduler):
        return SchedulerAdapter(value, place)
    return StateAdapter(value, place) if is_stateful(value) else None


def _build_node(value: object, place: str, is_side_state: bool, depth: int) -> Node:
    if needs_tracking(value):
        if not is_side_state:
            raise TypeError(f"Cannot serialize {place}, a loader. Register it: `Checkpoint(folder, {{name: loader}})`.")
        return LoaderAdapter(attach_tracker(value, place), place)
    if isinstance(value, rng.GENERATOR_TYPES):
        return GeneratorAdapter(value, place)
    if (adapter := _make_adapter(value, place)) is not None:
        return adapter
    fields = get_children(value, prefer_fields=True) if depth <= MAX_DEPTH else None
    children = {
        key: _build_node(child, f"{place}[{key!r}]", is_side_state, depth + 1) for key, child in (fields or {}).items()
    }
    is_fixed = (
        is_dataclass_instance(value)
        or hasattr(value, "_fields")
        or not all(isinstance(child, Leaf) for child in children.values())
    )
    tensors = [field for field in (fields or {}).values() if isinstance(field, (Tensor, np.ndarray))]
    if fields is None or not (is_fixed or tensors):
        return Leaf(value, place)
    is_trained = any(isinstance(tensor, Tensor) and tensor.requires_grad and tensor.is_leaf for tensor in tensors)
    return Branch(value, place, children, not (is_fixed or is_trained or isinstance(value, Mapping)))


def find_module_metrics(trees: Mapping[str, Branch]) -> Branch:
    """Return the metrics that are attributes of modules. They are stored apart from the modules' own keys."""
    modules = list_modules(trees)
    adapters = {module.place: MetricAdapter(module.target, f"the metrics in {module.place}") for module in modules}
    holders: dict[Any, Node] = {place: adapter for place, adapter in adapters.items() if adapter.metrics()}
    return Branch({place: adapters[place].target for place in holders}, "metrics", holders)


def _list_adapters(node: Node) -> Iterator[StateAdapter]:
    if isinstance(node, Branch):
        yield from (adapter for child in node.children.values() for adapter in _list_adapters(child))
    elif isinstance(node, StateAdapter):
        yield node


def list_modules(trees: Mapping[str, Branch]) -> list[ModuleAdapter]:
    return [
        adapter for tree in trees.values() for adapter in _list_adapters(tree) if isinstance(adapter, ModuleAdapter)
    ]


def mark_saved_streams(trees: Mapping[str, Branch]) -> None:
    """Tell each loader whether its dataset is in the state too, and so may find its own position."""
    adapters = [adapter for tree in trees.values() for adapter in _list_adapters(tree)]
    for tracker in (adapter.target for adapter in adapters if isinstance(adapter, LoaderAdapter)):
        tracker.is_dataset_saved = any(other.target is tracker.loader.dataset for other in adapters)


def _call_on_adapters(trees: Mapping[str, Branch], function: Callable[[StateAdapter], object]) -> dict[str, object]:
    """Call `function` on every adapter, even after an error, because other ranks may be waiting in a later one."""
    adapters = [adapter for tree in trees.values() for adapter in _list_adapters(tree)]
    results, errors = {}, []
    for adapter in adapters:
        try:
            if isinstance(adapter, OptimizerAdapter):
                adapter.find_root([other for other in adapters if isinstance(other, ModuleAdapter)])
            with keep_shards():
                results[adapter.place] = function(adapter)
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return results


def inspect_state(trees: Mapping[str, Branch]) -> None:
    _call_on_adapters(trees, lambda adapter: adapter.inspect())


def take_snapshot(trees: Mapping[str, Branch]) -> Snapshot:
    encoder = _Encoder(_call_on_adapters(trees, lambda adapter: adapter.get_saved_state()))
    flush_xla()
    tree = {name: encoder.encode(branch, name == "side") for name, branch in trees.items()}
    tree["random"] = encoder.encode(Leaf(rng.get_states(rng.get_process_generators()), "random"), True)
    tree["freezing"] = {module.place: describe_freezing(module.target) for module in list_modules(trees)}
    if (shards := get_data_shards()) is not None:
        tree["data_shards"] = shards
    return Snapshot(tree, tuple(encoder.pieces))


class _Encoder:
    """Turns nodes into JSON data and collects their tensors.

    A recursive closure would be a reference cycle, and would keep those tensors until the next garbage collection.
    """

    def __init__(self, states: Mapping[str, object]) -> None:
        self._states = states
        self.pieces: list[Piece] = []

    def encode(self, node: Node, is_per_rank: bool) -> object:
        keep = partial(self._keep, node, is_per_rank)
        if not isinstance(node, Branch):
            value = self._states[node.place] if isinstance(node, StateAdapter) else node.target
            return encode_value(value, node.place, keep)
        children = {key: self.encode(child, is_per_rank) for key, child in node.children.items()}
        if isinstance(node.target, (list, tuple)):
            items = list(children.values())
            return items if isinstance(node.target, list) else {"type": "tuple", "value": items}
        pairs = [[encode_value(key, node.place, keep), child] for key, child in children.items()]
        return {"type": "dict", "value": pairs, "versions": None}

    def _keep(self, node: Node, is_per_rank: bool, key: str, tensor: Tensor) -> None:
        if is_sharded(tensor):
            self.pieces.extend(Piece(key, piece, offsets) for offsets, piece in list_own_pieces(key, tensor))
        elif is_per_rank or getattr(node, "is_per_rank", False) or tensor.nbytes <= SMALL_BYTES:
            self.pieces.append(Piece(key, tensor))
        else:
            self.pieces.append(Piece(key, tensor, sharing="if equal" if isinstance(node, Leaf) else "if shaped alike"))


def fill_state(
    node: Node, data: object, plan: RestorePlan, claimed: set[int], *, is_side_state: bool = False
) -> object:
    """Plan the node's restore, and return the value that stands in its place once `plan` has made its changes."""
    if isinstance(node, StateAdapter):
        node.plan_restore(data, plan)
        return node
    if isinstance(node, Leaf):
        return _fill_leaf(node, data, plan, claimed, is_side_state)
    saved = read_fields(data, plan)
    if node.may_grow and len(saved or ()) != len(node.children):
        return _fill_leaf(Leaf(node.target, node.place), data, plan, claimed, is_side_state)
    check_fields(saved, node.children, node.place)
    values = {
        key: fill_state(child, saved[key], plan, claimed, is_side_state=is_side_state)
        for key, child in node.children.items()
    }
    old = get_children(node.target, prefer_fields=True) or {}
    new = {key: old[key] if isinstance(value, StateAdapter) else value for key, value in values.items()}
    if isinstance(node.target, tuple):
        return rebuild_sequence(node.target, list(new.values()))
    if not (is_dataclass_instance(node.target) or isinstance(node.target, (list, MutableMapping))):
        return new
    result = node.target if is_side_state else copy.copy(node.target)
    plan.add_change(lambda: set_children(result, new, prefer_fields=True))
    return result


def _fill_leaf(leaf: Leaf, data: object, plan: RestorePlan, claimed: set[int], is_side_state: bool) -> object:
    target = leaf.target
    if not isinstance(target, (Tensor, np.ndarray)):
        value = plan.read_onto_devices(data)
        if isinstance(target, enum.Enum):
            return type(target)(value)
        if not (is_side_state and isinstance(target, (list, MutableMapping))):
            return _convert_like(target, value)
        if not isinstance(value, list if isinstance(target, list) else Mapping):
            raise ValueError(f"{leaf.place} is a {type(target).__name__}, but was saved as a {type(value).__name__}.")
        plan.add_change(target.clear)
        plan.add_change(lambda: target.extend(value) if isinstance(target, list) else target.update(value))
        return target
    if not isinstance(stored := plan.read_outline(data), TensorRef):
        if target.ndim and not (isinstance(stored, np.ndarray) and stored.shape == target.shape):
            check_shape(stored, target.shape, leaf.place)
        return plan.read_full(data)  # A number has taken the place of a tensor, or the array holds text.
    check_shape(stored, target.shape, leaf.place)
    value = plan.read_full(data, {stored.key: target})
    is_trained = isinstance(target, Tensor) and target.requires_grad and target.is_leaf
    is_alike = value.dtype == target.dtype and id(target) not in claimed and _is_writable(target)
    claimed.add(id(target))
    if not (is_alike or is_trained or is_side_state):
        return value.to(target.device) if isinstance(value, Tensor) and isinstance(target, Tensor) else value
    plan.add_change(lambda: _overwrite(target, value))
    return target


def _convert_like(template: Any, value: Any) -> Any:
    """Give saved lists and dicts the classes that they have in the template, such as those of a configuration."""
    items: Any
    if isinstance(template, MutableMapping) and isinstance(value, dict):
        own = dict(template)
        items = type(value)({key: _convert_like(own.get(key), item) for key, item in value.items()})
    elif isinstance(template, MutableSequence) and isinstance(value, list):
        items = [*map(_convert_like, template, value), *value[len(template) :]]
    else:
        return value
    if isinstance(template, collections.defaultdict):
        return collections.defaultdict(template.default_factory, items)
    if type(template).__module__ not in ("builtins", "collections"):
        construct: Any = type(template)
        for by_keywords in (False, True):
            with suppress(Exception):  # The class may need other arguments, or take these for something else.
                if len(result := construct(**items) if by_keywords else construct(items)) == len(items):
                    return result
    return items


def _is_writable(target: Tensor | NDArray[np.generic]) -> bool:
    if isinstance(target, np.ndarray):
        return bool(target.flags.writeable)
    return target.layout is torch.strided and not (target.is_meta or target.is_inference() or 0 in target.stride())


def _overwrite(target: Tensor | NDArray[np.generic], value: Tensor | NDArray[np.generic]) -> None:
    if isinstance(target, Tensor):
        target.detach().copy_(torch.as_tensor(value))
    else:
        target[...] = value
