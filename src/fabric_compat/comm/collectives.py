"""Agree across ranks through collectives.

Every rank of the group must make these calls in the same order, from the thread that trains. A background thread has
to use `store` instead.
"""

from __future__ import annotations

from typing import TypeVar

import torch
import torch.distributed as dist
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from fabric_compat.utils.devices import find_own_gpu

T = TypeVar("T")


def is_distributed() -> bool:
    """Return whether this process has joined a process group."""
    return dist.is_available() and dist.is_initialized()


def all_gather_objects(value: T, group: dist.ProcessGroup | None = None) -> list[T]:
    """Return the picklable `value` of every rank of `group`, in the order of the ranks."""
    values = [value] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values


class _Placeholder:
    """Stands for a tensor that is sent by itself."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype = tensor.shape, tensor.dtype


def all_gather_to_cpu(value: T) -> list[T]:
    """Do what `all_gather_objects` does, but put the tensors on the CPU, and hold only one at a time on the GPU."""
    own: list[Tensor] = []

    def set_aside(tensor: Tensor) -> object:
        if not tensor.is_cuda or tensor.layout is not torch.strided:
            return tensor.cpu()
        own.append(tensor.detach())
        return _Placeholder(tensor)

    def receive(placeholder: _Placeholder, rank: int) -> Tensor:
        is_own, device = rank == dist.get_rank(), find_own_gpu()
        tensor = (
            own.pop(0).contiguous()
            if is_own
            else torch.empty(placeholder.shape, dtype=placeholder.dtype, device=device)
        )
        dist.broadcast(tensor.view(-1).view(torch.uint8), rank)
        return tensor.cpu()

    outlines = all_gather_objects(apply_to_collection(value, Tensor, set_aside))
    return [apply_to_collection(outline, _Placeholder, receive, rank) for rank, outline in enumerate(outlines)]


def has_cpu_backend(group: dist.ProcessGroup | None = None) -> bool:
    """Return whether the group carries CPU tensors, which can be read without waiting for a GPU."""
    return any(name in dist.get_backend(group) for name in ("gloo", "mpi"))
