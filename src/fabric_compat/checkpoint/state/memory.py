"""Tell which tensors a restore can overwrite in place, and which of them share their memory."""

from __future__ import annotations

from itertools import chain

import torch
from torch import Tensor
from torch.nn import Module

from fabric_compat.checkpoint.store.shards import is_sharded


def is_writable(tensor: Tensor) -> bool:
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested or torch.nn.parameter.is_lazy(tensor):
        return False
    return not (tensor.is_inference() or 0 in tensor.stride())


def locate_memory(value: object) -> object:
    """Return a key that is equal for the views of the same values, or `None` unless this is plain, writable memory."""
    if not isinstance(value, Tensor) or not is_writable(value):
        return None
    local = value.detach().to_local() if is_sharded(value) else value.detach()  # type: ignore[attr-defined]
    if type(local) is not Tensor or local.is_quantized or not (local.is_cpu or local.is_cuda) or not local.numel():
        return None
    return local.device, local.data_ptr(), local.dtype, local.shape, local.stride()


def list_memory(model: Module) -> set[object]:
    """Return the keys of a model's parameters and buffers."""
    return set(map(locate_memory, chain(model.parameters(), model.buffers()))) - {None}
