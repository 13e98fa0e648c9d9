"""torch-xla: a TPU, or its CPU backend for a rehearsal. Nothing here asks a metadata server off a TPU host."""

from __future__ import annotations

import copy
import io
import os
import pickle
import sys
import weakref
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from lightning.fabric import accelerators, plugins, strategies
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from fabric_compat.strategies.clipping import BY_NORM, BY_VALUE, stand_in

BACKEND_VARIABLE = "PJRT_DEVICE"
_CPU_DEVICES_VARIABLE = "CPU_NUM_DEVICES"


def has_tpu_chips() -> bool:
    """Counting chips reads PCI ids. Every other question to torch-xla goes to a cloud metadata server."""
    if find_spec("torch_xla") is None:
        return False
    had_backend = BACKEND_VARIABLE in os.environ
    found = bool(import_module("torch_xla._internal.tpu").num_available_chips())
    if not (found or had_backend):
        os.environ.pop(BACKEND_VARIABLE, None)  # The import falls back to the CPU, which the user has not chosen.
    return found


def is_rehearsal() -> bool:
    return os.environ.get(BACKEND_VARIABLE) == "CPU" and find_spec("torch_xla") is not None


class XLAAccelerator(accelerators.XLAAccelerator):
    def __init__(self) -> None:
        super().__init__()
        if is_rehearsal():
            print(f"fabric-compat: {BACKEND_VARIABLE}=CPU, so the TPU is simulated on the CPU", file=sys.stderr)

    @staticmethod
    def is_available() -> bool:  # type: ignore[override]
        return is_rehearsal() or has_tpu_chips()

    @staticmethod
    def auto_device_count() -> int:  # type: ignore[override]
        if is_rehearsal():
            return int(os.environ.get(_CPU_DEVICES_VARIABLE, 1))
        return accelerators.XLAAccelerator.auto_device_count() if has_tpu_chips() else 0

    @staticmethod
    def parse_devices(devices: Any) -> Any:
        if not is_rehearsal():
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


class XLAPrecision(plugins.XLAPrecision):
    """Casts the model and its inputs. Fabric sets XLA_USE_BF16, which is ignored once an XLA tensor has been used."""

    def __init__(self, precision: Any) -> None:
        super().__init__(precision)
        self.take_over()

    def take_over(self) -> None:
        if self.precision != "32-true":
            self.teardown()
        if self.precision == "16-true":
            raise ValueError('A TPU has no float16, and precision="16-true" would run in float32. Pass "bf16-true".')

    def convert_module(self, module: Module) -> Module:
        return module if self.precision == "32-true" else module.to(self._desired_dtype)

    def convert_input(self, data: Any) -> Any:
        return _cast(data, self._desired_dtype)

    def convert_output(self, data: Any) -> Any:
        return _cast(data, torch.get_default_dtype())


def _cast(data: Any, dtype: torch.dtype) -> Any:
    return apply_to_collection(data, Tensor, lambda each: each.to(dtype) if each.is_floating_point() else each)


# Moving a model to XLA replaces its parameters. This says by what.
_SUCCESSORS: Any = WeakIdKeyDictionary()


def _clip_successors(name: str, weights: list[Tensor], *args: Any, **kwargs: Any) -> Any:
    return getattr(torch.nn.utils, name)([_SUCCESSORS.get(each, each) for each in weights], *args, **kwargs)


def _follow_move(optimizer: Optimizer) -> None:
    if not any(weight in _SUCCESSORS for group in optimizer.param_groups for weight in group["params"]):
        return
    state, groups = optimizer.state_dict(), optimizer.param_groups
    for group in groups:
        group["params"] = [_SUCCESSORS.get(weight, weight) for weight in group["params"]]
    if state["state"]:
        optimizer.load_state_dict(state)
        optimizer.param_groups = groups


