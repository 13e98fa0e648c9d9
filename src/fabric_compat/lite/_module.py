"""The wrapper that `setup` returns for a model. Pickles name its class by this module's path."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any

import torch
from lightning.fabric.plugins import DoublePrecision, MixedPrecision, Precision
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from fabric_compat.config.releases import DEFAULT, KEY_PREFIXES, Release, release_named
from fabric_compat.config.settings import read_overrides
from fabric_compat.diagnostics.notes import Note
from fabric_compat.diagnostics.warning import warn
from fabric_compat.internals.fabric_wrappers import (
    _LIGHTNING_MODULE_STEP_METHODS,
    _DeviceDtypeModuleMixin,
    _FabricModule,
    guard_backward,
    update_standalone_properties,
)
from fabric_compat.internals.unwrap import unwrap_data_parallel
from fabric_compat.lite._casting import Casts, cast_floats, choose_casts
from fabric_compat.lite._methods import guard_method
from fabric_compat.lite._old_privates import unwrap_precision
from fabric_compat.lite._unsynced import UnsyncedGradientCheck
from fabric_compat.serialization.key_layouts import find_prefix, remove_prefix
from fabric_compat.strategies.base import CANNOT_COPY, ShardedStrategy
from fabric_compat.translate.flags import parse_precision
from fabric_compat.utils.tree import map_tensors
from fabric_compat.utils.types import StateDict

PICKLE_FORMAT = 1
_OTHER_LAYOUTS = "the release that wrote the file, or `--lightning default`, which reads every layout"


@dataclass(frozen=True, slots=True)
class _Setup:
    release: Release
    precision: Precision
    casts: Casts
    child: str
    unsynced_check: UnsyncedGradientCheck | None
    sharding: ShardedStrategy | None = None
    # The child and its compiled form, which stays out of `_modules` and so out of every name and key.
    compiled: tuple[Module, Callable[..., object]] | None = None


class _LiteModule(_FabricModule):
    """A wrapper that runs the model at the chosen precision, with the attributes and keys of its release's wrapper."""

    # All our state is in one attribute, because each name here would hide the model's attribute of that name.
    _lite: _Setup

    def __init__(
        self,
        forward_module: Module,
        precision: Precision,
        original_module: Module | None = None,
        release: Release = DEFAULT,
    ) -> None:
        _DeviceDtypeModuleMixin.__init__(self)
        original = forward_module if original_module is None else original_module
        if release.module_is_ddp_wrapper:
            self._module = forward_module
        else:
            self._forward_module, self._original_module = forward_module, original
        self._lite_configure(release, unwrap_precision(precision), original)

    def _lite_configure(self, release: Release, precision: Precision, original: Module) -> None:
        state = vars(self)
        child = "_module" if "_module" in self._modules else "_forward_module"
        if child == "_module":
            # Keep these out of `_modules`, or they would appear in the keys of `state_dict`.
            state.update(_forward_module=self._modules[child], _original_module=original)
        is_guarded = release.model_attributes == "guarded"
        state.setdefault("_forward_methods", set(_LIGHTNING_MODULE_STEP_METHODS if is_guarded else ()))
        state.update(_fabric_module_initialized=is_guarded)
        ddp = self._modules[child]
        check = UnsyncedGradientCheck(ddp) if isinstance(ddp, DistributedDataParallel) and not is_guarded else None
        state.update(_lite=_Setup(release, precision, choose_casts(precision, release), child, check))

    def _lite_set_sharding(self, sharding: ShardedStrategy) -> None:
        vars(self)["_lite"] = replace(self._lite, sharding=sharding)

    def _lite_compile(self) -> None:
        child = self._forward_module
        vars(self)["_lite"] = replace(self._lite, compiled=(child, torch.compile(child)))

    def _lite_weights_owner(self) -> Module:
        sharding = self._lite.sharding
        return self._forward_module if sharding and sharding.wrapper_holds_weights else self._original_module

    @property
    def module(self) -> Module:
        return self._modules["_module" if self._lite.child == "_module" else "_original_module"]  # type: ignore[return-value]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        setup = self._lite
        casts = setup.casts
        model: Any = self._modules[setup.child]
        if setup.compiled is not None and setup.compiled[0] is model:  # A replica has another child.
            model = setup.compiled[1]
        if (dtype := casts.input_dtype) is not None:
            for arg in args:
                if type(arg) is not Tensor or arg.dtype is not dtype:
                    args = cast_floats(dtype, args)
                    break
            if kwargs:
                kwargs = cast_floats(dtype, kwargs)
        elif casts.convert_inputs is not None:
            args, kwargs = casts.convert_inputs((args, kwargs))
        if casts.context is None:
            output = model(*args, **kwargs)
        else:
            with casts.context():
                output = model(*args, **kwargs)
        if casts.convert_output is not None:
            output = casts.convert_output(output)
        if casts.restores_default_dtype:
            dtype = torch.get_default_dtype()
            if type(output) is not Tensor or output.dtype is not dtype:
                output = cast_floats(dtype, output)
        if casts.guards_backward:
            output = guard_backward(output) if type(output) is Tensor else map_tensors(guard_backward, output)
        return output

    def __getattr__(self, name: str) -> Any:
        state = self.__dict__
        if "_lite" not in state or name in (children := state["_modules"]):
            return Module.__getattr__(self, name)
        setup = state["_lite"]
        mode = setup.release.model_attributes
        guards = mode == "guarded" and children["_forward_module"] is not children["_original_module"]
        if name in state["_forward_methods"] and (guards or mode != "guarded" or setup.compiled):
            return self._redirection_through_forward(name)
        if mode == "hidden" or name in state["_parameters"] or name in state["_buffers"]:
            return Module.__getattr__(self, name)
        value = getattr(children["_original_module"], name)
        if type(value) is not MethodType:
            return value
        if guards:
            return guard_method(value, name, children["_original_module"])
        return value if setup.unsynced_check is None else setup.unsynced_check.watch(name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("_device", "_dtype"):  # Lightning sets these for `setup`, `to`, `half` and the like.
            update_standalone_properties(self, **{name[1:]: value})
        if vars(self).get("_fabric_module_initialized"):
            super().__setattr__(name, value)
        else:
            Module.__setattr__(self, name, value)

    def cuda(self, device: torch.device | int | None = None) -> Any:
        # The base class asks CUDA for its current device first, which fails under `--accelerator cpu`.
        return Module.cuda(self, device) if read_overrides().accelerator == "cpu" else super().cuda(device)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        setup = self._lite
        if setup.sharding is None or not setup.sharding.zero_gradients(self._forward_module):
            super().zero_grad(not setup.release.zero_grad_leaves_zeros if set_to_none is None else set_to_none)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        if self._lite.release.state_dict_prefix:
            return Module.state_dict(self, *args, **kwargs)
        return self._lite_weights_owner().state_dict(*args, **kwargs)

    def _lite_load_any_layout(self, state_dict: Mapping[str, object], strict: bool, **kwargs: Any) -> Any:
        plain = remove_prefix(state_dict, find_prefix(state_dict, self._original_module))
        return self._lite_weights_owner().load_state_dict(plain, strict=strict, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, object], strict: bool = True, **kwargs: Any) -> Any:  # type: ignore[override]
        release, model = self._lite.release, self._lite_weights_owner()
        if release.reads_every_key_layout:
            return self._lite_load_any_layout(state_dict, strict, **kwargs)
        prefix = find_prefix(state_dict, self._original_module)
        if len(state_dict) > 0 and KEY_PREFIXES[prefix] != release.state_dict_prefix:
            if strict:
                raise RuntimeError(
                    f"Error(s) in loading state_dict: the key {next(iter(state_dict))!r} is not in the layout of "
                    f"Lightning {release.name}. Use {_OTHER_LAYOUTS}."
                )
            warn(Note("FC305", "load_state_dict(..., strict=False)", _OTHER_LAYOUTS))
        if release.state_dict_prefix:
            return Module.load_state_dict(self, state_dict, strict=strict, **kwargs)
        return model.load_state_dict(state_dict, strict=strict, **kwargs)

    def _load_from_state_dict(
        self, state_dict: dict[str, object], prefix: str, *args: object, **kwargs: object
    ) -> None:
        """Adjust the keys when a parent module loads us: torch saves through `state_dict`, but loads child by child."""
        release, model = self._lite.release, self._original_module
        if not release.state_dict_prefix:
            given = {key[len(prefix) :]: state_dict.pop(key) for key in list(state_dict) if key.startswith(prefix)}
            plain = remove_prefix(given, find_prefix(given, model))
            for path, module in self.named_modules(remove_duplicate=False):
                if module is model:
                    state_dict.update({f"{prefix}{path}.{key}": value for key, value in plain.items()})
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __getstate__(self) -> StateDict:
        setup = self._lite
        if setup.sharding is not None and not setup.sharding.copies_models:
            raise TypeError(CANNOT_COPY)
        state: StateDict = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_lite": {"format": PICKLE_FORMAT, "release": setup.release.name, "precision": setup.precision}}

    def __setstate__(self, state: StateDict) -> None:
        state = dict(state)
        saved = state.pop("_lite", None) or _infer_old_setup(state)
        if saved["format"] > PICKLE_FORMAT:
            raise ValueError(f"This model was pickled in format {saved['format']}. Upgrade fabric-compat to open it.")
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        children = state["_modules"]
        original = state.get("_original_module", children.get("_original_module"))
        original = _unwrap_saved(children["_module"]) if original is None else original
        self._lite_configure(release_named(saved["release"]), saved["precision"], original)


