"""Make `torch.nn.utils.clip_grad_norm_` and `clip_grad_value_` work on the full gradient of a sharded parameter."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from functools import cache, partial, wraps
from typing import cast

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fabric_compat.internals.torch_optim import intercept_clipping
from fabric_compat.utils import patches

BY_NORM, BY_VALUE = "clip_grad_norm_", "clip_grad_value_"
# Takes the arguments of one of torch's two functions.
ClipFunction = Callable[..., Tensor | None]
_REGISTERED = cast(
    "MutableMapping[Tensor, tuple[Mapping[str, ClipFunction], Callable[[], None]]]", WeakIdKeyDictionary()
)


def register_clipping(
    params: Iterable[Tensor], functions: Mapping[str, ClipFunction], on_clip: Callable[[], None]
) -> None:
    """When torch's `BY_NORM` or `BY_VALUE` gets any of `params`, call `on_clip` and then `functions[name]` instead."""
    _intercept_torch()
    _REGISTERED.update(dict.fromkeys(params, (functions, on_clip)))


@cache
def _intercept_torch() -> None:
    for name in (BY_NORM, BY_VALUE):
        intercept_clipping(original := getattr(torch.nn.utils.clip_grad, name), partial(_dispatch, name))
        if (public := getattr(torch.nn.utils, name)) is not original:  # torch-xla puts its own function there.
            wrapper = wraps(public)(partial(_dispatch, name, public))
            patches.GRADIENT_CLIPPING.set_attribute(torch.nn.utils, name, wrapper)


def _dispatch(
    name: str, original: ClipFunction, parameters: Tensor | Iterable[Tensor], *args: object, **kwargs: object
) -> Tensor | None:
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    for functions, on_clip in filter(None, map(_REGISTERED.get, params)):
        if name in functions:
            on_clip()
            return functions[name](params, *args, **kwargs)
    return original(params, *args, **kwargs)


@torch.no_grad()
def clip_by_norm(
    params: Sequence[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    total_norm: Callable[[Sequence[Tensor], float, bool | None], Tensor],
    scale: Callable[[Sequence[Tensor], float, Tensor, bool | None], object] | None = None,
) -> Tensor:
    """Do what `clip_grad_norm_` does, for sharded gradients. A strategy binds the last two arguments with `partial`.

    `total_norm(params, norm_type, foreach)` returns the norm of the full gradients, the same on every rank.
    `scale` replaces torch's `clip_grads_with_norm_`, for a strategy whose shards are not plain tensors in `.grad`.
    """
    norm = total_norm(params, norm_type, foreach)
    if error_if_nonfinite:
        check_finite_norm(norm)
    (scale or torch.nn.utils.clip_grads_with_norm_)(params, max_norm, norm, foreach)
    return norm


def check_finite_norm(norm: Tensor) -> None:
    if not norm.isfinite():
        raise RuntimeError("The norm of the gradients is not finite. To clip anyway, pass error_if_nonfinite=False.")
