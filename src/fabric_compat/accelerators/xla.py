"""TPUs, and torch-xla's CPU backend. Nothing here queries a cloud metadata server unless the machine has a TPU."""

from __future__ import annotations

import copy
import io
import os
import pickle
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal

import torch
from lightning.fabric import accelerators, plugins
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.nn import Module, Parameter

from fabric_compat.utils.interfaces import AdoptsInstances

BACKEND_VARIABLE = "PJRT_DEVICE"

CPU_DEVICES_VARIABLE = "CPU_NUM_DEVICES"


def has_tpu_chips() -> bool:
    """Return whether this machine has a TPU.

    This reads PCI ids, whereas other torch-xla calls query a metadata server.
    """
    if find_spec("torch_xla") is None:
        return False
    had_backend = BACKEND_VARIABLE in os.environ
    found = bool(import_module("torch_xla._internal.tpu").num_available_chips())
    if not (found or had_backend):
        os.environ.pop(BACKEND_VARIABLE, None)  # The import falls back to the CPU, which the user has not chosen.
    return found


def is_tpu_simulated() -> bool:
    return os.environ.get(BACKEND_VARIABLE) == "CPU" and find_spec("torch_xla") is not None


class XLAAccelerator(accelerators.XLAAccelerator):
    def __init__(self) -> None:
        super().__init__()
        if is_tpu_simulated():
            print(f"fabric-compat: {BACKEND_VARIABLE}=CPU, so the TPU is simulated on the CPU", file=sys.stderr)

    @staticmethod
    def is_available() -> bool:  # type: ignore[override]
        return is_tpu_simulated() or has_tpu_chips()

    @staticmethod
    def auto_device_count() -> int:  # type: ignore[override]
        if is_tpu_simulated():
            return int(os.environ.get(CPU_DEVICES_VARIABLE, 1))
        return accelerators.XLAAccelerator.auto_device_count() if has_tpu_chips() else 0

    @staticmethod
    def parse_devices(devices: Any) -> Any:
        if not is_tpu_simulated():
            return accelerators.XLAAccelerator.parse_devices(devices)
        if isinstance(devices, int) and devices not in (1, XLAAccelerator.auto_device_count()):
            raise ValueError(
                f"The program asks for {devices} TPU cores, and XLA's CPU backend is dependable only with one. "
                "Rehearse with `fabric-compat run --devices 1`."
            )
        return devices

    @staticmethod
    def get_parallel_devices(devices: Any) -> list[torch.device]:
        return [torch.device("xla", index) for index in (range(devices) if isinstance(devices, int) else devices)]


class XLAPrecision(AdoptsInstances, plugins.XLAPrecision):
    """Cast the model and its inputs.

    Fabric sets XLA_USE_BF16 instead, which has no effect once an XLA tensor exists.
    """

    def __init__(self, precision: Literal["32-true", "16-true", "bf16-true"]) -> None:
        super().__init__(precision)
        self.adopt()

    def adopt(self) -> None:
        if self.precision != "32-true":
            self.teardown()
        if self.precision == "16-true":
            raise ValueError('A TPU has no float16, and precision="16-true" would run in float32. Pass "bf16-true".')

    def convert_module(self, module: Module) -> Module:
        return module if self.precision == "32-true" else module.to(self._desired_dtype)

    def convert_input(self, data: object) -> object:
        return _cast(data, self._desired_dtype)

    def convert_output(self, data: object) -> object:
        return _cast(data, torch.get_default_dtype())


def _cast(data: object, dtype: torch.dtype) -> object:
    return apply_to_collection(data, Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)


def copy_xla_tensors_to_cpu(content: object) -> object:
    """Return a deep copy of `content` with its tensors on the CPU, or `content` itself if it has no XLA tensors."""
    tensors: dict[int, Tensor] = {}

    class Finder(pickle.Pickler):
        def persistent_id(self, value: object) -> int | None:
            return id(tensors.setdefault(id(value), value)) if isinstance(value, Tensor) else None

    Finder(io.BytesIO()).dump(content)
    if not any(tensor.device.type == "xla" for tensor in tensors.values()):
        return content
    return copy.deepcopy(content, {key: _copy_to_cpu(tensor) for key, tensor in tensors.items()})


def _copy_to_cpu(tensor: Tensor) -> Tensor:
    on_cpu = tensor.detach().cpu()
    return Parameter(on_cpu, tensor.requires_grad) if isinstance(tensor, Parameter) else on_cpu
