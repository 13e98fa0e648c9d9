"""Locate each parameter in the master weights, the flat fp32 copies that DeepSpeed steps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fabric_compat.strategies.deepspeed.engine import Engine
from fabric_compat.strategies.shards import Shard

_PART_SIZE = 2**22


@dataclass(frozen=True)
class Fragment:
    """This rank's part of one parameter: `size` values, from `start` in the parameter and `offset` in `master`."""

    master: Tensor
    offset: int
    start: int
    size: int

    def of(self, flat: Tensor) -> Tensor:
        """Return the parameter's slice of `flat`, which has the layout of `master`."""
        return flat.detach().view(-1)[self.offset : self.offset + self.size]

    def within(self, full: Tensor) -> Tensor:
        """Return this rank's slice of a tensor that has the parameter's full shape."""
        return full.reshape(-1)[self.start : self.start + self.size]

    def to_shard(self, flat: Tensor, weight: Tensor, *, is_replica: bool = False) -> Shard:
        """Return the same view as `of`, with its place in the parameter."""
        return Shard(tuple(get_full_shape(weight)), self.of(flat), self.start, is_replica)


def get_full_shape(weight: Tensor) -> torch.Size:
    return torch.Size(getattr(weight, "ds_shape", weight.shape))


def locate_fragments(engine: Engine) -> dict[Tensor, Fragment]:
    """Return the fragment of every trained parameter. It is empty if this rank holds no part of the parameter."""
    zero = engine.optimizer
    if not can_locate_fragments(engine):
        raise NotImplementedError(
            "The optimizer's state cannot be gathered from NVMe or from a partial offload. "
            "Use `self.strategy.save_checkpoint` and `load_checkpoint`, which keep DeepSpeed's own shards."
        )
    if hasattr(zero, "fp32_partitioned_groups_flat"):
        return dict(_locate_in_stage_3(zero))
    if hasattr(zero, "fp32_groups"):
        pairs = (
            pair
            for groups in zip(zero.fp16_groups, zero.fp32_groups, strict=True)
            for pair in zip(*groups, strict=True)
        )
        return {weight: Fragment(master, 0, 0, weight.numel()) for weight, master in pairs}
    groups = getattr(zero, "bit16_groups", None) or getattr(zero, "bf16_groups", None) or zero.fp16_groups
    masters = [group["params"][0] for group in engine.basic_optimizer.param_groups]
    return dict(
        pair
        for weights_and_master in zip(groups, masters, strict=True)
        for pair in _locate_in_flat_group(*weights_and_master)
    )


def _locate_in_stage_3(zero: Any) -> Iterator[tuple[Tensor, Fragment]]:
    for weights, master in zip(zero.fp16_groups, zero.fp32_partitioned_groups_flat, strict=True):
        for weight in weights:
            _, offset, size = zero.grad_position[zero.get_param_id(weight)]
            start = size * dist.get_rank(zero.dp_process_group)
            yield weight, Fragment(master, offset, start, max(0, min(size, weight.ds_numel - start)))


def _locate_in_flat_group(weights: Sequence[Any], master: Tensor) -> Iterator[tuple[Tensor, Fragment]]:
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


def can_locate_fragments(engine: Engine) -> bool:
    zero = engine.optimizer
    return not getattr(zero, "swap_optimizer", False) and getattr(zero, "partial_offload", 1) == 1


def update_master_weights(fragments: Mapping[Tensor, Fragment]) -> None:
    """Copy the model's weights into the master weights, so that the next step does not undo the program's changes.

    A master value that still rounds to its half-precision weight keeps its extra digits. The work is done in small
    parts, so it needs next to no memory.
    """
    for weight, fragment in fragments.items():
        if not fragment.size:
            continue
        shard = getattr(weight, "ds_tensor", None)
        values = fragment.within(weight.detach()) if shard is None else shard.detach()[: fragment.size]
        masters = fragment.of(fragment.master)
        for start in range(0, fragment.size, _PART_SIZE):
            master = masters[start : start + _PART_SIZE]
            value = values[start : start + _PART_SIZE].to(master.device)
            torch.where(master.to(value.dtype) == value, master, value, out=master)
