"""Make objects from the standalone `lightning_fabric` package acceptable to `lightning.fabric`.

The two packages hold the same code and are installed together, but neither accepts the other's instances.
"""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import TypeVar

from fabric_compat.utils.classes import combine_classes, view_as_class

T = TypeVar("T")


def convert_standalone(value: T) -> T:
    """Return `value`, or a view that shares its state and that `lightning.fabric` takes for one of its own objects."""
    cls: type = type(value)
    return value if _find_accepted_class(cls) is cls else view_as_class(value, _find_accepted_class(cls))


@cache
def _find_accepted_class(cls: type) -> type:
    standalone = next((base for base in cls.__mro__ if base.__module__.startswith("lightning_fabric.")), None)
    if standalone is None:
        return cls
    module = import_module(standalone.__module__.replace("lightning_fabric", "lightning.fabric", 1))
    counterpart: type = vars(module)[standalone.__name__]
    if counterpart in cls.__mro__:
        return cls
    return counterpart if cls is standalone else combine_classes(cls, counterpart)
