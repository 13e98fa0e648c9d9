"""Leaving the repeated samples out of a metric's arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fabric_compat.data.iterations import Batch, UnknownPadding

ARRAYS = (Tensor, np.ndarray)
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def trimmed(args: Sequence[Any], kwargs: Mapping[str, Any], batch: Batch) -> Arguments:
    """Ranks without repeats check too, so that all raise in the same step."""
    if all(_is_switch(argument) for argument in (*args, *kwargs.values())):
        raise UnknownPadding("the batch is padded, and no argument has a row for each of its samples")
    return (
        tuple(_trim(argument, batch, f"argument {number}") for number, argument in enumerate(args, 1)),
        {name: _trim(argument, batch, f"`{name}`") for name, argument in kwargs.items()},
    )


def kept_rows(value: Any, batch: Batch, place: str) -> Any:
    """Of a tensor, an array or a sequence of samples."""
    if _length(value) != batch.size:
        raise UnknownPadding(f"the batch of {batch.size} is padded, and {place} {_described(value)}")
    if not batch.repeats:
        return value
    return value[batch.kept] if isinstance(value, ARRAYS) else like(value, [value[row] for row in batch.kept])


def like(sequence: Sequence[Any], items: list[Any]) -> Any:
    if hasattr(sequence, "_fields"):
        return type(sequence)(*items)
    return tuple(items) if isinstance(sequence, tuple) else items


def _trim(value: Any, batch: Batch, place: str) -> Any:
    if _is_switch(value):
        return value
    if isinstance(value, Mapping):
        return {key: _trim(item, batch, f"{place}[{key!r}]") for key, item in value.items()}
    is_sequence = isinstance(value, (list, tuple)) and len(value) > 0
    if not (is_sequence and all(isinstance(item, ARRAYS) and _length(item) == batch.size for item in value)):
        return kept_rows(value, batch, place)
    if 1 < len(value) == batch.size and not hasattr(value, "_fields"):
        raise UnknownPadding(f"the batch of {batch.size} is padded, and {place} has that length in two dimensions")
    return like(value, [kept_rows(item, batch, place) for item in value])


def _is_switch(value: object) -> bool:
    """Such as `real=True`. A number or a string may be made from the samples."""
    return value is None or isinstance(value, bool)


def _length(value: object) -> int | None:
    if isinstance(value, ARRAYS):
        return len(value) if value.ndim else None
    return len(value) if isinstance(value, (list, tuple)) else None


def _described(value: object) -> str:
    if isinstance(value, ARRAYS):
        return f"has the shape {tuple(value.shape)}"
    return f"has {len(value)} items" if isinstance(value, (list, tuple)) else f"is one {type(value).__name__}"
