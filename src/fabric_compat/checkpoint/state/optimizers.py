"""The adapter that stores an optimizer in the plain optimizer's layout, so that its state loads under any strategy."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fabric_compat.checkpoint.state.adapters import StateAdapter
from fabric_compat.checkpoint.state.memory import locate_memory
from fabric_compat.checkpoint.state.models import ModuleAdapter
from fabric_compat.checkpoint.state.restore_plan import RestorePlan, check_shape, read_fields
from fabric_compat.checkpoint.store.shards import is_sharded
from fabric_compat.checkpoint.store.values import TensorRef, read_outline
from fabric_compat.strategies.fsdp_shards import find_fsdp_shards, get_fsdp_optimizer_shards
from fabric_compat.strategies.fsdp_state import gather_optimizer_state, shard_optimizer_state, use_full_state
from fabric_compat.strategies.parameters import check_group_sizes, list_parameters
from fabric_compat.strategies.shards import Shard, UnreadTensor
from fabric_compat.utils.classes import has_base_named
from fabric_compat.utils.types import StateDict


class OptimizerAdapter(StateAdapter):
    def __init__(self, target: Any, place: str) -> None:
        self.sharding = getattr(getattr(target, "_lite", None), "sharding", None)
        self.scaler = _find_scaler(target)
        super().__init__(
            target.optimizer if has_base_named(type(target), "fabric", "_FabricOptimizer") else target, place
        )
        is_stock_zero = has_base_named(type(self.target), "torch", "ZeroRedundancyOptimizer") and self.sharding is None
        if is_stock_zero or has_base_named(type(self.target), "deepspeed", "DeepSpeedOptimizer"):
            raise TypeError(f"Cannot serialize {place}: it gives only this rank's shard. Set it up with `Lite`.")
        self.weights = list_parameters(self.target)
        self.is_flattened = any(getattr(weight, "_fsdp_flattened", False) for weight in self.weights)
        self.fsdp_root: Module | None = None
        # Under FSDP, the shards of the parameters, unless the state has to be gathered.
        self._fsdp_shards: dict[Tensor, Shard] | None = None

    def find_root(self, modules: Sequence[ModuleAdapter]) -> None:
        if self.is_flattened and self.sharding is not None:
            self.fsdp_root = self.sharding.find_model(self.target)
        elif self.is_flattened:
            own = set(self.weights)
            roots = (module.target for module in modules if module.is_fsdp and own <= set(module.target.parameters()))
            self.fsdp_root = next(roots, None)
            if self.fsdp_root is None:
                raise TypeError(f"Cannot serialize {self.place} without its FSDP model. Put both in the state.")

    def _needs_fsdp_to_gather(self) -> bool:
        if self.fsdp_root is not None and not self.gathers:
            self._fsdp_shards = find_fsdp_shards(self.fsdp_root)
        return self.fsdp_root is not None and self._fsdp_shards is None

    def _gather_from_fsdp(self) -> StateDict:
        assert self.fsdp_root is not None
        with use_full_state(self.fsdp_root):
            return gather_optimizer_state(self.fsdp_root, self.target)

    def _get_optimizer_state(self) -> StateDict:
        if self._needs_fsdp_to_gather():
            state = self._gather_from_fsdp()
            return _rename_params(state, {name: index for index, name in enumerate(_list_param_ids(state))})
        if self._fsdp_shards is not None:
            return get_fsdp_optimizer_shards(self.target, self._fsdp_shards)
        if self.sharding is None:
            return StateDict(self.target.state_dict())
        shards = None if self.gathers else self.sharding.get_optimizer_shards(self.target)
        return StateDict(shards or self.sharding.get_optimizer_state(self.target))

    def get_saved_state(self) -> StateDict:
        state = self._get_optimizer_state()
        # Where `zero_grad` leaves zeros, momentum goes on moving a weight that once had a gradient.
        with_gradients = [index for index, weight in enumerate(self.weights) if weight.grad is not None]
        scaler = {} if self.scaler is None else {"fabric_scaler": self.scaler.state_dict()}
        return {**state, **scaler, "with_gradients": with_gradients, "class": self._class_name()}

    def _class_name(self) -> str:
        return type(getattr(self.target, "optim", self.target)).__name__

    def inspect(self) -> None:
        groups = self._gather_from_fsdp()["param_groups"] if self._needs_fsdp_to_gather() else self.target.param_groups
        self.sizes, self.names = [len(group["params"]) for group in groups], _list_param_ids({"param_groups": groups})

    def plan_restore(self, data: object, plan: RestorePlan) -> None:
        saved = read_outline(data)
        if not isinstance(saved, dict) or "with_gradients" not in saved:
            raise ValueError(f"{self.place} is an optimizer, but something else was saved under that name.")
        has_torchs_layout = _has_torchs_layout(saved)
        if has_torchs_layout:
            check_group_sizes(saved["param_groups"], self.sizes, name=self.place)
        if saved["class"] != self._class_name() and (
            not has_torchs_layout or saved["param_groups"][0].keys() != self.target.param_groups[0].keys()
        ):
            raise ValueError(f"{self.place} is of the class {self._class_name()}, but was saved from {saved['class']}.")
        # torch moves what is under "state" to its weight, and leaves the rest where it is, such as a learning rate.
        fields, state = read_fields(data), StateDict()
        if has_torchs_layout:
            state["state"] = self._plan_reading(saved, fields.pop("state"), plan)
        state |= {key: plan.read_onto_devices(field) for key, field in fields.items() if key != "class"}
        self._plan_scaler_restore(state.pop("fabric_scaler", None), plan)
        with_gradients = state.pop("with_gradients")
        if has_torchs_layout or self.sharding is not None or self.is_flattened:
            plan.add_change(lambda: self.load(state))
        else:  # Only the optimizer can tell whether this fits, so it is loaded first, and put back if anything fails.
            before = copy.deepcopy(self.target.state_dict())
            plan.add_reversible(lambda: self.load(state), lambda: self.load(before))
        has_own_gradients = self.sharding is None or not self.sharding.owns_gradients
        if plan.has_same_ranks and not self.is_flattened and has_own_gradients:
            plan.add_change(lambda: self._zero_gradients(set(with_gradients)))

    def _plan_scaler_restore(self, saved: StateDict | None, plan: RestorePlan) -> None:
        if (scaler := self.scaler) is not None and saved is None:
            plan.report(f"the loss scale of {self.place}, which was saved without one")
        elif scaler is not None and saved is not None:
            plan.add_change(lambda: scaler.load_state_dict(saved))

    def _plan_reading(self, saved: StateDict, data: object, plan: RestorePlan) -> StateDict:
        """Return the saved `state`. Its large tensors are checked now, and are read only as the changes are made."""
        if self.is_flattened and self._fsdp_shards is None:
            return plan.read_full(data)  # type: ignore[no-any-return]
        shards = self._fsdp_shards or (
            {} if self.sharding is None else self.sharding.locate_optimizer_state(self.target)
        )
        weights, state = dict(zip(_list_param_ids(saved), self.weights, strict=True)), StateDict()
        for index, entries in read_fields(data).items():
            if index not in weights or not isinstance(outline := saved["state"][index], dict):
                state[index] = plan.read_full(entries)
                continue
            part = shards.get(weight := weights[index], weight)
            names = self._list_weight_shaped(outline, weight, part, f"{self.place}['state'][{index}]")
            if isinstance(part, Shard) and not part.values.numel() and not self._reads_for_itself():
                continue  # Another rank steps this weight.
            values = state[index] = {
                name: plan.read_later(outline[name], part) if name in names else plan.read_full(entry)
                for name, entry in read_fields(entries).items()
            }
            if not self._reads_for_itself():
                plan.add_change(partial(self._read_values, values, outline, weight, part, plan.claimed))
        return state

    def _reads_for_itself(self) -> bool:
        """Return whether the strategy has a place for each value, because it steps copies of the weights."""
        return self.sharding is not None and bool(self.sharding.reads_optimizer_state(self.target))

    def _list_weight_shaped(self, outline: StateDict, weight: Tensor, part: Tensor | Shard, place: str) -> set[str]:
        """Return the names of the tensors that have a value for each weight. In torch's optimizers, some must."""
        if torch.nn.parameter.is_lazy(weight):
            return set()
        shape = tuple(getattr(weight, "ds_shape", part.shape))
        tensors = {name: value for name, value in outline.items() if isinstance(value, TensorRef) and name != "step"}
        is_torchs = type(getattr(self.target, "optim", self.target)).__module__.startswith("torch.optim")
        for name in tensors.keys() & _PER_VALUE if is_torchs else ():
            check_shape(tensors[name], shape, f"{place}[{name!r}]")
        if not (shape or is_sharded(weight)):
            return set()  # Beside a single number, every counter has the weight's shape.
        return {name for name, value in tensors.items() if value.shape == shape and value.kind == "tensor"}

    def _read_values(
        self,
        values: StateDict,
        outline: Mapping[str, TensorRef],
        weight: Tensor,
        part: Tensor | Shard,
        claimed: set[object],
    ) -> None:
        """Replace each `UnreadTensor` by a tensor like the weight: the optimizer's present one, if that fits."""
        live = getattr(self.target, "state", {}).get(weight) or {}
        claimed.update((None, locate_memory(weight)))
        for name, value in values.items():
            if not isinstance(value, UnreadTensor):
                continue
            tensor = live.get(name)
            if tensor is None or locate_memory(tensor) in claimed or not _has_layout(tensor, weight, value.dtype):
                tensor = _allocate_like(weight, outline[name])
            claimed.add(locate_memory(tensor))
            value.read_into(replace(part, values=tensor) if isinstance(part, Shard) else tensor)
            values[name] = tensor

    def load(self, state: StateDict) -> None:
        if self.fsdp_root is not None and self._fsdp_shards is None:
            state = _rename_params(state, dict(zip(_list_param_ids(state), self.names, strict=True)))
            with use_full_state(self.fsdp_root):
                state = shard_optimizer_state(self.fsdp_root, self.target, state)
        if self.sharding is None or self.fsdp_root is not None:
            self.target.load_state_dict(state)
        else:
            self.sharding.load_optimizer_state(self.target, state)

    def _zero_gradients(self, with_gradients: Collection[int]) -> None:
        for index, weight in enumerate(self.weights):
            if index not in with_gradients or not weight.requires_grad:
                weight.grad = None
            elif weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            else:
                weight.grad.detach().zero_()


