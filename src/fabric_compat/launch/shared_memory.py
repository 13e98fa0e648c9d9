"""Give each spawned rank its own weights.

Spawning puts CPU tensors in shared memory, where every rank would apply its optimizer step to the same weights.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice
from types import ModuleType

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

_SEARCH_DEPTH = 5
_SEARCH_WIDTH = 100


def unshare_weights(objects: Iterable[object]) -> None:
    """Give this process its own weights, buffers and optimizer state. Data sets stay shared."""
    for value in objects:
        for tensor in _list_trained_tensors(value):
            if tensor.device.type == "cpu" and not tensor.is_sparse and tensor.is_shared():  # type: ignore[no-untyped-call]
                tensor.data = tensor.data.clone()


def _list_trained_tensors(value: object) -> Iterator[Tensor]:
    # `type`, because `isinstance` wakes up lazy proxies.
    if issubclass(type(value), Module) and isinstance(value, Module) and hasattr(value, "_buffers"):
        yield from (*value.parameters(recurse=False), *value.buffers(recurse=False))
    elif issubclass(type(value), Optimizer) and isinstance(value, Optimizer):
        yield from (tensor for group in value.param_groups for tensor in group["params"])
        states = (state for state in value.state.values() if isinstance(state, dict))
        yield from (item for state in states for item in state.values() if isinstance(item, Tensor))


def find_trainable_module(value: object) -> Module | None:
    """Look a few levels into containers and attributes for a model with trainable weights."""
    level, seen = [value], set()
    for _ in range(_SEARCH_DEPTH):
        below: list[object] = []
        for candidate in level:
            if isinstance(candidate, Module) and any(weight.requires_grad for weight in candidate.parameters()):
                return candidate
            if id(candidate) not in seen:
                seen.add(id(candidate))
                below.extend(islice(_list_members(candidate), _SEARCH_WIDTH))
        level = below
    return None


def _list_members(value: object) -> Iterable[object]:
    if isinstance(value, (type, ModuleType)):
        return ()
    if isinstance(value, (list, tuple)):
        return value
    return (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
