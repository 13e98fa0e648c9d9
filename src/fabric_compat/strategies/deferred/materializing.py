"""Give whole tensors to a model that was built on the meta device, where no mesh does that."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fabric_compat.diagnostics.warning import warn_on_rank_zero
from fabric_compat.internals.torch_dispatch import bypass_function_modes
from fabric_compat.strategies.deferred.recipes import UNKNOWN, Recipe, find_recipe, forget_recipes, replay
from fabric_compat.strategies.deferred.uninitialized import (
    find_own_initializer,
    is_uninitialized,
    make_uninitialized,
    wrap_like,
)
from fabric_compat.utils.types import Args, Kwargs


def materialize_layer(layer: nn.Module, device: torch.device, *, is_strict: bool = True) -> None:
    """Fill the layer's own meta tensors in place, so that tied weights and optimizers keep them.

    A tensor whose values are unknown is an error, or without `is_strict` a warning. It is then filled with NaN.
    """
    tensors = {**layer._parameters, **layer._buffers}
    meta = {name: tensor for name, tensor in tensors.items() if tensor is not None and tensor.is_meta}
    recipes = {name: find_recipe([(layer, name)]) for name in meta}
    known: dict[str, Recipe] = {name: recipe for name, recipe in recipes.items() if recipe and recipe is not UNKNOWN}
    values = dict(zip(known, replay(list(known.values()), device), strict=True))
    # What the constructor has left empty may be meant for `reset_parameters`.
    known = {name: recipe for name, recipe in known.items() if recipe.reader or not is_uninitialized(values[name])}
    if isinstance(layer, nn.RNNBase):  # A tensor with a weak reference cannot be swapped.
        layer._flat_weight_refs.clear()
    for name, old in meta.items():
        if old.is_meta:  # It may have two names.
            new = values[name].to(old.dtype) if name in values else make_uninitialized(old, device)
            torch.utils.swap_tensors(old, wrap_like(new, old))  # type: ignore[no-untyped-call]
    if isinstance(layer, nn.RNNBase):
        layer._init_flat_weights()
    changed = [name for name, recipe in recipes.items() if recipe is UNKNOWN]
    unset = [name for name in meta if name not in known]
    reset = find_own_initializer(layer)
    if unset and not changed and reset is not None:
        kept = {name: meta[name].detach().clone() for name in known}
        reset()
        for name, value in kept.items():
            meta[name].detach().copy_(value)
    elif unset:
        message = (
            f"{type(layer).__name__}.{unset[0]} came from the meta device and got no values. Build and initialize the "
            "model inside the block of `init_module`"
        )
        if is_strict:
            raise ValueError(f"{message}.")
        warn_on_rank_zero(f"{message}, or load its weights before the first forward pass.")


def materialize_model(model: nn.Module, device: torch.device) -> None:
    """Fill all layers, in the order in which a mesh does, so that they get the same random numbers."""
    model.apply(lambda layer: materialize_layer(layer, device))
    forget_recipes(model)


class KeepInitializers(TorchFunctionMode):
    """Runs the functions of `torch.nn.init` that Fabric's `empty_init` skips, so that no weight is left as garbage.

    They draw from a generator of their own, so the program's later random numbers stay those that Fabric gives.
    """

    def __init__(self) -> None:
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = dict(kwargs or {})
        tensor = kwargs.get("tensor") if getattr(function, "__module__", None) == "torch.nn.init" else None
        if not isinstance(tensor, Tensor) or tensor.device.type not in ("cpu", "cuda"):
            return function(*args, **kwargs)
        if kwargs.get("generator", False) is None:
            kwargs["generator"] = self._get_generator(tensor.device)
        with bypass_function_modes():
            return function(*args, **kwargs)

    def _get_generator(self, device: torch.device) -> torch.Generator:
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(
                (torch.initial_seed() + next(_seeds)) % 2**63
            )
        return self._generators[device]


_seeds = itertools.count(2**20)
