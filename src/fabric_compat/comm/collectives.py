"""Agree across ranks through collectives.

Every rank of the group must make these calls in the same order, from the thread that trains. A background thread has
to use `store` instead.
"""

from __future__ import annotations

from typing import TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def is_distributed() -> bool:
    """Return whether this process has joined a process group."""
    return dist.is_available() and dist.is_initialized()


def all_gather_objects(value: T, group: dist.ProcessGroup | None = None) -> list[T]:
    """Return the picklable `value` of every rank of `group`, in the order of the ranks."""
    values = [value] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values


def is_true_on_any_rank(flag: bool) -> bool:
    """Return whether any rank passed `True`. This costs one `all_reduce` of one number."""
    if not is_distributed():
        return flag
    reduces_on_cpu = "gloo" in str(dist.get_backend()) or not torch.cuda.is_available()
    maximum = torch.tensor(int(flag), device="cpu" if reduces_on_cpu else "cuda")
    dist.all_reduce(maximum, dist.ReduceOp.MAX)
    return bool(maximum)
