"""Joining the ranks' tensors along the first dimension."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """An empty tensor is often a placeholder, whose dtype and shape must not count."""
    filled = [tensor if tensor.ndim else tensor.reshape(1) for tensor in tensors if tensor.ndim == 0 or len(tensor)]
    if len({tensor.shape[1:] for tensor in filled}) > 1:
        raise ValueError(f"only the first dimension may differ, but the shapes are {shapes_of(filled)}")
    return torch.cat(filled) if filled else max(tensors, key=Tensor.dim)


def shapes_of(tensors: Iterable[Tensor]) -> str:
    return " and ".join(map(str, list(dict.fromkeys(tuple(tensor.shape) for tensor in tensors))[:4]))


def dealt_order(rows: Sequence[Sequence[int]]) -> Tensor:
    """Undoes a sampler that deals out samples in turn. `rows[rank][step]` is how many the rank got in that step."""
    most, keys = max((count for counts in rows for count in counts), default=0), []
    for counts in map(_tensor, rows):
        starts = torch.arange(len(counts)) * most - (counts.cumsum(0) - counts)
        keys.append(starts.repeat_interleave(counts) + torch.arange(int(counts.sum())))
    return torch.cat(keys).argsort(stable=True)


def element_order(rows: Sequence[Sequence[int]]) -> Tensor:
    """Every rank's first element, then every rank's second. `rows[rank][element]` is the length of that element."""
    keys = [torch.arange(len(counts)).repeat_interleave(_tensor(counts)) for counts in rows]
    return torch.cat(keys).argsort(stable=True)


def _tensor(counts: Sequence[int]) -> Tensor:
    return torch.tensor(counts, dtype=torch.int64)
