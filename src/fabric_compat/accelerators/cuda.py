"""Small wrappers of `torch.cuda`, for the layers above `accelerators`."""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import cache

import torch


def count_gpus() -> int:
    """Return the number of visible GPUs, without creating a CUDA context."""
    return torch.cuda.device_count()


def choose_backend(*, with_gloo: bool) -> str:
    """Return the process group backend. With a GPU that is NCCL, and gloo carries CPU tensors beside it on request."""
    if not torch.cuda.is_available():
        return "gloo"
    return "cpu:gloo,cuda:nccl" if with_gloo else "nccl"


def get_current_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.current_stream(device)


@cache
def get_side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the stream for copies. A device has only one, because the allocator keeps a memory pool per stream."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def use_stream(stream: torch.cuda.Stream) -> AbstractContextManager[object]:
    """Return a context in which CUDA work is queued on `stream`."""
    return torch.cuda.stream(stream)