class _KeepsParameters(strategies.Strategy):
    # One optimizer may serve several models, which are moved one after the other.
    _optimizers: tuple[weakref.ref[Optimizer], ...] = ()

    def module_to_device(self, module: Module) -> None:
        places = [(layer, name, each) for layer in module.modules() for name, each in layer._parameters.items()]
        module.to(self.root_device)
        moved: dict[Tensor, Parameter | None] = {}
        for layer, name, old in places:
            if old is not None and layer._parameters[name] is not old:
                # The first copy takes the place of all, so that tied weights stay tied.
                layer._parameters[name] = _SUCCESSORS[old] = moved.setdefault(old, layer._parameters[name])
        stand_in(moved, {name: partial(_clip_successors, name) for name in (BY_NORM, BY_VALUE)}, lambda: None)
        for reference in self._optimizers:
            if (optimizer := reference()) is not None:
                _follow_move(optimizer)

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        _follow_move(optimizer)
        if not any(weight.device.type == "xla" for group in optimizer.param_groups for weight in group["params"]):
            raise ValueError(
                "The optimizer holds none of the model's XLA parameters and would train nothing, because `model.to` "
                "replaces them. Leave the move to `setup` or `to_device`, or build the optimizer after it."
            )
        self._optimizers += (weakref.ref(optimizer),)
        return optimizer


class SingleDeviceXLAStrategy(_KeepsParameters, strategies.SingleDeviceXLAStrategy):
    checkpoint_io = strategies.Strategy.checkpoint_io  # type: ignore[assignment]

    def __init__(self, device: Any, *args: Any, **kwargs: Any) -> None:
        if is_rehearsal() and (index := getattr(device, "index", device)):
            os.environ.setdefault(_CPU_DEVICES_VARIABLE, str(index + 1))
        super().__init__(device, *args, **kwargs)


_inherited: list[Callable[[], None]] = []


def _call_inherited() -> None:
    # Up to TPU v3, two cores share a process as threads.
    has_threads = len(import_module("torch_xla.core.xla_model").get_xla_supported_devices()) > 1
    (copy.deepcopy(_inherited[-1]) if has_threads else _inherited[-1])()


class XLAStrategy(_KeepsParameters, strategies.XLAStrategy):
    checkpoint_io = strategies.Strategy.checkpoint_io  # type: ignore[assignment]

    def leave_weights_as_built(self) -> None:
        self._sync_module_states = False

    def call_on_cores(self, function: Callable[[], None]) -> None:
        """The fork carries `function`. torch-xla would pickle it, which old programs did not have to allow for."""
        assert self.launcher is not None
        _inherited.append(function)
        try:
            self.launcher.launch(_call_inherited)
        finally:
            _inherited.pop()

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """Stack, as every other strategy does. XLA concatenates."""
        return super().all_gather(tensor.unsqueeze(0), group, sync_grads) if self._launched else tensor

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """Any picklable object. Fabric's own needs one of the same size on every rank."""
        if not self._launched:
            return obj
        payload = pickle.dumps(on_cpu(obj)) if self.global_rank == src else b""
        received = pickle.loads(import_module("torch_xla.core.xla_model").rendezvous("broadcast", payload)[src])
        return received.to(obj.device) if isinstance(obj, Tensor) else received

    def process_dataloader(self, dataloader: Any) -> Any:
        on_device = super().process_dataloader(dataloader)
        for name in ("sampler", "batch_size", "drop_last"):
            setattr(on_device, name, getattr(dataloader, name, None))
        return on_device


def on_cpu(content: Any) -> Any:
    """`content`, or if it holds XLA tensors a copy with CPU tensors in their place, wherever they are."""
    tensors: dict[int, Tensor] = {}

    class Finder(pickle.Pickler):
        def persistent_id(self, value: object) -> int | None:
            return id(tensors.setdefault(id(value), value)) if isinstance(value, Tensor) else None

    Finder(io.BytesIO()).dump(content)
    if not any(each.device.type == "xla" for each in tensors.values()):
        return content
    return copy.deepcopy(content, {key: _cpu_twin(each) for key, each in tensors.items()})


def _cpu_twin(tensor: Tensor) -> Tensor:
    twin = tensor.detach().cpu()
    return Parameter(twin, tensor.requires_grad) if isinstance(tensor, Parameter) else twin
