"""`torch.cuda` as a program sees it under `--accelerator cpu`. torch and Lightning still see the real module."""

from __future__ import annotations

import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module
from types import ModuleType, SimpleNamespace

import torch

from fabric_compat.bridges.callers import is_library
from fabric_compat.bridges.reporting import warn_once


def _returning(value: object) -> Callable[..., object]:
    return lambda *args, **kwargs: value


class Event:
    """Measures time on the host. Work on the CPU is done when its call returns, so there is nothing to wait for."""

    wait = synchronize = _returning(None)
    query = _returning(True)

    def __init__(self, *args: object, **kwargs: object) -> None:
        self.record()

    def record(self, stream: object = None) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end_event: Event) -> float:
        return 1000 * (end_event.seconds - self.seconds)


class Stream(nullcontext[None]):
    """A stream on which everything has finished already."""

    wait_stream = wait_event = synchronize = _returning(None)
    query = _returning(True)

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__()

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event


# A nominal figure, since programs divide by a card's memory and choose batch sizes from it.
_MEMORY_BYTES = 16 * 2**30
_PROPERTIES = SimpleNamespace(name="CPU", major=0, minor=0, total_memory=_MEMORY_BYTES, multi_processor_count=1)
_WITHOUT_EFFECT = (
    *("init", "set_device", "synchronize", "ipc_collect", "set_per_process_memory_fraction", "set_stream"),
    *("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached"),
    *("reset_accumulated_memory_stats", "set_rng_state", "set_rng_state_all"),
)
_ZERO = (
    *("current_device", "utilization", "memory_allocated", "max_memory_allocated"),
    *("memory_reserved", "max_memory_reserved", "memory_cached", "max_memory_cached"),
)
_TYPES = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")
_STAND_INS: dict[str, object] = {
    **dict.fromkeys(_WITHOUT_EFFECT, _returning(None)),
    **dict.fromkeys(_ZERO, _returning(0)),
    **dict.fromkeys(("device", "device_of", "stream"), _returning(nullcontext())),
    **dict.fromkeys(("current_stream", "default_stream"), _returning(Stream())),
    **{f"{name}Tensor": getattr(torch, f"{name}Tensor") for name in _TYPES},
    "Event": Event,
    "Stream": Stream,
    "get_device_name": _returning(_PROPERTIES.name),
    "get_device_capability": _returning((_PROPERTIES.major, _PROPERTIES.minor)),
    "get_device_properties": _returning(_PROPERTIES),
    "get_rng_state": lambda *args, **kwargs: torch.get_rng_state(),
    "get_rng_state_all": list,
    "is_bf16_supported": _returning(True),
    "mem_get_info": _returning((_MEMORY_BYTES, _MEMORY_BYTES)),
    "memory_stats": lambda *args, **kwargs: defaultdict(int),
    "memory_summary": _returning(""),
}


class CudaOnCpu(ModuleType):
    """The class that `torch.cuda` is given. It hands out the stand-ins to everyone but torch and its like."""

    def __getattribute__(self, name: str) -> object:
        value = super().__getattribute__(name)
        if name not in _STAND_INS or is_library(frame := sys._getframe(1)):
            return value
        if not str(getattr(value, "__module__", "")).startswith("torch"):  # The program has put its own there.
            return value
        warn_once("FC302", f"torch.cuda.{name}", "it only where `self.device` is a GPU", frame)
        return _STAND_INS[name]

    def __reduce__(self) -> tuple[object, tuple[str]]:
        # cloudpickle knows modules by their exact type.
        return import_module, (self.__name__,)
