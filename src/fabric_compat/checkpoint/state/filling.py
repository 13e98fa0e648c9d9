"""Plan how the program's state is filled from a checkpoint."""

from __future__ import annotations

import argparse
import collections
import copy
import enum
from collections.abc import Mapping, MutableMapping, MutableSequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fabric_compat.checkpoint.state.adapters import (
    StateAdapter,
)
from fabric_compat.checkpoint.state.memory import is_writable, locate_memory
from fabric_compat.checkpoint.state.restore_plan import RestorePlan, check_fields, check_shape, read_fields
from fabric_compat.checkpoint.state.tree import Leaf, Node
from fabric_compat.checkpoint.store.values import TensorRef, read_outline
from fabric_compat.utils.tree import children as get_children
from fabric_compat.utils.tree import is_dataclass_instance, rebuild_sequence, set_children

if TYPE_CHECKING:
    from numpy.typing import NDArray


def fill_state(node: Node, data: object, plan: RestorePlan, *, is_side_state: bool = False) -> object:
    """Plan the node's restore, and return the value that stands in its place once `plan` has made its changes."""
    if isinstance(node, StateAdapter):
        node.plan_restore(data, plan)
        return node
    if isinstance(node, Leaf):
        return _fill_leaf(node, data, plan, is_side_state)
    saved = read_fields(data)
    if node.may_grow and len(saved or ()) != len(node.children):
        return _fill_leaf(Leaf(node.target, node.place), data, plan, is_side_state)
    if node.is_partial:
        saved = {key: value for key, value in saved.items() if key in node.children}
    check_fields(saved, node.children, node.place, keeps_missing=plan.keeps_missing)
    values = {
        key: fill_state(child, saved[key], plan, is_side_state=is_side_state)
        for key, child in node.children.items()
        if key in saved
    }
    old = get_children(node.target, prefer_fields=True) or {}
    new = old | {key: value for key, value in values.items() if not isinstance(value, StateAdapter)}
    if isinstance(node.target, tuple):
        return rebuild_sequence(node.target, list(new.values()))
    if not (is_dataclass_instance(node.target) or isinstance(node.target, (list, MutableMapping))):
        return new
    result = node.target if is_side_state else copy.copy(node.target)
    plan.add_change(lambda: set_children(result, new, prefer_fields=True))
    return result


def _fill_leaf(leaf: Leaf, data: object, plan: RestorePlan, is_side_state: bool) -> object:
    target = leaf.target
    if not isinstance(target, (Tensor, np.ndarray)):
        value = plan.read_onto_devices(data)
        value = _add_missing(target, value) if plan.keeps_missing else value
        if isinstance(target, enum.Enum):
            return type(target)(value)
        if not (is_side_state and isinstance(target, (list, MutableMapping))):
            return _convert_like(target, value)
        if not isinstance(value, list if isinstance(target, list) else Mapping):
            raise ValueError(f"{leaf.place} is a {type(target).__name__}, but was saved as a {type(value).__name__}.")
        plan.add_change(target.clear)
        plan.add_change(lambda: target.extend(value) if isinstance(target, list) else target.update(value))
        return target
    if not isinstance(stored := read_outline(data), TensorRef):
        if target.ndim and not (isinstance(stored, np.ndarray) and stored.shape == target.shape):
            check_shape(stored, target.shape, leaf.place)
        return plan.read_full(data)  # A number has taken the place of a tensor, or the array holds text.
    check_shape(stored, target.shape, leaf.place)
    is_trained = isinstance(target, Tensor) and target.requires_grad and target.is_leaf
    identity = locate_memory(target) or id(target)
    is_free = identity not in plan.claimed and _is_writable(target)
    plan.claimed.add(identity)
    if is_free and isinstance(target, Tensor) and (stored.kind, stored.dtype) == ("tensor", target.dtype):
        plan.add_overwrite(stored, target)
        return target
    value = plan.read_full(data, {stored.key: target})
    if not ((is_free and value.dtype == target.dtype) or is_trained or is_side_state):
        return value.to(target.device) if isinstance(value, Tensor) and isinstance(target, Tensor) else value
    plan.add_change(lambda: _overwrite(target, value))
    return target


def _add_missing(template: object, value: Any) -> object:
    """Add the keys that a mapping of plain values, such as a configuration, has gained since it was saved."""
    if isinstance(template, argparse.Namespace) and isinstance(value, argparse.Namespace):
        return argparse.Namespace(**{**vars(template), **vars(value)})
    for key, item in template.items() if isinstance(template, Mapping) and isinstance(value, dict) else ():
        value[key] = _add_missing(item, value[key]) if key in value else item
    return value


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
    return bool(target.flags.writeable) if isinstance(target, np.ndarray) else is_writable(target)


def _overwrite(target: Tensor | NDArray[np.generic], value: Tensor | NDArray[np.generic]) -> None:
    if isinstance(target, Tensor):
        target.detach().copy_(torch.as_tensor(value))
    else:
        target[...] = value
