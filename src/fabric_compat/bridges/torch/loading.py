"""Adjustments to torch itself, for what old programs do without going through Lite."""

from __future__ import annotations

import inspect
import os
import pickle
import sys
import warnings
from collections.abc import Iterator
from functools import wraps
from typing import Any

from fabric_compat.bridges.callers import is_program
from fabric_compat.bridges.switch import are_bridges_on
from fabric_compat.config.settings import read_overrides
from fabric_compat.utils import patches

# Lightning's subclass of `torch.nn.Module` has `to` and `cuda` of its own.
DEVICE_MIXIN_MODULES = (
    "lightning.fabric.utilities.device_dtype_mixin",
    "lightning_fabric.utilities.device_dtype_mixin",
)
_REHEARSAL_MODULE = "fabric_compat.bridges.cpu_rehearsal"
_TRUST_ADVICE = "If you trust whoever wrote the file, start with `fabric-compat run --trust-checkpoints`."


def stay_on_cpu_when_told() -> None:
    """Redirect CUDA to the CPU under `--accelerator cpu`, and undo that if a later `install` chose other hardware."""
    if read_overrides().accelerator != "cpu":
        if _REHEARSAL_MODULE in sys.modules:
            sys.modules[_REHEARSAL_MODULE].undo_redirection()
    elif "torch" in sys.modules:
        from fabric_compat.bridges.cpu_rehearsal import redirect_module_class, redirect_torch

        redirect_torch()
        for module in DEVICE_MIXIN_MODULES:
            if cls := getattr(sys.modules.get(module), "_DeviceDtypeModuleMixin", None):
                redirect_module_class(cls)


def allow_plain_data() -> None:
    """Let a bare `torch.load` read plain data under any pickle protocol, and name the way out when it refuses."""
    import torch

    from fabric_compat.serialization.plain_data import plain_data

    torch.serialization.add_safe_globals([(value, name) for name, value in plain_data().items()])
    warnings.filterwarnings("ignore", "Detected pickle protocol", UserWarning, append=True)
    today = torch.load

    @wraps(today)
    def load(f: Any, map_location: Any = None, pickle_module: object = None, **options: Any) -> Any:
        if pickle_module is not None or options.get("weights_only") is not None:
            return today(f, map_location, pickle_module, **options)
        start = f.tell() if hasattr(f, "seekable") and f.seekable() else None
        try:
            return today(f, map_location, **options)
        except pickle.UnpicklingError as error:
            if not is_program(sys._getframe(1)) or _is_weights_only_forced():
                raise pickle.UnpicklingError(f"{error}\n{_TRUST_ADVICE}") from None
        # torch's weights-only loader knows the instructions of protocol 2 alone, and not all of those.
        from fabric_compat.serialization.plain import RefusedGlobal, as_pickle_module

        for unpickler in _list_unpicklers():
            if start is not None:
                f.seek(start)
            try:
                return today(f, map_location, as_pickle_module(unpickler), **options | {"weights_only": False})
            except RefusedGlobal as error:
                reason = error.args[0]
        name = getattr(f, "name", "The file") if hasattr(f, "read") else f
        raise pickle.UnpicklingError(f"{name} was not loaded: {reason} {_TRUST_ADVICE}")

    vars(load)["__signature__"] = inspect.signature(today)  # `inspect.getfullargspec` ignores `__wrapped__`.
    for module in (torch, torch.serialization):
        patches.TORCH_LOAD.set_attribute(module, "load", load)


def _list_unpicklers() -> Iterator[type[pickle.Unpickler]]:
    """Yield the unpicklers to try, strictest first. The second imports Lightning, so it is imported only if needed."""
    from fabric_compat.serialization.plain import PlainUnpickler

    yield PlainUnpickler
    if are_bridges_on():
        from fabric_compat.bridges.torch._cached_objects import CachedObjectUnpickler

        yield CachedObjectUnpickler


def _is_weights_only_forced() -> bool:
    return os.environ.get("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "0").lower() in ("1", "y", "yes", "true")
