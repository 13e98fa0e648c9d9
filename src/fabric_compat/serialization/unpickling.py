"""Which classes and functions a checkpoint may name. Admitted constructors still run: this is no sandbox."""

from __future__ import annotations

import copyreg
import dataclasses
import enum
import functools
import pickle
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler

from fabric_compat.internals.torch import get_weights_only_globals
from fabric_compat.legacy.paths import PICKLE_STAND_INS, locate, resolve
from fabric_compat.legacy.removed_class import RemovedClass
from fabric_compat.serialization.plain import RefusedGlobal, as_pickle_module, rename_python_2
from fabric_compat.serialization.plain_data import plain_data
from fabric_compat.utils.classes import class_key
from fabric_compat.utils.moved import MOVED_MODULES, find_moved

ACTIVATIONS = (
    *("celu", "elu", "gelu", "glu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "log_sigmoid", "logsigmoid"),
    *("log_softmax", "mish", "relu", "relu6", "relu_", "selu", "sigmoid", "silu", "softmax", "softplus", "softsign"),
    "tanh",
)
_TORCH_FUNCTIONS: object = vars(torch._C)["_VariableFunctionsClass"]
# The functions that every torchmetrics metric holds.
_METRIC_FUNCTIONS = {
    "torchmetrics.metric.jit_distributed_available",
    *(f"torchmetrics.utilities.data.dim_zero_{name}" for name in ("cat", "max", "mean", "min", "sum")),
}
_ADMITTED_BASES = (Module, Optimizer, LRScheduler, enum.Enum, RemovedClass, torch.amp.GradScaler)
# By name, because they are private, come in two copies or are from packages that may be absent.
_ADMITTED_BASE_NAMES = frozenset(
    {
        "lightning.fabric.plugins.precision.precision.Precision",
        "lightning.fabric.utilities.data.AttributeDict",
        "lightning.pytorch.callbacks.callback.Callback",  # Until 1.4 a checkpoint named each callback's class.
        "omegaconf.base.Node",
        # The hooks by which torch's own layers and normalisations work.
        "torch.nn.modules.module._WrappedHook",
        "torch.nn.utils.spectral_norm.SpectralNorm",
        "torch.nn.utils.spectral_norm.SpectralNormLoadStateDictPreHook",
        "torch.nn.utils.spectral_norm.SpectralNormStateDictHook",
        "torch.nn.utils.weight_norm.WeightNorm",
    }
)


class FaultTolerantMode(str, enum.Enum):
    DISABLED = "disabled"
    AUTOMATIC = "automatic"
    MANUAL = "manual"


# What old Trainers left among the hyperparameters: the default of `--gpus` until 1.1, and a setting of their own.
_TRAINER_LEFTOVERS = {"_gpus_arg_default": None, "_FaultTolerantMode": FaultTolerantMode}


def make_refusal(name: str, reason: str) -> RefusedGlobal:
    return RefusedGlobal(
        f"it names {name}, {reason}.",
        "If you trust whoever wrote the file, pass `trusted=True` to `load` "
        "or start with `fabric-compat run --trust-checkpoints`.",
    )


def _list_admitted_globals() -> Mapping[str, object]:
    homes = {"torch.nn.functional": torch.nn.functional, "torch._C._nn": torch._C._nn, "torch": torch}
    return {
        **plain_data(),
        **get_weights_only_globals(),
        **{
            f"{home}.{name}": getattr(homes[home], name)
            for home in homes
            for name in ACTIVATIONS
            if name in dir(homes[home])
        },
        "builtins.getattr": _checked_getattr,
        "builtins.object": object,
        "copyreg._reconstructor": copyreg._reconstructor,  # type: ignore[attr-defined]
        "functools.partial": functools.partial,
        "torch._C._VariableFunctionsClass": _TORCH_FUNCTIONS,
        "torch._VariableFunctionsClass": _TORCH_FUNCTIONS,
        "torch.amp.grad_scaler._refresh_per_optimizer_state": vars(torch.amp.grad_scaler)[
            "_refresh_per_optimizer_state"
        ],
        "typing.Any": Any,
    }


def _is_admitted_class(value: object) -> bool:
    if not isinstance(value, type):
        return False
    return (
        issubclass(value, _ADMITTED_BASES)
        or dataclasses.is_dataclass(value)
        or (issubclass(value, tuple) and hasattr(value, "_fields"))
        or any(class_key(base) in _ADMITTED_BASE_NAMES for base in value.__mro__)
    )


def _checked_getattr(owner: object, name: str) -> object:
    """Pickle uses `getattr` for nested classes, enum members, torch's built-ins and a scheduler's own methods."""
    if not name.startswith("__"):
        of_scheduler = isinstance(owner, LRScheduler) or (owner is CyclicLR and name.endswith("_scale_fn"))
        if of_scheduler or (owner is _TORCH_FUNCTIONS and name in ACTIVATIONS):
            return getattr(owner, name)
        value = getattr(owner, name, None) if _is_admitted_class(owner) else None
        if _is_admitted_class(value) or isinstance(value, enum.Enum):
            return value
    raise make_refusal(
        f"the attribute {name} of {getattr(owner, '__name__', type(owner).__name__)}", "which could be code"
    )


class TrustingUnpickler(pickle.Unpickler):
    """An unpickler that admits anything, and finds the classes of old releases in their new places."""

    def find_class(self, module: str, name: str) -> object:
        if f"{module}.{name}" in PICKLE_STAND_INS:
            return resolve(PICKLE_STAND_INS[f"{module}.{name}"])
        if module.startswith("pytorch_lightning.") and name in _TRAINER_LEFTOVERS:
            return _TRAINER_LEFTOVERS[name]
        if module in MOVED_MODULES:
            return find_moved(module, name)
        target = locate(module, name)
        found = None if target is None else resolve(target)
        return found if isinstance(found, type) else self.find_current(module, name)

    def find_current(self, module: str, name: str) -> object:
        return super().find_class(module, name)


class RestrictedUnpickler(TrustingUnpickler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.listed = _list_admitted_globals()

    def find_class(self, module: str, name: str) -> object:
        module, name = rename_python_2(module, name)
        dotted = f"{module}.{name}"
        if dotted in self.listed:
            return self.listed[dotted]
        found = super().find_class(module, name)
        if not (found is None or self.admits(found) or dotted in _METRIC_FUNCTIONS):
            raise make_refusal(dotted, "which is neither plain data nor a model, optimizer or scheduler class")
        return found

    def admits(self, value: object) -> bool:
        return _is_admitted_class(value)

    def find_current(self, module: str, name: str) -> object:
        # Importing a module runs its code, so only Lightning's precision classes and our old metrics are imported on
        # demand.
        is_precision = module.startswith(
            ("pytorch_lightning.plugins.precision.", "lightning_fabric.plugins.precision.")
        )
        if (is_precision or module.startswith("fabric_compat.bridges.torchmetrics._")) and "." not in name:
            return super().find_current(module, name)
        found: object = sys.modules.get(module)
        if found is None:
            raise make_refusal(f"{module}.{name}", f"and the program has not imported {module}")
        for part in name.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        if found is None:
            raise RefusedGlobal(
                f"it names {module}.{name}, which the program does not define. Define it before `load`."
            )
        return found


def pickle_module(*, trusted: bool) -> ModuleType:
    return as_pickle_module(TrustingUnpickler if trusted else RestrictedUnpickler)
