"""Make `state_dict` and `load_state_dict` gather parameters layer by layer under ZeRO stage 3.

Stage 3 leaves each parameter empty between uses. The patch is on `Module` itself, because every model that is built
inside `run` is partitioned, even if it is never set up. Layers with full parameters are unaffected.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import cast

import torch.distributed as dist
from torch import Tensor
from torch.nn import Module, Parameter

from fabric_compat.comm.all_ranks import require_all_ranks
from fabric_compat.strategies.base import MODEL_LOADING, MODEL_STATE
from fabric_compat.strategies.deepspeed.engine import Engine, PartitionedParameter
from fabric_compat.strategies.shards import Shard
from fabric_compat.utils import patches
from fabric_compat.utils.types import StateDict

ENGINES: weakref.WeakSet[Engine] = weakref.WeakSet()
_GATHERED_BY_CALLER = "_ds_z3_gathered_param_context_depth"


def _find_partitioned(layer: Module) -> dict[str, Parameter]:
    return {name: param for name, param in layer._parameters.items() if param is not None and hasattr(param, "ds_id")}


def release_gathered_parameters() -> None:
    """A forward pass leaves small parameters gathered, and prefetches under way."""
    for engine in ENGINES:
        if hasattr(engine.optimizer, "empty_partition_cache"):
            engine.optimizer.empty_partition_cache()


@contextmanager
def suspend_partitioning() -> Iterator[None]:
    """Let the block build whole models, also inside `zero.Init`, which would need all ranks for each layer."""
    module = sys.modules.get("deepspeed.runtime.zero.partition_parameters")
    if module is None:
        yield
        return
    module.shutdown_init_context()
    try:
        yield
    finally:
        module.restore_init_context()


def _keeps_plain_slice(weight: PartitionedParameter) -> bool:
    """Return whether `ds_tensor` is in memory, is not quantized, and is this rank's only copy."""
    part = weight.ds_tensor
    is_plain = part.final_location != "nvme" and part.dtype == weight.dtype and weight.ds_secondary_tensor is None
    return bool(is_plain and weight.ds_status.name == "NOT_AVAILABLE")


def find_zero_shards(model: Module) -> dict[Tensor, Shard] | None:
    """Return the shard of each partitioned parameter, or `None` if the model's state has to be gathered."""
    weights: dict[Tensor, PartitionedParameter] = {
        weight: cast("PartitionedParameter", weight) for weight in model.parameters() if hasattr(weight, "ds_id")
    }
    if any(getattr(weight, _GATHERED_BY_CALLER, 0) for weight in weights):
        return None
    if weights:
        release_gathered_parameters()
    is_plain = all(map(_keeps_plain_slice, weights.values()))
    return {weight: _find_shard(partitioned) for weight, partitioned in weights.items()} if is_plain else None


def _find_shard(weight: PartitionedParameter) -> Shard:
    start = weight.ds_tensor.ds_numel * dist.get_rank(weight.ds_process_group)
    return Shard(tuple(weight.ds_shape), weight.ds_tensor.detach()[: max(weight.ds_numel - start, 0)], start)


class _LayerGatherer:
    """Gathers the layers of one `state_dict` or `load_state_dict` call.

    It recognizes the first layer of a call by `token`, an object that torch passes to every layer of that call.
    """

    def __init__(self, what: str) -> None:
        self.what = what
        self.token: Callable[[], object] | None = None

    @contextmanager
    def gather(self, layer: Module, token: object, modifier_rank: int | None) -> Iterator[None]:
        import deepspeed

        needed = [param for param in _find_partitioned(layer).values() if not getattr(param, _GATHERED_BY_CALLER, 0)]
        if needed and (self.token is None or self.token() is not token):
            require_all_ranks(self.what)
            # Hold a `state_dict` weakly, because it is large. Plain lists and dicts have no weak references.
            self.token = (lambda: token) if type(token) in (list, dict) else weakref.ref(token)
            release_gathered_parameters()
        with deepspeed.zero.GatheredParameters(needed, modifier_rank):
            yield


@cache
def gather_for_state_dicts() -> None:
    original_save, original_load = Module._save_to_state_dict, Module._load_from_state_dict
    saves, loads = _LayerGatherer(MODEL_STATE), _LayerGatherer(MODEL_LOADING)

    @wraps(original_save)
    def save(self: Module, destination: StateDict, prefix: str, keep_vars: bool) -> None:
        if keep_vars:  # The caller wants the parameters themselves.
            original_save(self, destination, prefix, keep_vars)
            return
        with saves.gather(self, destination, None):
            original_save(self, destination, prefix, keep_vars)
            for name in _find_partitioned(self):
                destination[prefix + name] = destination[prefix + name].to("cpu", copy=True)

    @wraps(original_load)
    def load(
        self: Module, state: StateDict, prefix: str, metadata: object, strict: bool, missing: object, *rest: object
    ) -> None:
        with loads.gather(self, missing, 0):
            original_load(self, state, prefix, metadata, strict, missing, *rest)

    patches.DEEPSPEED_STATE_DICT.set_attribute(Module, "_save_to_state_dict", save)
    patches.DEEPSPEED_STATE_DICT.set_attribute(Module, "_load_from_state_dict", load)
