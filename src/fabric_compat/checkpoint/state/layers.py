"""Take and load the state of a model layer by layer, so that its sharded parameters need not be gathered."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from torch import Tensor
from torch.nn import Module

from fabric_compat.strategies.deepspeed.weights import find_zero_shards
from fabric_compat.strategies.fsdp_shards import find_fsdp_shards, update_pinned_copies
from fabric_compat.strategies.fsdp_state import is_fsdp
from fabric_compat.strategies.shards import Shard
from fabric_compat.utils.types import StateDict

# The children whose names are in no key of a `state_dict`.
_WRAPPED_CHILDREN = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_STATE_METHODS = ("state_dict", "_save_to_state_dict", "load_state_dict", "get_extra_state")


def remove_wrappers(name: str) -> str:
    """Turn the dotted name of a layer or a parameter into the form that it has in a `state_dict`."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPED_CHILDREN)


def _list_homes(functions: Iterable[object]) -> Iterator[str]:
    """Yield the module that defines each method or hook."""
    for function in functions:
        inner = getattr(function, "hook", function)
        yield str(getattr(getattr(inner, "func", inner), "__module__", ""))


def loads_in_own_way(layer: Module) -> bool:
    """Return whether code of the program or of another library sees the tensors that this layer loads."""
    functions = (layer._load_from_state_dict, layer.load_state_dict, *layer._load_state_dict_pre_hooks.values())
    return not all(home.startswith(("torch.", "fabric_compat.")) for home in _list_homes(functions))


def _has_plain_state(layer: Module) -> bool:
    """Return whether the layer's state is just its parameters, its buffers and the states of its children."""
    hooks = (layer._state_dict_hooks, layer._state_dict_pre_hooks, layer._load_state_dict_post_hooks)
    if not all(home.startswith("torch.distributed.") for table in hooks for home in _list_homes(table.values())):
        return False
    homes = _list_homes(getattr(layer, name) for name in _STATE_METHODS)
    return is_fsdp(layer) or (set(homes) == {Module.__module__} and not loads_in_own_way(layer))


class _Part(NamedTuple):
    prefix: str
    layer: Module
    # If not, the layer and its children save and load themselves.
    has_shards: bool


class ShardedModel:
    """A model under FSDP or ZeRO stage 3. Its state has the keys of the plain model, with a `Shard` for each weight."""

    def __init__(self, model: Module, shards: Mapping[Tensor, Shard]) -> None:
        self._model, self._shards = model, shards
        self.parts = list(self._list_parts(model, ""))

    def _list_parts(self, layer: Module, prefix: str) -> Iterator[_Part]:
        has_shards = any(weight in self._shards for weight in layer.parameters()) or any(map(is_fsdp, layer.modules()))
        yield _Part(prefix, layer, has_shards)
        for name, child in layer._modules.items() if has_shards else ():
            if child is not None:
                yield from self._list_parts(child, prefix if name in _WRAPPED_CHILDREN else f"{prefix}{name}.")

    def get_state(self) -> StateDict:
        state = _attach_versions({}, versions := StateDict())
        for prefix, layer, has_shards in self.parts:
            if not has_shards:
                layer.state_dict(destination=state, prefix=prefix)
                continue
            versions[prefix[:-1]] = {"version": layer._version}
            layer._save_to_state_dict(own := StateDict(), prefix, keep_vars=True)
            state.update({key: self._shards.get(tensor) or tensor.detach() for key, tensor in own.items()})
        return state

    def load_rest(self, state: StateDict) -> None:
        """Load all but the shards, which have been overwritten in place."""
        update_pinned_copies(self._model)
        rest = {key: value for key, value in state.items() if not isinstance(value, Shard)}
        versions = {f"{name}.": value for name, value in getattr(state, "_metadata", {}).items()}
        for prefix, layer, has_shards in self.parts:
            if has_shards:
                layer._save_to_state_dict(own := StateDict(), prefix, keep_vars=True)
                for key in own.keys() & rest.keys():
                    own[key].detach().copy_(rest[key])
            elif inner := _select(rest, prefix):
                own_versions = {name[:-1]: value for name, value in _select(versions, prefix).items()}
                layer.load_state_dict(_attach_versions(inner, own_versions))


def _select(entries: StateDict, prefix: str) -> StateDict:
    return {key.removeprefix(prefix): value for key, value in entries.items() if key.startswith(prefix)}


def _attach_versions(entries: StateDict, versions: StateDict) -> StateDict:
    """Return a `state_dict` as torch makes one, with the version of each layer."""
    state = collections.OrderedDict(entries)
    vars(state)["_metadata"] = versions
    return state


def find_sharded_model(model: Module) -> ShardedModel | None:
    """Return `None` if the model has no such shards, or if a layer with shards has a state of its own making."""
    if not (shards := find_fsdp_shards(model) if is_fsdp(model) else find_zero_shards(model)):
        return None
    sharded = ShardedModel(model, shards)
    return sharded if all(_has_plain_state(part.layer) for part in sharded.parts if part.has_shards) else None
