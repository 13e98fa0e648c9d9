"""Models and optimizers, stored as the plain ones whatever wraps or shards them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from fabric_compat.checkpoint.state.adapters import Part, is_of
from fabric_compat.checkpoint.state.restore_plan import Reading, check_fields, check_shape
from fabric_compat.checkpoint.store.shards import is_sharded
from fabric_compat.checkpoint.store.values import Stored


def _fsdp() -> Any:
    """The class, if the program has imported it."""
    return getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", None)


def _whole_weights(root: Module) -> Any:
    from torch.distributed import fsdp

    offload = next(root.parameters()).device.type != "cpu"  # From the CPU to the CPU, torch crashes.
    configs = fsdp.FullStateDictConfig(offload), fsdp.FullOptimStateDictConfig(offload, rank0_only=False)
    return _fsdp().state_dict_type(root, fsdp.StateDictType.FULL_STATE_DICT, *configs)


def _bare(model: Any, place: str) -> Module:
    """The module whose keys are those of the user's model, whatever is wrapped around it."""
    if hasattr(type(model), "_lite_weights_owner"):
        return _bare(model._lite_weights_owner(), place)
    if is_of(model, "fabric", "_FabricModule"):
        return _bare(model._forward_module, place)
    if is_of(model, "deepspeed", "DeepSpeedEngine"):
        raise TypeError(f"Cannot serialize {place}: stock DeepSpeed gives only shards. Set it up with `Lite`.")
    if isinstance(model, (DistributedDataParallel, DataParallel)):
        return _bare(model.module, place)
    if is_of(model, "fabric_compat", "MeshModel"):
        return _bare(model.module, place)
    return _bare(model._orig_mod, place) if "_orig_mod" in model._modules else model


class ModulePart(Part):
    def __init__(self, target: Any, place: str) -> None:
        super().__init__(_bare(target, place), place)
        self.is_fsdp = _fsdp() is not None and isinstance(self.target, _fsdp())

    def _call(self, function: Callable[[], Any]) -> Any:
        if not self.is_fsdp:
            return function()
        with _whole_weights(self.target):
            return function()

    def saved(self) -> Any:
        return self._call(self.target.state_dict)

    def look(self) -> None:
        # Not the tensors, which may have been gathered.
        self.before = {key: _outline_of(value) for key, value in self.saved().items()}
        # The observers of quantisation take their shapes from the first batch, or from what they load.
        for name, layer in self.target.named_modules():
            if type(layer).__module__.startswith("torch.ao.quantization"):
                self.before.update({key: None for key in self.before if key.startswith(f"{name}.")})

    def plan(self, data: Any, reading: Reading) -> None:
        check_fields(saved := reading.outline(data), self.before, self.place)
        for key, expected in self.before.items():
            if expected is not None:
                check_shape(saved[key], expected.shape, f"{self.place}[{key!r}]")
        likes = {entry.key: self.before[key] for key, entry in saved.items() if isinstance(entry, Stored)}
        state = reading.whole(data, likes)
        reading.then(lambda: self._call(lambda: self.target.load_state_dict(state)))


def _outline_of(value: Any) -> Tensor | None:
    if not isinstance(value, Tensor) or torch.nn.parameter.is_lazy(value):
        return None
    return value if is_sharded(value) else torch.empty(value.shape, device="meta")


