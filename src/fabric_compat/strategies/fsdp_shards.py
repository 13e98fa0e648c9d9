"""Find this rank's part of each parameter of an FSDP model, so that a checkpoint gathers nothing."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from fabric_compat.strategies.fsdp_state import is_fsdp
from fabric_compat.strategies.parameters import list_parameters
from fabric_compat.strategies.shards import Shard, add_outlines_of_other_ranks
from fabric_compat.utils.types import StateDict


def _list_units(root: Module) -> list[Any]:
    """Return the FSDP wrappers that have parameters of their own."""
    return [layer for layer in root.modules() if is_fsdp(layer) and layer._handle is not None]


def _keeps_plain_slices(unit: Any) -> bool:
    """Return whether each parameter is now a slice of its full values in row-major order."""
    handle, flat = unit._handle, unit._handle.flat_param
    is_plain = all(flat._contiguities) and not any(flat._param_extensions)
    is_summoned = handle._training_state.name == "SUMMON_FULL_PARAMS"
    return bool(handle.uses_sharded_strategy and handle._use_orig_params and is_plain and not is_summoned)


def find_fsdp_shards(root: Module) -> dict[Tensor, Shard] | None:
    """Return the shard of each flattened parameter, or `None` if only FSDP itself can give this model's state."""
    from fabric_compat.internals.torch_fsdp import free_gathered_weights

    if not all(map(_keeps_plain_slices, units := _list_units(root))):
        return None
    shards = {}
    for unit in units:
        flat, replicas = unit._handle.flat_param, getattr(unit, "_inter_node_pg", None)
        free_gathered_weights(unit)
        is_replica = replicas is not None and dist.get_rank(replicas) > 0
        for weight, shape, info in zip(flat._params, flat._shapes, flat._shard_param_infos, strict=True):
            shards[weight] = Shard(tuple(shape), weight.detach(), info.intra_param_start_idx or 0, is_replica)
    return shards


def update_pinned_copies(root: Module) -> None:
    """Call this after changing shards. With CPU offload, FSDP may hold a copy that it has yet to switch to."""
    for flat in (unit._handle.flat_param for unit in _list_units(root)):
        if hasattr(flat, "_local_shard"):
            flat._local_shard.copy_(flat.detach())


def get_fsdp_optimizer_shards(optimizer: Optimizer, shards: Mapping[Tensor, Shard]) -> StateDict:
    """Return the full state with a `Shard` for each tensor of a flattened parameter. Call this on all ranks."""
    weights, state = list_parameters(optimizer), optimizer.state_dict()

    def to_shard(shard: Shard | None, name: str, value: object) -> object:
        is_per_value = shard and isinstance(value, Tensor) and name != "step" and value.shape == shard.values.shape
        return replace(shard, values=value) if shard and is_per_value else value  # type: ignore[arg-type]

    own = {
        index: values
        if isinstance(index, str)
        else {name: to_shard(shards.get(weights[index]), name, value) for name, value in values.items()}
        for index, values in state["state"].items()
        if isinstance(index, str) or values
    }
    # The rank that holds a parameter's first value describes it.
    firsts = {index for index, weight in enumerate(weights) if weight in shards and not shards[weight].start}
    full = add_outlines_of_other_ranks(own, {index: own[index] for index in firsts & own.keys()})
    for index, weight in enumerate(weights):
        for name, value in full.get(index, {}).items() if weight in shards else ():
            if isinstance(value, Tensor) and value.numel() > 1:
                raise TypeError(f"The optimizer's {name!r} has no value for each weight, so its shards do not join.")
    return {**state, "state": full}
