"""The removed accelerator classes. In 1.5 each carried the precision plugin and the strategy."""

from __future__ import annotations

from fabric_compat.legacy.removed_class import RemovedClass
from fabric_compat.strategies.registry import find_class_to_build

ACCELERATOR_PARTS = ("precision_plugin", "training_type_plugin")


class _FromSuccessor:
    """A static method that is forwarded to today's accelerator class, which is imported only when it is called."""

    def __set_name__(self, owner: type[Accelerator], name: str) -> None:
        self._class_name, self._name = owner._successor, name

    def __get__(self, instance: object, owner: type) -> object:
        return self._call

    def _call(self, *args: object, **kwargs: object) -> object:
        successor = find_class_to_build("accelerators", self._class_name)
        return getattr(successor, self._name)(*args, **kwargs)


class Accelerator(RemovedClass):
    _successor = "Accelerator"
    _signatures = (ACCELERATOR_PARTS,)


class CPUAccelerator(Accelerator):
    _successor = "CPUAccelerator"
    is_available, auto_device_count, parse_devices, get_parallel_devices = (_FromSuccessor() for _ in range(4))


class GPUAccelerator(Accelerator):
    _successor = "CUDAAccelerator"
    is_available, auto_device_count, parse_devices, get_parallel_devices = (_FromSuccessor() for _ in range(4))


class TPUAccelerator(Accelerator):
    _successor = "XLAAccelerator"
    is_available = _FromSuccessor()

    # These count cores as 1.x did, so they need no TPU and differ from today's.
    @staticmethod
    def auto_device_count() -> int:
        return 8

    @staticmethod
    def parse_devices(devices: int | str | list[int]) -> int | list[int]:
        if isinstance(devices, str):
            devices = [int(core) for core in devices.split(",") if core.strip()] if "," in devices else int(devices)
        if devices not in (1, 8, *([core] for core in range(1, 9))):
            raise TypeError(f"devices={devices!r} must be 1, 8 or one TPU core from [1] to [8].")
        return devices

    @staticmethod
    def get_parallel_devices(devices: int | list[int]) -> list[int]:
        return list(range(devices)) if isinstance(devices, int) else devices
