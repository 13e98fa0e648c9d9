"""The seeded results of `torch.nn.init` that have changed."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from fabric_compat.bridges.table import bridge_result

if TYPE_CHECKING:
    from torch import Generator, Tensor


def samples_by_rejection() -> bool:
    """Return whether the installed `trunc_normal_` has stopped inverting the distribution function."""
    fill = getattr(sys.modules.get("torch.nn.init"), "_no_grad_trunc_normal_", None)
    return fill is None or "erfinv_" not in fill.__code__.co_names


@bridge_result(
    "torch.nn.init:trunc_normal_",
    use="`timm.layers.trunc_normal_`, which still draws these values, or accept other initial weights",
    when=lambda args, kwargs: samples_by_rejection(),
    through=("torchvision.models.",),
)
def invert_truncated_normal(
    today: Callable[..., object],
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> object:
    """Draw one uniform number for each element, and map it through the inverse of the distribution function."""
    import torch

    scale = std * math.sqrt(2)
    low, high = (math.erf((bound - mean) / scale) for bound in (a, b))
    with torch.no_grad():
        return tensor.uniform_(low, high, generator=generator).erfinv_().mul_(scale).add_(mean).clamp_(a, b)
