"""The tensors inside nested containers."""

from __future__ import annotations

import copy
import dataclasses
from collections import OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor

ATOMS = frozenset({int, float, bool, str, bytes, type(None), range})
# A shallow copy of any other container may share its storage with the original.
_OWN_THEIR_ITEMS = (dict, list, deque, UserDict, UserList)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply `function` to each tensor in nested containers, which keep their types."""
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
    return function(value) if isinstance(value, Tensor) else _map_other(function, value)


def _map_other(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Rebuild a container of the user's own type, but only if it has to change: not every one can be rebuilt."""
    if isinstance(value, Mapping):
        old = dict(value.items())
    elif isinstance(value, Sequence) and not isinstance(value, (str, bytes)):
        old = dict(enumerate(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        old = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    else:
        return value
    changed = False

    def watched(tensor: Tensor) -> Any:
        nonlocal changed
        result = function(tensor)
        changed = changed or result is not tensor
        return result

    new = map_tensors(watched, old)
    return _rebuilt(value, new) if changed else value


def _rebuilt(value: Any, items: dict[Any, Any]) -> Any:
    kind: Any = type(value)
    # A constructor may take other arguments than the items, or be what ties the attributes to them.
    if isinstance(value, _OWN_THEIR_ITEMS) and getattr(value, "__dict__", None) is not value:
        with suppress(Exception):
            return _refilled(value, items)
    if isinstance(value, defaultdict):
        return kind(value.default_factory, items)
    if isinstance(value, Mapping):
        return kind(OrderedDict(items))
    if isinstance(value, Sequence):
        return kind(*items.values()) if hasattr(value, "_fields") else kind(list(items.values()))
    result = copy.copy(value)
    for name, item in items.items():
        object.__setattr__(result, name, item)
    return result


def _refilled(value: Any, items: dict[Any, Any]) -> Any:
    result = copy.copy(value)
    attributes = getattr(result, "__dict__", {})
    for key, item in items.items():
        if key in attributes and attributes[key] is value[key]:
            attributes[key] = item
        result[key] = item
    return result


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found
