"""Walk and rebuild nested containers, such as batches, model outputs and checkpoints."""

from __future__ import annotations

import copy
import dataclasses
from collections import OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor

# Common types that never hold a tensor.
ATOMS = frozenset({int, float, bool, str, bytes, type(None), range})
# A shallow copy of any other container may share its storage with the original.
_SAFE_TO_COPY = (dict, list, deque, UserDict, UserList)

# One level of a container: its items by key, by index or by field name.
Children = dict[Any, Any]


def is_dataclass_instance(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def children(value: object, *, prefer_fields: bool = False) -> Children | None:
    """Return the items of a mapping, dataclass, list or tuple by key, name or index, and `None` for anything else.

    An object that is both a mapping and a dataclass, such as a model output of transformers, counts as a mapping
    unless `prefer_fields` is set.
    """
    if isinstance(value, Mapping) and not (prefer_fields and is_dataclass_instance(value)):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(enumerate(value)) if isinstance(value, (list, tuple)) else None


def set_children(target: Any, items: Children, *, prefer_fields: bool = False) -> None:
    """Assign `items` in place to a mutable mapping, a list or a dataclass, even a frozen one. See `children`."""
    has_fields = is_dataclass_instance(target) and (prefer_fields or not isinstance(target, Mapping))
    for key, item in items.items():
        if has_fields:
            object.__setattr__(target, key, item)
        else:
            target[key] = item


def rebuild(template: object, items: Children) -> object:
    """Return a container like `template` that holds `items`. This is the inverse of `children`.

    Mutable mappings and dataclasses are copied, and keep their class. A read-only mapping becomes a dict, and a
    list or tuple follows `rebuild_sequence`.
    """
    if isinstance(template, (list, tuple)):
        return rebuild_sequence(template, list(items.values()))
    if isinstance(template, Mapping) and not isinstance(template, MutableMapping):
        return items
    result = copy.copy(template)
    set_children(result, items)
    return result


def rebuild_sequence(template: Sequence[object], items: Sequence[object]) -> Sequence[object]:
    """Return `items` as a named tuple of the class of `template`, as a plain tuple, or else as a plain list."""
    if hasattr(template, "_fields"):
        return type(template)(*items)
    return tuple(items) if isinstance(template, tuple) else list(items)


def leaves(value: object) -> Iterator[object]:
    """Yield everything inside nested mappings, lists and tuples, in order. A dataclass counts as a leaf."""
    if isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item)
    else:
        yield value


def find_tensors(value: object) -> list[Tensor]:
    """Return the tensors that `map_tensors` would visit, in order."""
    found: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(collect, value)
    return found


def map_tensors(function: Callable[[Tensor], object], value: Any) -> Any:
    """Apply `function` to each tensor in nested mappings, sequences and dataclasses, which all keep their classes."""
    kind = type(value)
    if kind is Tensor:
        return function(value)
    if kind is tuple:
        return tuple([map_tensors(function, item) for item in value])
    if kind is dict:
        return {key: map_tensors(function, item) for key, item in value.items()}
    if kind is list:
        return [map_tensors(function, item) for item in value]
    if kind in ATOMS:
        return value
    return function(value) if isinstance(value, Tensor) else _map_custom_container(function, value)


def _map_custom_container(function: Callable[[Tensor], object], value: object) -> object:
    """Rebuild a container of another class only if a tensor in it changes, because not every class can be rebuilt."""
    if isinstance(value, Mapping):
        old = dict(value.items())
    elif isinstance(value, Sequence) and not isinstance(value, (str, bytes)):
        old = dict(enumerate(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        old = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    else:
        return value
    changed = False

    def apply(tensor: Tensor) -> object:
        nonlocal changed
        result = function(tensor)
        changed = changed or result is not tensor
        return result

    new = map_tensors(apply, old)
    return _rebuild_in_same_class(value, new) if changed else value


def _rebuild_in_same_class(value: object, items: Children) -> object:
    construct: Callable[..., object] = type(value)
    # Prefer a copy, since a constructor may take other arguments than the items. But a dict that is its own
    # `__dict__` needs its constructor, which ties the attributes to the items.
    if isinstance(value, _SAFE_TO_COPY) and getattr(value, "__dict__", None) is not value:
        with suppress(Exception):
            return _copy_with_items(value, items)
    if isinstance(value, defaultdict):
        return construct(value.default_factory, items)
    if isinstance(value, Mapping):
        return construct(OrderedDict(items))
    if isinstance(value, Sequence):
        return construct(*items.values()) if hasattr(value, "_fields") else construct(list(items.values()))
    return rebuild(value, items)


def _copy_with_items(value: Any, items: Children) -> object:
    """Copy a container and replace its items, along with any attributes that mirror them."""
    result = copy.copy(value)
    attributes = getattr(result, "__dict__", {})
    for key, item in items.items():
        if key in attributes and attributes[key] is value[key]:
            attributes[key] = item
        result[key] = item
    return result
