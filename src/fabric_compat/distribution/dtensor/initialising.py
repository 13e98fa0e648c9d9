"""Initialize a model that was built on the meta device without `init_module`, by its initializer methods."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from fabric_compat.distribution.dtensor.groups import shard_like
from fabric_compat.strategies.deferred.uninitialized import find_own_initializer
from fabric_compat.utils.types import Args, Kwargs


def initialise(module: nn.Module, ancestors: Sequence[nn.Module]) -> None:
    """Call the module's `reset_parameters`, as in torch, and then `_init_weights`, as in transformers and nanoGPT."""
    if len(ancestors) > 1 and ancestors[-2]._modules.get("lora_B") is ancestors[-1]:
        for weight in module.parameters():  # peft does this in its constructor, so that an adapter starts as no change.
            nn.init.zeros_(weight)
        return
    own = find_own_initializer(module)
    init_weights = next(
        filter(None, (getattr(owner, "_init_weights", None) for owner in (module, *ancestors[::-1]))), None
    )
    with torch.no_grad(), _OnFullTensors():
        if own is not None:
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
