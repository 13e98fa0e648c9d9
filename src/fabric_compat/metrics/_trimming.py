"""Remove the samples that a distributed sampler repeated from a metric's arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fabric_compat.data.iterations import Batch, UnknownPadding
from fabric_compat.utils.tree import rebuild_sequence
from fabric_compat.utils.types import Args, Kwargs

ARRAYS = (Tensor, np.ndarray)
Arguments = tuple[Args, Kwargs]


def trim_arguments(args: Sequence[object], kwargs: Mapping[str, object], batch: Batch) -> Arguments:
    """Remove repeated samples from the arguments.

    Ranks with no repeats run the same checks, so all raise in one step.
    """
    if all(_is_switch(argument) for argument in (*args, *kwargs.values())):
        raise UnknownPadding("the batch is padded, and no argument has a row for each of its samples")
    return (
        tuple(_trim(argument, batch, f"argument {number}") for number, argument in enumerate(args, 1)),
        {name: _trim(argument, batch, f"`{name}`") for name, argument in kwargs.items()},
    )


def drop_repeated_rows(value: Any, batch: Batch, place: str) -> object:
    """Return a tensor, an array or a sequence of samples without the repeated ones."""
    if _length(value) != batch.size:
        raise UnknownPadding(f"the batch of {batch.size} is padded, and {place} {_describe(value)}")
    if not batch.repeats:
        return value
    return (
        value[batch.kept] if isinstance(value, ARRAYS) else rebuild_sequence(value, [value[row] for row in batch.kept])
    )


def _trim(value: Any, batch: Batch, place: str) -> object:
    if _is_switch(value):
        return value
    if isinstance(value, Mapping):
        return {key: _trim(item, batch, f"{place}[{key!r}]") for key, item in value.items()}
    is_sequence = isinstance(value, (list, tuple)) and len(value) > 0
    if not (is_sequence and all(isinstance(item, ARRAYS) and _length(item) == batch.size for item in value)):
        return drop_repeated_rows(value, batch, place)
    if 1 < len(value) == batch.size and not hasattr(value, "_fields"):
        raise UnknownPadding(f"the batch of {batch.size} is padded, and {place} has that length in two dimensions")
    return rebuild_sequence(value, [drop_repeated_rows(item, batch, place) for item in value])


def _is_switch(value: object) -> bool:
    """Return whether the value is a flag such as `real=True`. A number or a string may depend on the samples."""
    return value is None or isinstance(value, bool)


def _length(value: object) -> int | None:
    if isinstance(value, ARRAYS):
        return len(value) if value.ndim else None
    return len(value) if isinstance(value, (list, tuple)) else None


def _describe(value: object) -> str:
    if isinstance(value, ARRAYS):
        return f"has the shape {tuple(value.shape)}"
    return f"has {len(value)} items" if isinstance(value, (list, tuple)) else f"is one {type(value).__name__}"
