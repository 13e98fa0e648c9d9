"""Completing subclasses that were written for 1.x, whose base classes had other abstract methods and hooks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fabric_compat.utils import patches
from fabric_compat.utils.overriding import is_overridden, is_stock


def complete_subclasses(base: Any, complete: Callable[[object], None]) -> None:
    """Have `complete` called with each subclass of `base` that the program defines from now on."""

    def init_subclass(cls: type, /, **kwargs: object) -> None:
        super(base, cls).__init_subclass__(**kwargs)
        if not is_stock(cls):
            complete(cls)

    patches.OLD_SUBCLASSES.set_attribute(base, "__init_subclass__", classmethod(init_subclass))


def _is_abstract(cls: type, name: str) -> bool:
    return getattr(getattr(cls, name), "__isabstractmethod__", False)


def complete_accelerator(cls: Any) -> None:
    """Add `name`, which came in 2.x. Until 1.7, `setup_device` was `setup_environment` and `teardown` was optional."""
    if _is_abstract(cls, "name"):
        cls.name = classmethod(lambda owner: owner.__name__.lower())
    is_trainers = any(is_stock(base) and "pytorch" in base.__module__ for base in cls.__mro__)
    if is_trainers and _is_abstract(cls, "setup_device"):
        cls.setup_device = _set_up_device
    if is_trainers and _is_abstract(cls, "teardown"):
        cls.teardown = lambda self: None


def _set_up_device(self: object, device: object) -> None:
    if hasattr(self, "setup_environment"):
        self.setup_environment(device)


def complete_strategy(cls: Any) -> None:
    """Add `all_reduce` to a strategy that implements it under 1.8's name, `reduce`."""
    if _is_abstract(cls, "all_reduce") and is_overridden(cls, "reduce"):
        cls.all_reduce = lambda self, *args, **kwargs: self.reduce(*args, **kwargs)


def restore_autocast_hook(mixed_precision: Any) -> None:
    """Have `forward_context` go through `_autocast_context_manager` again, in the subclasses that override that."""

    def complete(cls: Any) -> None:
        if "_autocast_context_manager" in vars(cls) and not is_overridden(cls, "forward_context"):
            cls.forward_context = lambda self: self._autocast_context_manager()

    patches.OLD_SUBCLASSES.set_attribute(mixed_precision, "_autocast_context_manager", mixed_precision.forward_context)
    complete_subclasses(mixed_precision, complete)
