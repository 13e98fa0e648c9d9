"""The adapter that stores a model with its plain keys, whatever wraps or shards it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection
from typing import TypeVar, cast

import torch
from torch import Tensor
from torch.nn import Module

from fabric_compat.checkpoint.state.adapters import StateAdapter
from fabric_compat.checkpoint.state.freezing import note_start
from fabric_compat.checkpoint.state.layers import ShardedModel, find_sharded_model, loads_in_own_way, remove_wrappers
from fabric_compat.checkpoint.state.memory import list_memory, locate_memory
from fabric_compat.checkpoint.state.restore_plan import RestorePlan, check_fields, check_shape, read_fields
from fabric_compat.checkpoint.store.shards import is_sharded
from fabric_compat.checkpoint.store.values import FrozenRef, TensorRef, read_outline
from fabric_compat.internals.unwrap import is_deepspeed_engine, unwrap_for_state_dict
from fabric_compat.strategies.fsdp_state import is_fsdp, use_full_state
from fabric_compat.strategies.shards import Shard
from fabric_compat.utils.types import StateDict, Stateful

T = TypeVar("T")


def _unwrap(model: Module, place: str) -> Module:
    module = unwrap_for_state_dict(model)
    if is_deepspeed_engine(module):
        raise TypeError(f"Cannot serialize {place}: stock DeepSpeed gives only shards. Set it up with `Lite`.")
    return module


class ModuleAdapter(StateAdapter):
    def __init__(self, target: Module, place: str) -> None:
        super().__init__(_unwrap(target, place), place)
        self.is_fsdp = is_fsdp(self.target)
        self._sharded: ShardedModel | None = None
        note_start(self.target)

    def _call(self, function: Callable[[], T]) -> T:
        if not self.is_fsdp:
            return function()
        with use_full_state(self.target):
            return function()

    def get_saved_state(self) -> StateDict:
        self._sharded = None if self.gathers else find_sharded_model(self.target)
        return (
            self._call(cast("Stateful", self.target).state_dict) if self._sharded is None else self._sharded.get_state()
        )

    def inspect(self) -> None:
        self.before = self.get_saved_state()

    def _list_fixed_shapes(self) -> dict[str, tuple[int, ...]]:
        # The observers of quantisation take their shapes from the first batch, or from what they load.
        observers = self._list_prefixes(lambda layer: type(layer).__module__.startswith("torch.ao.quantization"))
        return {
            key: tuple(value.shape)
            for key, value in self.before.items()
            if isinstance(value, Shard) or (isinstance(value, Tensor) and not torch.nn.parameter.is_lazy(value))
            if not key.startswith(observers)
        }

    def _list_prefixes(self, condition: Callable[[Module], bool]) -> tuple[str, ...]:
        """Return the beginnings of the keys of the layers that meet the condition."""
        layers = self.target.named_modules(remove_duplicate=False)
        return tuple(remove_wrappers(name and f"{name}.") for name, layer in layers if condition(layer))

    def plan_restore(self, data: object, plan: RestorePlan) -> None:
        check_fields(saved := read_outline(data), self.before, self.place, keeps_missing=plan.keeps_missing)
        shapes = {key: shape for key, shape in self._list_fixed_shapes().items() if key in saved}
        own_way = self._list_prefixes(loads_in_own_way)
        resized = [key for key, shape in shapes.items() if getattr(saved[key], "shape", None) != shape]
        for key in resized:
            if not (key.startswith(own_way) and self._may_resize(key, saved[key])):
                check_shape(saved[key], shapes[key], f"{self.place}[{key!r}]")
        if not resized:
            state = self._plan_reading(data, saved, plan, self._list_keys_in_place(shapes, own_way))
            plan.add_change(lambda: self.load(state))
            return
        # Only the model can tell whether these fit, so it is loaded first, and put back if anything fails.
        state, before = self._plan_reading(data, saved, plan, ()), copy.deepcopy(self.before)
        plan.add_reversible(lambda: self._load_resized(state), lambda: self.target.load_state_dict(before))

    def _list_keys_in_place(self, keys: Collection[str], own_way: tuple[str, ...]) -> set[str]:
        """Return the keys whose tensors are the model's own, and would only be copied into by `load_state_dict`."""
        memory = set() if self.is_fsdp and self._sharded is None else list_memory(self.target)
        plain = {key for key in keys if not key.startswith(own_way) and locate_memory(self.before[key]) in memory}
        return plain | {key for key in keys if isinstance(self.before[key], Shard)}

    def _plan_reading(self, data: object, saved: StateDict, plan: RestorePlan, in_place: Collection[str]) -> StateDict:
        """Return the state to load. It holds the live tensors that are overwritten in place or stay as they are."""
        fields, state = read_fields(data), copy.copy(saved)
        for key, live in self.before.items():
            entry, state[key] = saved.get(key), live
            if isinstance(entry, FrozenRef):
                plan.frozen[f"{self.place}[{key!r}]"] = entry, live
            elif key in in_place:
                plan.add_overwrite(saved[key], live)
            elif key in saved:
                state[key] = plan.read_full(fields[key], {entry.key: live} if isinstance(entry, TensorRef) else {})
        return state

    def load(self, state: StateDict) -> None:
        if self._sharded is None:
            self._call(lambda: self.target.load_state_dict(state))
        else:
            self._sharded.load_rest(state)

    def _load_resized(self, state: StateDict) -> None:
        try:
            self.target.load_state_dict(state)
        except RuntimeError as error:
            raise ValueError(f"{self.place} has other shapes than were saved. {error}") from error

    def _may_resize(self, key: str, saved: object) -> bool:
        """Return whether the entry's layer may give it another shape. In a sharded model, it may not."""
        is_partitioned = self.is_fsdp or any(hasattr(weight, "ds_id") for weight in self.target.parameters())
        return not (is_partitioned or is_sharded(self.before[key]) or isinstance(saved, FrozenRef))
