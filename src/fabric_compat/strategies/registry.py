"""Find our subclass of a Fabric class that, as it ships, trains wrongly or not at all."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from fabric_compat.utils.classes import combine_classes, is_fabric_class, view_as_class
from fabric_compat.utils.interfaces import AdoptsInstances
from fabric_compat.utils.lightning_copies import convert_standalone

_HOMES = {
    "DDPShardedStrategy": "strategies.ddp_sharded",
    "DeepSpeedStrategy": "strategies.deepspeed.strategy",
    "FSDPStrategy": "strategies.fsdp",
    **dict.fromkeys(("SingleDeviceXLAStrategy", "XLAStrategy"), "strategies.xla"),
    **dict.fromkeys(("XLAAccelerator", "XLAPrecision"), "accelerators.xla"),
}


def find_class_to_build(package: str, name: str) -> Any:
    """Return our subclass of the Fabric class `name`, or else that class from `lightning.fabric.<package>`."""
    module = f"fabric_compat.{_HOMES[name]}" if name in _HOMES else f"lightning.fabric.{package}"
    return getattr(import_module(module), name)


def upgrade_instance(value: object) -> Any:
    """Return a view of the program's object that has our class between its subclass, if any, and Fabric's."""
    own: type = type(value)
    stock: Any = next((base for base in own.__mro__ if is_fabric_class(base) and base.__name__ in _HOMES), None)
    # By the MRO, because under `run` the two copies of a class answer `isinstance` for each other.
    if stock is None or (ours := find_class_to_build("", stock.__name__)) in own.__mro__:
        return convert_standalone(value)
    base = ours if stock in ours.__mro__ else combine_classes(ours, stock)
    view = view_as_class(value, ours if own is stock else combine_classes(own, base))
    if isinstance(view, AdoptsInstances):
        view.adopt()
    return view
