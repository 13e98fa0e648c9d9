"""Adapters that store models and optimizers in their plain layout, whatever wraps or shards them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fabric_compat.checkpoint.state.adapters import StateAdapter
from fabric_compat.checkpoint.state.freezing import note_start
from fabric_compat.checkpoint.state.restore_plan import RestorePlan, check_fields, check_shape, read_fields
from fabric_compat.checkpoint.store.shards import is_sharded
from fabric_compat.checkpoint.store.values import TensorRef
from fabric_compat.internals.unwrap import is_deepspeed_engine, unwrap_for_state_dict
from fabric_compat.strategies.fsdp_state import gather_optimizer_state, is_fsdp, shard_optimizer_state, use_full_state
from fabric_compat.strategies.parameters import check_group_sizes, list_parameters
from fabric_compat.utils.classes import has_base_named
from fabric_compat.utils.types import StateDict


def _unwrap(model: Module, place: str) -> Module:
    module = unwrap_for_state_dict(model)
    if is_deepspeed_engine(module):
        raise TypeError(f"Cannot serialize {place}: stock DeepSpeed gives only shards. Set it up with `Lite`.")
    return module


class ModuleAdapter(StateAdapter):
    def __init__(self, target: Module, place: str) -> None:
        super().__init__(_unwrap(target, place), place)
        self.is_fsdp = is_fsdp(self.target)
        note_start(self.target)

    def _call(self, function: Callable[[], object]) -> Any:
        if not self.is_fsdp:
            return function()
        with use_full_state(self.target):
            return function()

    def get_saved_state(self) -> Any:
        return self._call(self.target.state_dict)

    def inspect(self) -> None:
        # Keep only the shapes, because the tensors may have been gathered.
        self.before = {key: _to_shape_only(value) for key, value in self.get_saved_state().items()}
        # The observers of quantisation take their shapes from the first batch, or from what they load.
        for name, layer in self.target.named_modules():
            if type(layer).__module__.startswith("torch.ao.quantization"):
                self.before.update({key: None for key in self.before if key.startswith(f"{name}.")})

    def plan_restore(self, data: object, plan: RestorePlan) -> None:
        check_fields(saved := plan.read_outline(data), self.before, self.place)
        shapes = {key: expected.shape for key, expected in self.before.items() if expected is not None}
        resized = [key for key, shape in shapes.items() if getattr(saved[key], "shape", None) != shape]
        for key in (key for key in resized if not self._may_resize(key)):
            check_shape(saved[key], shapes[key], f"{self.place}[{key!r}]")
        templates = {entry.key: self.before[key] for key, entry in saved.items() if isinstance(entry, TensorRef)}
        state = plan.read_full(data, templates)
        if not resized:
            plan.add_change(lambda: self._call(lambda: self.target.load_state_dict(state)))
            return
        # Only the model can tell whether these fit, so it is loaded first, and put back if anything fails.
        before = copy.deepcopy(self.target.state_dict())
        plan.add_reversible(lambda: self._load_resized(state), lambda: self.target.load_state_dict(before))

    def _load_resized(self, state: StateDict) -> None:
        try:
            self.target.load_state_dict(state)
        except RuntimeError as error:
            raise ValueError(f"{self.place} has other shapes than were saved. {error}") from error

    def _may_resize(self, key: str) -> bool:
        """Return whether a layer around this entry loads in a way of its own. A sharded entry keeps its shape."""
        if self.is_fsdp or is_sharded(self.before[key]) or any(hasattr(w, "ds_id") for w in self.target.parameters()):
            return False
        around = (layer for name, layer in self.target.named_modules() if not name or key.startswith(f"{name}."))
        methods = (method for layer in around for method in (layer._load_from_state_dict, layer.load_state_dict))
        return any(not method.__module__.startswith(("torch.", "fabric_compat.")) for method in methods)


def _to_shape_only(value: object) -> Tensor | None:
    if not isinstance(value, Tensor) or torch.nn.parameter.is_lazy(value):
        return None
    return value if is_sharded(value) else torch.empty(value.shape, device="meta")


class OptimizerAdapter(StateAdapter):
    """Stores the plain optimizer's layout under every strategy, so that the state loads under any other."""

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

    def find_root(self, modules: Sequence[ModuleAdapter]) -> None:
        if self.is_flattened and self.sharding is None:
            own = set(self.weights)
            roots = (module.target for module in modules if module.is_fsdp and own <= set(module.target.parameters()))
            self.fsdp_root = next(roots, None)
            if self.fsdp_root is None:
                raise TypeError(f"Cannot serialize {self.place} without its FSDP model. Put both in the state.")

    def _get_optimizer_state(self) -> Any:
        if self.fsdp_root is None:
            return self.target.state_dict() if self.sharding is None else self.sharding.get_optimizer_state(self.target)
        with use_full_state(self.fsdp_root):
            return gather_optimizer_state(self.fsdp_root, self.target)

    def get_saved_state(self) -> StateDict:
        state = self._get_optimizer_state()
        if self.is_flattened:
            state = _rename_params(state, {name: index for index, name in enumerate(_list_param_ids(state))})
        # Where `zero_grad` leaves zeros, momentum goes on moving a weight that once had a gradient.
        with_gradients = [index for index, weight in enumerate(self.weights) if weight.grad is not None]
        scaler = {} if self.scaler is None else {"scaler": self.scaler.state_dict()}
        return {**state, **scaler, "with_gradients": with_gradients, "class": self._class_name()}

    def _class_name(self) -> str:
        return type(getattr(self.target, "optim", self.target)).__name__

    def inspect(self) -> None:
        groups = self._get_optimizer_state()["param_groups"] if self.is_flattened else self.target.param_groups
        self.sizes, self.names = [len(group["params"]) for group in groups], _list_param_ids({"param_groups": groups})

    def plan_restore(self, data: object, plan: RestorePlan) -> None:
        saved = plan.read_outline(data)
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
        fields, state = read_fields(data, plan), {}
        if has_torchs_layout:
            templates = {} if self.is_flattened else self._match_weights(saved)
            state["state"] = plan.read_full(fields.pop("state"), templates)
        state |= {key: plan.read_onto_devices(field) for key, field in fields.items() if key != "class"}
        self._plan_scaler_restore(state.pop("scaler", None), plan)
        with_gradients = state.pop("with_gradients")
        plan.add_change(lambda: self.load(state))
        has_own_gradients = self.sharding is None or not self.sharding.owns_gradients
        if plan.has_same_ranks and not self.is_flattened and has_own_gradients:
            plan.add_change(lambda: self._zero_gradients(set(with_gradients)))

    def _plan_scaler_restore(self, saved: StateDict | None, plan: RestorePlan) -> None:
        if (scaler := self.scaler) is not None and saved is None:
            plan.report(f"the loss scale of {self.place}, which was saved without one")
        elif scaler is not None and saved is not None:
            plan.add_change(lambda: scaler.load_state_dict(saved))

    def _match_weights(self, saved: StateDict) -> dict[str, Tensor]:
        """Map each saved value that has its weight's shape to that weight. Factored and flat values are not checked."""
        templates = {}
        for index, weight in zip(_list_param_ids(saved), self.weights, strict=True):
            shape = tuple(getattr(weight, "ds_shape", weight.shape))
            for name, value in saved["state"].get(index, {}).items():
                if isinstance(value, TensorRef) and name in _PER_VALUE and not torch.nn.parameter.is_lazy(weight):
                    check_shape(value, shape, f"{self.place}['state'][{index}][{name!r}]")
                if isinstance(value, TensorRef) and value.shape == shape and name != "step":
                    templates[value.key] = weight
        return templates

    def load(self, state: Any) -> None:
        if self.is_flattened:
            state = _rename_params(state, dict(zip(_list_param_ids(state), self.names, strict=True)))
        if self.sharding is not None:
            self.sharding.load_optimizer_state(self.target, state)
            return
        if self.fsdp_root is not None:
            with use_full_state(self.fsdp_root):
                state = shard_optimizer_state(self.fsdp_root, self.target, state)
        self.target.load_state_dict(state)

    def _zero_gradients(self, with_gradients: Collection[int]) -> None:
        for index, weight in enumerate(self.weights):
            if index not in with_gradients or not weight.requires_grad:
                weight.grad = None
            elif weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            else:
                weight.grad.detach().zero_()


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