def _infer_old_setup(state: StateDict) -> StateDict:
    """Work out the release and the precision of a wrapper that Lightning itself pickled."""
    if "_precision_plugin" in state:
        release, plugin = "1.6" if "_module" in state["_modules"] else "1.7", state.pop("_precision_plugin")
    elif "_precision" in state:
        release, plugin = "1.8", state.pop("_precision")
    else:
        release, plugin = "2", state.pop("_strategy").precision
    name: Any = parse_precision(plugin.precision)
    if name.endswith("mixed"):
        precision: Precision = MixedPrecision(name, getattr(plugin, "device", "cuda"), getattr(plugin, "scaler", None))
    else:
        precision = DoublePrecision() if name == "64-true" else Precision()
    return {"format": PICKLE_FORMAT, "release": release, "precision": precision}


def _unwrap_saved(module: Module) -> Module:
    return module.module if isinstance(module, SavedDDP) else unwrap_data_parallel(module)


class SavedDDP(Module):
    """Replaces DDP when a pickled model is loaded, since DDP unpickles only in the kind of job that saved it."""

    module: Module

    def forward(self, *args: object, **kwargs: object) -> Any:
        among_ranks = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
        if among_ranks and self.training and torch.is_grad_enabled():
            raise RuntimeError(
                "This model was unpickled with its DDP wrapper and is not connected to the other ranks, "
                "so their gradients would "
                "not be averaged. Pass the model inside it to `setup`, or call `.eval()` if you are not training."
            )
        return self.module(*args, **kwargs)