def _allocate_like(weight: Tensor, stored: TensorRef) -> Tensor:
    """State that was on the CPU stays there, for an optimizer that keeps it so. torch's own move it as they load."""
    if weight.is_cpu or is_sharded(weight) or (weight.is_cuda and stored.device):
        return torch.empty_like(weight.detach(), dtype=stored.dtype)
    order = range(weight.ndim) if weight.is_contiguous() else weight.dim_order()
    return torch.empty_permuted(weight.shape, list(order), dtype=stored.dtype, device="cpu")


def _has_layout(tensor: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    layouts = [(value.shape, value.stride(), getattr(value, "placements", None)) for value in (tensor, weight)]
    return tensor.dtype == dtype and layouts[0] == layouts[1]


def _has_torchs_layout(state: StateDict) -> bool:
    """Return whether the state is laid out as `Optimizer.state_dict` does it. A wrapper may have its own layout."""
    groups = state.get("param_groups")
    has_groups = isinstance(groups, list) and all(isinstance(group, dict) and "params" in group for group in groups)
    return has_groups and isinstance(state.get("state"), dict)


def _find_scaler(optimizer: object) -> torch.amp.GradScaler | None:
    """Return the scaler of fp16 training with which Lite or Fabric steps the optimizer."""
    precision = getattr(getattr(optimizer, "_strategy", None), "precision", None)
    scaler: torch.amp.GradScaler | None = getattr(precision, "scaler", None)
    return scaler if scaler is not None and scaler.is_enabled() else None


_PER_VALUE = ("exp_avg", "momentum_buffer", "square_avg", "sum")


def _list_param_ids(state: StateDict) -> list[object]:
    return [index for group in state["param_groups"] for index in group["params"]]


def _rename_params(state: StateDict, names: dict[object, object]) -> StateDict:
    groups = [{**group, "params": [names[index] for index in group["params"]]} for group in state["param_groups"]]
    return {"state": {names.get(key, key): value for key, value in state["state"].items()}, "param_groups": groups}
