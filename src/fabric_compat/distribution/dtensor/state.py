"""Make `state_dict()` return full tensors and `load_state_dict` take them, so files do not depend on the mesh."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer

from fabric_compat.comm.all_ranks import require_all_ranks
from fabric_compat.distribution.dtensor.groups import gather_full, shard_like, shard_tensor
from fabric_compat.strategies.base import MODEL_STATE, OPTIMIZER_STATE, is_keeping_shards
from fabric_compat.strategies.parameters import list_parameters
from fabric_compat.utils.types import StateDict


class _GatherWeights:
    """A `state_dict` hook that gathers shards. Every module with shards has it, since a program may ask any module."""

    def __init__(self) -> None:
        self._destination: Callable[[], object] = lambda: None
        self._keys: dict[int, str] = {}

    def __call__(self, module: nn.Module, state: StateDict, prefix: str, metadata: object) -> None:
        if is_keeping_shards():
            return
        if self._destination() is not state:
            require_all_ranks(MODEL_STATE)
            # A plain dict, which a caller may pass, takes no weak reference.
            self._destination, self._keys = (lambda: None) if type(state) is dict else weakref.ref(state), {}
        for name, weight in module._parameters.items():
            if isinstance(state.get(key := prefix + name), DTensor):
                tied = state.get(self._keys.setdefault(id(weight), key))
                state[key] = _gather_to_cpu(state[key]) if tied is None or isinstance(tied, DTensor) else tied


def _gather_to_cpu(value: object) -> object:
    return gather_full(value).cpu() if isinstance(value, DTensor) else value


def _shard_if_full(value: object, weight: Tensor | None) -> object:
    if not isinstance(value, Tensor) or isinstance(value, DTensor) or not isinstance(weight, DTensor):
        return value
    return shard_like(value, weight) if value.shape == weight.shape else value


def _shard_loaded_weights(
    module: nn.Module, state: dict[str, object], prefix: str, metadata: dict[str, object], *_: object
) -> None:
    if metadata.get("assign_to_params_buffers"):
        raise ValueError("assign=True would replace weights that are on a mesh. Leave it out, or load before `setup`.")
    for name, weight in module._parameters.items():
        if prefix + name in state:
            state[prefix + name] = _shard_if_full(state[prefix + name], weight)


def hook_model_state(model: nn.Module) -> None:
    gather = _GatherWeights()
    for module in model.modules():
        if module._parameters:
            module.register_load_state_dict_pre_hook(_shard_loaded_weights)  # type: ignore[no-untyped-call]
        if any(isinstance(param, DTensor) for param in module._parameters.values()):
            module.register_state_dict_post_hook(gather)  # type: ignore[no-untyped-call]


def shard_optimizer_state(values: dict[str, object], weight: Tensor | None) -> StateDict:
    return {name: _replicate_factor(_shard_if_full(value, weight), weight) for name, value in values.items()}


def _replicate_factor(value: object, weight: Tensor | None) -> object:
    """Make Adafactor's row and column factors replicated DTensors, because it updates them in place with DTensors."""
    if type(value) is not Tensor or not isinstance(weight, DTensor) or value.ndim != weight.ndim:
        return value
    return shard_tensor(value, weight.device_mesh, [Replicate()] * weight.device_mesh.ndim, weight.device)


def _gather_optimizer_state(optimizer: Optimizer, saved: StateDict) -> dict[str, object]:
    is_sharded = any(isinstance(param, DTensor) for param in list_parameters(optimizer))
    if is_keeping_shards() or not is_sharded:
        return saved
    require_all_ranks(OPTIMIZER_STATE)
    state = {
        index: {name: _gather_to_cpu(value) for name, value in values.items()} if isinstance(values, dict) else values
        for index, values in sorted(saved["state"].items(), key=lambda pair: str(pair[0]))
    }
    return {**saved, "state": state}


def _shard_saved_state(optimizer: Optimizer, saved: StateDict) -> dict[str, object]:
    indices, weights = (
        [param for group in groups for param in group["params"]]
        for groups in (saved["param_groups"], optimizer.param_groups)
    )
    by_index = dict(zip(indices, weights, strict=False))  # torch says so if they differ in number.
    state = {
        index: shard_optimizer_state(values, by_index[index]) if index in by_index else values
        for index, values in saved["state"].items()
    }
    return {**saved, "state": state}


def hook_optimizer_state(optimizer: Optimizer) -> None:
    optimizer.register_state_dict_post_hook(_gather_optimizer_state)
    optimizer.register_load_state_dict_pre_hook(_shard_saved_state)
