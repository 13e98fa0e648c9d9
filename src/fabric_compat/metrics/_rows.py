"""Concatenate the ranks' tensors along the first dimension, and restore the order of their samples."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


def concatenate(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate the tensors that have rows. An empty one is often a placeholder with a wrong dtype and shape."""
    filled = [tensor if tensor.ndim else tensor.reshape(1) for tensor in tensors if tensor.ndim == 0 or len(tensor)]
    if len({tensor.shape[1:] for tensor in filled}) > 1:
        raise ValueError(f"only the first dimension may differ, but the shapes are {format_shapes(filled)}")
    return torch.cat(filled) if filled else max(tensors, key=Tensor.dim)


def format_shapes(tensors: Iterable[Tensor]) -> str:
    return " and ".join(map(str, list(dict.fromkeys(tuple(tensor.shape) for tensor in tensors))[:4]))


def undo_round_robin(rows: Sequence[Sequence[int]]) -> Tensor:
    """Return the permutation that undoes a round-robin sampler. `rows[rank][step]` counts that batch's samples."""
    most, keys = max((count for counts in rows for count in counts), default=0), []
    for counts in map(_tensor, rows):
        starts = torch.arange(len(counts)) * most - (counts.cumsum(0) - counts)
        keys.append(starts.repeat_interleave(counts) + torch.arange(int(counts.sum())))
    return torch.cat(keys).argsort(stable=True)


def order_by_element(rows: Sequence[Sequence[int]]) -> Tensor:
    """Return the permutation that puts every rank's first element first. `rows[rank][element]` is its length."""
    keys = [torch.arange(len(counts)).repeat_interleave(_tensor(counts)) for counts in rows]
    return torch.cat(keys).argsort(stable=True)


def _tensor(counts: Sequence[int]) -> Tensor:
    return torch.tensor(counts, dtype=torch.int64)
