"""Initialize a model that was built on the meta device."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from fabric_compat.distribution.dtensor.groups import shard_like, to_local
from fabric_compat.utils.types import Args, Kwargs

_UNSET_BYTE = 0xA5


def make_uninitialized_like(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a real tensor filled with a marker value, by which `is_uninitialized` recognizes it."""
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


def is_uninitialized(tensor: Tensor) -> bool:
    part = to_local(tensor.detach())
    if part.is_floating_point() or part.is_complex():
        return bool(part.isnan().any())
    return part.numel() > 0 and bool((part.reshape(-1).view(torch.uint8) == _UNSET_BYTE).all())


def initialise(module: nn.Module, ancestors: Sequence[nn.Module]) -> None:
    """Call the module's `reset_parameters`, as in torch, and then `_init_weights`, as in transformers and nanoGPT."""
    own = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    init_weights = next(
        filter(None, (getattr(owner, "_init_weights", None) for owner in (module, *ancestors[::-1]))), None
    )
    with torch.no_grad(), _OnFullTensors():
        if callable(own):
            own()
        if callable(init_weights) and _takes_a_module(init_weights):
            init_weights(module)
        elif callable(init_weights) and getattr(init_weights, "__self__", None) is module:
            init_weights()


def _takes_a_module(function: Callable[..., object]) -> bool:
    return bool(inspect.signature(function).parameters)


class _OnFullTensors(TorchFunctionMode):
    """Applies in-place operations to the full tensor, because every shard would draw the same random numbers.

    A module may initialize its children's weights, which are already sharded by then.
    """

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        target = args[0] if args else kwargs.get("tensor")
        writes = (name.endswith("_") and not name.endswith("__") and name != "requires_grad_") or name == "__setitem__"
        if not (writes and isinstance(target, DTensor)):
            return function(*args, **kwargs)
        given = [
            argument.full_tensor() if isinstance(argument, DTensor) else argument for argument in (target, *args[1:])
        ]
        function(*given, **kwargs) if args else function(**{**kwargs, "tensor": given[0]})
        target.to_local().copy_(shard_like(given[0], target).to_local())
        return target
