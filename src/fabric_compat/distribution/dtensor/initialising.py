"""Giving values to a model that was built on the meta device."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from fabric_compat.distribution.dtensor.groups import local, sharded_like

_UNSET_BYTE = 0xA5


def unset_like(tensor: Tensor, device: torch.device) -> Tensor:
    """With values that show if nothing sets them."""
    blank = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    if blank.is_floating_point() or blank.is_complex():
        blank.fill_(torch.nan)
    else:
        blank.view(-1).view(torch.uint8).fill_(_UNSET_BYTE)
    if not isinstance(tensor, nn.Parameter):
        return blank
    parameter = nn.Parameter(blank, tensor.requires_grad)
    vars(parameter).update(vars(tensor))
    vars(parameter).pop("_is_hf_initialized", None)
    return parameter


def is_unset(tensor: Tensor) -> bool:
    part = local(tensor.detach())
    if part.is_floating_point() or part.is_complex():
        return bool(part.isnan().any())
    return part.numel() > 0 and bool((part.reshape(-1).view(torch.uint8) == _UNSET_BYTE).all())


def initialise(module: nn.Module, ancestors: Sequence[nn.Module]) -> None:
    """By torch's convention, and then by that of transformers and nanoGPT."""
    own = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    family = next(filter(None, (getattr(owner, "_init_weights", None) for owner in (module, *ancestors[::-1]))), None)
    with torch.no_grad(), _OnWholeTensors():
        if callable(own):
            own()
        if callable(family) and _takes_a_module(family):
            family(module)
        elif callable(family) and getattr(family, "__self__", None) is module:
            family()


def _takes_a_module(function: Callable[..., Any]) -> bool:
    return bool(inspect.signature(function).parameters)


class _OnWholeTensors(TorchFunctionMode):
    """A module may set its children's weights, which are sharded by then. Each shard would draw the same numbers."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        target = args[0] if args else kwargs.get("tensor")
        writes = (name.endswith("_") and not name.endswith("__") and name != "requires_grad_") or name == "__setitem__"
        if not (writes and isinstance(target, DTensor)):
            return function(*args, **kwargs)
        given = [argument.full_tensor() if isinstance(argument, DTensor) else argument for argument in (target, *args[1:])]
        function(*given, **kwargs) if args else function(**{**kwargs, "tensor": given[0]})
        target.to_local().copy_(sharded_like(given[0], target).to_local())
        return target
