"""DeepSpeed steps its own flat fp32 copies of the weights, the masters. Here is where each parameter lies in them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Fragment:
    """This rank's part of one parameter: `size` values, from `start` in the parameter and `offset` in `master`."""

    master: Tensor
    offset: int
    start: int
    size: int

    def of(self, flat: Tensor) -> Tensor:
        """The part of `flat`, which is laid out as `master` is, that belongs to the parameter."""
        return flat.detach().view(-1)[self.offset : self.offset + self.size]

    def within(self, whole: Tensor) -> Tensor:
        return whole.reshape(-1)[self.start : self.start + self.size]


def whole_shape(weight: Tensor) -> torch.Size:
    return torch.Size(getattr(weight, "ds_shape", weight.shape))


def fragments(engine: Any) -> dict[Tensor, Fragment]:
    """A fragment for every trained parameter, empty where this rank has no part of it."""
    zero = engine.optimizer
    if getattr(zero, "swap_optimizer", False) or getattr(zero, "partial_offload", 1) != 1:
        raise NotImplementedError(
            "The optimizer's state cannot be gathered from NVMe or from a partial offload. "
            "Use `self.strategy.save_checkpoint` and `load_checkpoint`, which keep DeepSpeed's own shards."
        )
    if hasattr(zero, "fp32_partitioned_groups_flat"):
        return dict(_of_stage_3(zero))
    if hasattr(zero, "fp32_groups"):
        pairs = (
            pair
            for groups in zip(zero.fp16_groups, zero.fp32_groups, strict=True)
            for pair in zip(*groups, strict=True)
        )
        return {weight: Fragment(master, 0, 0, weight.numel()) for weight, master in pairs}
    groups = getattr(zero, "bit16_groups", None) or getattr(zero, "bf16_groups", None) or zero.fp16_groups
    masters = [group["params"][0] for group in engine.basic_optimizer.param_groups]
    return dict(pair for masters_of_group in zip(groups, masters, strict=True) for pair in _of_flat_group(*masters_of_group))


def _of_stage_3(zero: Any) -> Iterator[tuple[Tensor, Fragment]]:
    for weights, master in zip(zero.fp16_groups, zero.fp32_partitioned_groups_flat, strict=True):
        for weight in weights:
            _, offset, size = zero.grad_position[zero.get_param_id(weight)]
            start = size * dist.get_rank(zero.dp_process_group)
            yield weight, Fragment(master, offset, start, max(0, min(size, weight.ds_numel - start)))


def _of_flat_group(weights: Sequence[Any], master: Tensor) -> Iterator[tuple[Tensor, Fragment]]:
    offset = 0
    for weight in weights:
        if not hasattr(weight, "_hp_mapping"):  # Stage 0, where every rank has all of it.
            yield weight, Fragment(master, offset, 0, weight.numel())
        elif (mapping := weight._hp_mapping) is None:
            yield weight, Fragment(master, 0, 0, 0)
        else:
            inside = mapping.lp_fragment_address
            yield weight, Fragment(master, mapping.hp_fragment_address.start, inside.start, inside.numel)
        offset += weight.numel()


def follow_weights(engine: Any) -> None:
    """Bring the masters up to date with weights that the program has changed, or the next step would undo that.

    A master that still rounds to its half-precision weight keeps its extra digits.
    """
    zero, dtype = engine.optimizer, engine.get_data_types()[0]
    keeps_digits = dtype is not torch.float32 and not getattr(zero, "swap_optimizer", False)
    masters = {fragment.master for fragment in fragments(engine).values()} if keeps_digits else ()
    before = {master: master.detach().clone() for master in masters}
    zero.refresh_fp32_params()
    for master, old in before.items():
        master.data.copy_(torch.where(old.to(dtype).to(old.dtype) == master.data, old, master.data))
