"""Tell a program's own classes and methods from those of Lightning and of this package."""

from __future__ import annotations

from typing import Any

from fabric_compat.utils.classes import is_combined
from fabric_compat.utils.package_names import INSTALLED_PACKAGES

_STOCK_PACKAGES = ("fabric_compat", *INSTALLED_PACKAGES)


def is_stock(cls: type) -> bool:
    """Return whether Lightning or this package defines the class."""
    return cls.__module__.partition(".")[0] in _STOCK_PACKAGES


def is_overridden(cls: type, name: str) -> bool:
    """Return whether `cls` gets the attribute from one of the program's classes."""
    owner = next((base for base in cls.__mro__ if name in vars(base)), None)
    return owner is not None and not is_stock(owner)


def find_stock_class(cls: type) -> Any:
    """Return the nearest stock strategy among the bases of `cls`. Classes that only join others do not count."""
    return next(
        base for base in cls.__mro__ if is_stock(base) and not is_combined(base) and hasattr(base, "root_device")
    )
