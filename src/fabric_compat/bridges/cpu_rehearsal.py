"""Under `--accelerator cpu`, send what a program says about CUDA to the CPU.

Only the functions that name a device are wrapped. A `TorchFunctionMode` would slow every operation down, hold for one
thread only, and miss `torch.cuda`. `torch.cuda.is_available()` and `device_count()` keep their true answers, because
torch, Lightning and DeepSpeed choose their own paths by them.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, wraps
from types import FrameType
from typing import Any

import torch

from fabric_compat.bridges.callers import get_module_name, is_library
from fabric_compat.bridges.cuda_stand_ins import CudaOnCpu
from fabric_compat.bridges.reporting import warn_once
from fabric_compat.internals.torch import allow_on_lazy_parameters, list_tensor_factories, script_as_builtin
from fabric_compat.utils import patches

_TENSOR_FACTORIES = ("new", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_tensor", "new_zeros")
# Those that `with torch.device(...)` does not cover.
_OTHER_FACTORIES = ("normal", "range", "sparse_coo_tensor")
_AUTOCAST_FRAMES = ("torch.cuda.amp.autocast_mode", "typing_extensions", "warnings", "_py_warnings")
# Just ahead of torch's own deserializers, which start at 10.
_DESERIALIZER_PRIORITY = 9

# The owner and the name of each attribute that is replaced now.
_replaced: set[tuple[object, str]] = set()


def redirect_torch() -> None:
    """Replace the functions of torch that take a device."""
    if (torch.Tensor, "to") in _replaced:
        return
    _redirect_factories()
    allow_on_lazy_parameters(_redirect_argument(torch.Tensor, "to", '.to("cuda")', position=1))
    _redirect_argument(torch.Tensor, "type", '.type("torch.cuda...")', position=1, keyword="dtype")
    _redirect_argument(torch.jit, "load", 'map_location="cuda"', position=1, keyword="map_location")
    _redirect_argument(torch, "set_default_device", 'set_default_device("cuda")', position=0)
    _redirect_argument(torch, "set_default_tensor_type", '.type("torch.cuda...")', position=0, keyword="t")
    redirect_module_class(torch.nn.Module)
    for cls in (torch.Tensor, torch.UntypedStorage, torch.TypedStorage):
        _keep_in_place(cls, "cuda")
    _keep_in_place(torch.Tensor, "pin_memory")
    _keep_in_place(torch.Tensor, "record_stream")
    _redirect_autocast()
    _register_deserializer()
    _replace(torch.cuda, "__class__", CudaOnCpu)


def redirect_module_class(cls: type) -> None:
    """Replace `to` and `cuda` of `torch.nn.Module`, or of Lightning's subclass, which also records the device."""
    if (cls, "to") not in _replaced:
        _redirect_argument(cls, "to", '.to("cuda")', position=1)
        _keep_in_place(cls, "cuda")


def undo_redirection() -> None:
    """Put torch's own functions back, for a later `install` that chooses other hardware."""
    patches.CPU_REHEARSAL.undo()
    _replaced.clear()


def _replace(owner: object, name: str, value: object) -> None:
    patches.CPU_REHEARSAL.set_attribute(owner, name, value)
    _replaced.add((owner, name))


def _warn(old: str, use: str = "the `device` of Lite or of a tensor") -> None:
    if not torch.compiler.is_compiling():
        warn_once("FC302", old, use, sys._getframe(1))


def _to_cpu(value: object) -> object:
    """Return the CPU's counterpart of a CUDA device, a card's index or the name of a CUDA type, else the value."""
    if isinstance(value, str):
        if value.startswith("torch.cuda."):
            return value.replace("torch.cuda.", "torch.")
        return "cpu" if value.partition(":")[0] == "cuda" else value
    return "cpu" if type(value) is int or (isinstance(value, torch.device) and value.type == "cuda") else value


def _redirect_argument(owner: Any, name: str, old: str, position: int | None = None, keyword: str = "device") -> object:
    """Replace a function by one that changes its device argument, and return the replacement."""
    today = getattr(owner, name)

    @wraps(today)
    def call(*args: object, **kwargs: object) -> object:
        if position is not None and len(args) > position:
            if (device := _to_cpu(args[position])) is not args[position]:
                _warn(old)
                args = (*args[:position], device, *args[position + 1 :])
        elif keyword in kwargs and (device := _to_cpu(kwargs[keyword])) is not kwargs[keyword]:
            _warn(old)
            kwargs[keyword] = device
        if "pin_memory" in kwargs:
            kwargs["pin_memory"] = False
        return today(*args, **kwargs)

    # Pickle looks a function up by these two names, and refuses it unless it finds the same object.
    is_method = isinstance(owner, type)
    call.__module__ = owner.__module__ if is_method else owner.__name__
    call.__qualname__ = f"{owner.__qualname__}.{name}" if is_method else name
    _replace(owner, name, call)
    return call


def _redirect_factories() -> None:
    # `with torch.device(...)` needs torch's own functions in its cache, so the cache is filled before any is replaced.
    names = {*list_tensor_factories(), *_OTHER_FACTORIES}
    names |= {name for name in vars(torch) if name.endswith("_like") and not name.startswith("_")}
    for name in sorted(names & vars(torch).keys()):
        script_as_builtin(_redirect_argument(torch, name, 'device="cuda"'), name)
    for name in _TENSOR_FACTORIES:
        _redirect_argument(torch.Tensor, name, 'device="cuda"')


def _keep_in_place(cls: type, name: str) -> None:
    """Replace a method such as `cuda` by one that returns the object as it is."""

    @wraps(getattr(cls, name))
    def stay(self: object, *args: object, **kwargs: object) -> object:
        _warn(f".{name}()", "`self.to_device(...)`" if name == "cuda" else "it only where `self.device` is a GPU")
        return self

    _replace(cls, name, stay)


def _redirect_autocast() -> None:
    """Make a CUDA autocast block control the CPU's autocast, and run in 32 bits where it asks for float16."""
    today: Callable[..., None] = torch.autocast.__init__

    @wraps(today)
    def initialise(
        self: object, device_type: str, dtype: object = None, enabled: bool = True, *args: object, **kwargs: object
    ) -> None:
        # torch itself opens one block for each kind of device, as when it recomputes activations.
        if _to_cpu(device_type) is not device_type and not is_library(_find_autocast_user(sys._getframe(1))):
            _warn('autocast("cuda")', "`self.autocast()`")
            device_type, dtype, enabled = "cpu", torch.bfloat16, enabled and dtype is torch.bfloat16
        today(self, device_type, dtype, enabled, *args, **kwargs)

    _replace(torch.autocast, "__init__", initialise)


def _find_autocast_user(frame: FrameType) -> FrameType:
    while frame.f_back and frame.f_code.co_name == "__init__" and get_module_name(frame) in _AUTOCAST_FRAMES:
        frame = frame.f_back
    return frame


@cache
def _register_deserializer() -> None:
    """Make `torch.load` leave on the CPU what was saved on a GPU or is mapped to one."""

    def restore(storage: Any, location: str) -> Any:
        if not (_replaced and location.startswith("cuda")):
            return None
        _warn("torch.load(...) to CUDA", "`map_location=self.device`")
        return storage

    torch.serialization.register_package(_DESERIALIZER_PRIORITY, lambda storage: None, restore)
