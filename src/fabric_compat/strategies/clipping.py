"""Making `torch.nn.utils.clip_grad_norm_` and `clip_grad_value_` see the whole of a gradient that is sharded."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fabric_compat.internals.torch_optim import intercept

BY_NORM, BY_VALUE = "clip_grad_norm_", "clip_grad_value_"
_STAND_INS: Any = WeakIdKeyDictionary()


def register_clipping(
    weights: Iterable[Tensor], ours: Mapping[str, Callable[..., Any]], announce: Callable[[], None]
) -> None:
    """When one of torch's two functions is given any of `weights`, call `announce` and then ours of that name."""
    _intercept_torch()
    _STAND_INS.update(dict.fromkeys(weights, (ours, announce)))


@cache
def _intercept_torch() -> None:
    for name in (BY_NORM, BY_VALUE):
        intercept(own := getattr(torch.nn.utils.clip_grad, name), partial(_clip, name))
        if (public := getattr(torch.nn.utils, name)) is not own:  # torch-xla puts one of its own there.
            setattr(torch.nn.utils, name, wraps(public)(partial(_clip, name, public)))


def _clip(name: str, stock: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
    weights = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    for ours, announce in filter(None, map(_STAND_INS.get, weights)):
        if name in ours:
            announce()
            return ours[name](weights, *args, **kwargs)
    return stock(weights, *args, **kwargs)


def refuse_infinite(norm: Tensor) -> None:
    if not norm.isfinite():
        raise RuntimeError("The norm of the gradients is not finite. To clip anyway, pass error_if_nonfinite=False.")
