"""The seeded results of `torch.nn.init` that have changed."""

from __future__ import annotations

import math
import sys
from typing import TYPE_CHECKING

from fabric_compat.bridges.table import bridge_result

if TYPE_CHECKING:
    from torch import Generator, Tensor


def samples_by_rejection() -> bool:
    """Return whether the installed `trunc_normal_` has stopped inverting the distribution function."""
    fill = getattr(sys.modules.get("torch.nn.init"), "_no_grad_trunc_normal_", None)
    return fill is None or "erfinv_" not in fill.__code__.co_names


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> object:
    """Fill the tensor as torch 1.x did: map one uniform number for each element through the inverse distribution."""
    import torch

    scale = std * math.sqrt(2)
    low, high = (math.erf((bound - mean) / scale) for bound in (a, b))
    with torch.no_grad():
        return tensor.uniform_(low, high, generator=generator).erfinv_().mul_(scale).add_(mean).clamp_(a, b)


bridge_result(
    "torch.nn.init:trunc_normal_",
    use="`timm.layers.trunc_normal_`, which still draws these values, or accept other initial weights",
    when=lambda args, kwargs: samples_by_rejection(),
    through=("torchvision.models.",),
    rewrite=f"{__name__}:trunc_normal_",
)(lambda today, /, *args, **kwargs: trunc_normal_(*args, **kwargs))
