"""The seeded results of dropout and of distributions that have changed on the CPU."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from fabric_compat.bridges.table import bridge_result
from fabric_compat.utils.types import Args, Kwargs

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributions import Categorical


def _is_plain_cpu_tensor(value: Any) -> bool:
    torch = sys.modules["torch"]
    return type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided and not value.is_nested


def _drops_from_permuted_tensor(args: Args, kwargs: Kwargs) -> bool:
    tensor: Any = args[0] if args else kwargs.get("input")
    if not _is_plain_cpu_tensor(tensor) or tensor.is_contiguous():
        return False
    p = args[1] if len(args) > 1 else kwargs.get("p", 0.5)
    training = args[2] if len(args) > 2 else kwargs.get("training", True)
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and stride > 0]
    return bool(training and 0 < p < 1) and strides != sorted(strides, reverse=True)


# `through` must not reach past `torch.utils.checkpoint`. Its second forward pass has other callers than the first, and
# both have to draw the same mask.
@bridge_result(
    "torch.nn.functional:dropout",
    old="dropout of a transposed tensor on the CPU",
    use="`tensor.contiguous()` as its input, or accept other masks",
    when=_drops_from_permuted_tensor,
    checked=False,
    through=("torch.nn.", "torchvision."),
)
def draw_mask_by_index(
    today: Callable[..., Tensor], input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> object:
    """Draw the mask in the order of the indices. Today's torch draws it in the order of the input's memory."""
    import torch

    mask = today(torch.ones_like(input, memory_format=torch.contiguous_format), p)
    return input.mul_(mask) if inplace else input * mask


def _draws_one_sample(args: Args, kwargs: dict[str, object]) -> bool:
    shape = args[1] if len(args) > 1 else kwargs.get("sample_shape", ())
    torch = sys.modules["torch"]
    if not args or torch.compiler.is_compiling() or not isinstance(shape, (tuple, list)):
        return False
    if math.prod(shape) != 1 or not _is_plain_cpu_tensor(args[0].probs):
        return False
    # The bridge branches on the probabilities, which `torch.vmap` forbids.
    return bool(torch.func.debug_unwrap(args[0].probs).ndim == args[0].probs.ndim)


@bridge_result(
    "torch.distributions.categorical:Categorical.sample",
    old="Categorical.sample() on the CPU",
    use="`torch.searchsorted(probs.cumsum(-1), torch.rand(..., dtype=torch.float64))`, or accept other samples",
    when=_draws_one_sample,
    checked=False,
    through=("torch.distributions.",),
)
def invert_categorical(today: Callable[..., object], self: Categorical, sample_shape: Sequence[int] = ()) -> object:
    """Draw one uniform number for each distribution. Today's torch draws one for each category."""
    import torch

    sums = self.probs.detach().reshape(-1, self.probs.shape[-1]).cumsum(-1)
    if not sums.isfinite().all():
        return today(self, sample_shape)  # This raises torch's own error.
    uniform = torch.rand(len(sums), 1, dtype=torch.float64, device=sums.device)
    samples = torch.searchsorted((sums / sums[:, -1:]).double().contiguous(), uniform)
    return samples.reshape((*sample_shape, *self.batch_shape))