class OptimizerPart(Part):
    """In the layout of the plain optimizer under every strategy, so that it loads under every other."""

    def __init__(self, target: Any, place: str) -> None:
        self.sharding = getattr(getattr(target, "_lite", None), "sharding", None)
        super().__init__(target.optimizer if is_of(target, "fabric", "_FabricOptimizer") else target, place)
        is_stock_zero = is_of(self.target, "torch", "ZeroRedundancyOptimizer") and self.sharding is None
        if is_stock_zero or is_of(self.target, "deepspeed", "DeepSpeedOptimizer"):
            raise TypeError(f"Cannot serialize {place}: it gives only this rank's shard. Set it up with `Lite`.")
        self.weights = [weight for group in self.target.param_groups for weight in group["params"]]
        self.is_flattened = any(getattr(weight, "_fsdp_flattened", False) for weight in self.weights)
        self.fsdp_root: Module | None = None

    def find_root(self, modules: Sequence[ModulePart]) -> None:
        if self.is_flattened and self.sharding is None:
            own = set(self.weights)
            roots = (module.target for module in modules if module.is_fsdp and own <= set(module.target.parameters()))
            self.fsdp_root = next(roots, None)
            if self.fsdp_root is None:
                raise TypeError(f"Cannot serialize {self.place} without its FSDP model. Put both in the state.")

    def _state(self) -> Any:
        if self.fsdp_root is None:
            return self.target.state_dict() if self.sharding is None else self.sharding.get_optimizer_state(self.target)
        with _whole_weights(self.fsdp_root):
            return _fsdp().optim_state_dict(self.fsdp_root, self.target)

    def saved(self) -> Any:
        state = self._state()
        if self.is_flattened:
            state = _renamed(state, {name: index for index, name in enumerate(_ids(state))})
        # Where `zero_grad` leaves zeros, momentum goes on moving a weight that once had a gradient.
        with_gradients = [at for at, weight in enumerate(self.weights) if weight.grad is not None]
        return {**state, "with_gradients": with_gradients, "class": self._class_name()}

    def _class_name(self) -> str:
        return type(getattr(self.target, "optim", self.target)).__name__

    def look(self) -> None:
        groups = self._state()["param_groups"] if self.is_flattened else self.target.param_groups
        self.sizes, self.names = [len(group["params"]) for group in groups], _ids({"param_groups": groups})

    def plan(self, data: Any, reading: Reading) -> None:
        saved = reading.outline(data)
        if not isinstance(saved, dict) or "with_gradients" not in saved:
            raise ValueError(f"{self.place} is an optimizer, but something else was saved under that name.")
        if (sizes := [len(group["params"]) for group in saved["param_groups"]]) != self.sizes:
            raise ValueError(f"{self.place} has groups of {self.sizes} parameters, but was saved with {sizes}.")
        if (
            saved["class"] != self._class_name()
            and saved["param_groups"][0].keys() != self.target.param_groups[0].keys()
        ):
            raise ValueError(f"{self.place} is of the class {self._class_name()}, but was saved from {saved['class']}.")
        state = reading.whole(data, {} if self.is_flattened else self._likes(saved))
        del state["class"]
        with_gradients = state.pop("with_gradients")
        reading.then(lambda: self.load(state))
        if reading.has_same_ranks and not self.is_flattened and not hasattr(self.sharding, "trains"):
            reading.then(lambda: self._zero_gradients(set(with_gradients)))

    def _likes(self, saved: dict[str, Any]) -> dict[str, Tensor]:
        """The weight for each value that is shaped as it is. A value with a factored or flat shape is not checked."""
        likes = {}
        for index, weight in zip(_ids(saved), self.weights, strict=True):
            shape = tuple(getattr(weight, "ds_shape", weight.shape))
            for name, value in saved["state"].get(index, {}).items():
                if isinstance(value, Stored) and name in _PER_VALUE and not torch.nn.parameter.is_lazy(weight):
                    check_shape(value, shape, f"{self.place}['state'][{index}][{name!r}]")
                if isinstance(value, Stored) and value.shape == shape and name != "step":
                    likes[value.key] = weight
        return likes

    def load(self, state: Any) -> None:
        if self.is_flattened:
            state = _renamed(state, dict(zip(_ids(state), self.names, strict=True)))
        if self.sharding is not None:
            self.sharding.load_optimizer_state(self.target, state)
            return
        if self.fsdp_root is not None:
            with _whole_weights(self.fsdp_root):
                state = _fsdp().optim_state_dict_to_load(self.fsdp_root, self.target, state)
        self.target.load_state_dict(state)

    def _zero_gradients(self, with_gradients: Collection[int]) -> None:
        for index, weight in enumerate(self.weights):
            if index not in with_gradients or not weight.requires_grad:
                weight.grad = None
            elif weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            else:
                weight.grad.detach().zero_()


_PER_VALUE = ("exp_avg", "momentum_buffer", "square_avg", "sum")


def _ids(state: dict[str, Any]) -> list[Any]:
    return [index for group in state["param_groups"] for index in group["params"]]


def _renamed(state: dict[str, Any], names: dict[Any, Any]) -> dict[str, Any]:
    groups = [{**group, "params": [names[index] for index in group["params"]]} for group in state["param_groups"]]
    return {"state": {names.get(key, key): value for key, value in state["state"].items()}, "param_groups": groups}
