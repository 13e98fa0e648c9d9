"""1.5 wrote a cluster environment with the methods `master_address()` and `master_port()`, and without `detect`."""

from __future__ import annotations

from operator import methodcaller
from typing import Any

from fabric_compat.bridges.lightning.old_subclasses import complete_subclasses
from fabric_compat.utils import patches

_RENAMED = {"master_address": "main_address", "master_port": "main_port"}


def honour_old_methods(cls: Any) -> None:
    """Point today's properties at the old methods that the class defines."""
    for old, new in _RENAMED.items():
        owner = next((base for base in cls.__mro__ if old in vars(base) or new in vars(base)), None)
        if owner is None or new in vars(owner):
            continue
        setattr(cls, new, property(methodcaller(old)))
        if getattr(cls.detect, "__isabstractmethod__", False):
            cls.detect = staticmethod(lambda: False)


def offer_old_methods(stock: object) -> None:
    """Give one of Lightning's own classes the old methods, for a subclass's calls to `super().master_port()`."""
    for old, new in _RENAMED.items():
        patches.OLD_SUBCLASSES.set_attribute(stock, old, vars(stock)[new].fget)


def accept_old_subclasses(base: object) -> None:
    """Let subclasses of `base` be written the old way."""
    complete_subclasses(base, honour_old_methods)
