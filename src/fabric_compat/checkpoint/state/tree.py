"""Build a tree of the program's state, with an adapter for each object in it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fabric_compat.checkpoint.state.adapters import (
    GeneratorAdapter,
    StateAdapter,
)
from fabric_compat.checkpoint.state.loaders import LoaderAdapter, StatefulLoaderAdapter
from fabric_compat.checkpoint.state.memory import list_memory, locate_memory
from fabric_compat.checkpoint.state.metrics import MetricAdapter
from fabric_compat.checkpoint.state.models import ModuleAdapter
from fabric_compat.checkpoint.state.optimizers import OptimizerAdapter
from fabric_compat.checkpoint.state.schedulers import SchedulerAdapter
from fabric_compat.checkpoint.store.values import MAX_DEPTH, has_only_scalars
from fabric_compat.data.resume.loaders import attach_tracker, needs_tracking
from fabric_compat.data.resume.stateful import StatefulLoader, is_stateful_loader
from fabric_compat.strategies.base import keep_shards
from fabric_compat.utils import rng
from fabric_compat.utils.classes import has_base_named
from fabric_compat.utils.devices import flush_xla
from fabric_compat.utils.tree import children as get_children
from fabric_compat.utils.tree import is_dataclass_instance
from fabric_compat.utils.types import StateDict, is_stateful


@dataclasses.dataclass(frozen=True)
class Branch:
    """A container whose fields have to match those that were saved."""

    target: Any
    place: str
    children: dict[Hashable, Node]
    # True for a list of tensors whose saved length may differ, such as a loss history. It is then replaced.
    may_grow: bool = False
    # Whether `children` holds only some fields. The others are neither read nor changed.
    is_partial: bool = False
    left_out: tuple[Node, ...] = ()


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


def select_fields(tree: Branch, names: Collection[object]) -> Branch:
    """Return the tree of only these fields."""
    if isinstance(names, str):
        raise TypeError(f"only={names!r} must be a list of fields, such as only=[{names!r}].")
    if unknown := [name for name in names if name not in tree.children]:
        raise ValueError(f"only= names {unknown[0]!r}, but the fields of {tree.place} are {list(tree.children)}.")
    children = {name: child for name, child in tree.children.items() if name in names}
    left_out = tuple(child for name, child in tree.children.items() if name not in names)
    return dataclasses.replace(tree, children=children, is_partial=True, left_out=left_out)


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
    if type(value) in (list, tuple) and has_only_scalars(value):
        return Leaf(value, place)
    if needs_tracking(value) or is_stateful_loader(value):
        if not is_side_state:
            raise TypeError(f"Cannot serialize {place}, a loader. Register it: `Checkpoint(folder, {{name: loader}})`.")
        if is_stateful_loader(value):
            return StatefulLoaderAdapter(StatefulLoader(value), place)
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
    holders: dict[Hashable, Node] = {place: adapter for place, adapter in adapters.items() if adapter.metrics()}
    return Branch(
        {place: adapter.target for place, adapter in adapters.items() if place in holders}, "metrics", holders
    )


def _walk(node: Node) -> Iterator[Node]:
    yield node
    for child in node.children.values() if isinstance(node, Branch) else ():
        yield from _walk(child)


def list_adapters(trees: Mapping[str, Branch]) -> list[StateAdapter]:
    return [node for tree in trees.values() for node in _walk(tree) if isinstance(node, StateAdapter)]


def list_modules(trees: Mapping[str, Branch]) -> list[ModuleAdapter]:
    return [adapter for adapter in list_adapters(trees) if isinstance(adapter, ModuleAdapter)]


def list_reserved_memory(trees: Mapping[str, Branch]) -> set[object]:
    """Return the memory that no bare tensor may be restored into: that of models, and of fields that are left out.

    A bare tensor may be a model's own, as in `{"best": model.state_dict()}`.
    """
    left_out = [node for tree in trees.values() for child in tree.left_out for node in _walk(child)]
    models = (node.target for node in (*list_modules(trees), *left_out) if isinstance(node, ModuleAdapter))
    tensors = {locate_memory(node.target) for node in left_out if isinstance(node, Leaf)}
    return tensors.union(*map(list_memory, models))


def mark_saved_streams(trees: Mapping[str, Branch]) -> None:
    """Tell each loader whether its dataset is in the state too, and so may find its own position."""
    adapters = list_adapters(trees)
    for tracker in (adapter.target for adapter in adapters if isinstance(adapter, LoaderAdapter)):
        tracker.is_dataset_saved = any(other.target is tracker.loader.dataset for other in adapters)


def _call_on_adapters(trees: Mapping[str, Branch], function: Callable[[StateAdapter], object]) -> StateDict:
    """Call `function` on every adapter, even after an error, because other ranks may be waiting in a later one."""
    adapters = list_adapters(trees)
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


def collect_states(trees: Mapping[str, Branch]) -> StateDict:
    """Return what each adapter saves, by its place."""
    states = _call_on_adapters(trees, lambda adapter: adapter.get_saved_state())
    flush_xla()
    return states
